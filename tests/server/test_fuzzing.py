"""Generated requests, commands and corrupt files: never a crash, a hang or a missing `end`."""

import os
import shutil
import subprocess
import sys
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

import playground
from playground.protocol.errors import PlaygroundError
from playground.protocol.options import GenerateOptions
from playground.runtime import paths
from tests.references import BOTH, CHECKPOINTS, DIRECTORY
from tests.server.websocket_client import connect_websocket, read_metric, wait_until
from tests.serving import Server

EXAMPLE_MULTIPLIER = int(os.environ.get("FUZZ_EFFORT", "1"))


@pytest.fixture(scope="module")
def limited_server():
    limits = ["--limit=n=300", "--limit=tokens=1000", "--limit=requests=6", "--limit=sessions=3"]
    with Server(*CHECKPOINTS.values(), *limits) as server:
        yield server
        assert "Traceback" not in server.log


def test_schemathesis_finds_no_server_error(limited_server, tmp_path):
    # A slow `rate` is a requested delay, which schemathesis would report as a timeout.
    (tmp_path / "hooks.py").write_text(
        "import schemathesis\n"
        "@schemathesis.hook\n"
        "def before_call(context, case, kwargs):\n"
        "    for part in (case.query, case.body):\n"
        "        if isinstance(part, dict) and 'rate' in part:\n"
        "            part['timeout'] = 0.05\n"
    )
    checks = "not_a_server_error,response_schema_conformance,content_type_conformance"
    run = subprocess.run(
        [
            *(
                Path(sys.executable).with_name("schemathesis"),
                "run",
                f"{limited_server.url}/openapi.json",
            ),
            *("--checks", checks, "--max-examples", str(15 * EXAMPLE_MULTIPLIER), "--seed", "1"),
            *("--phases", "fuzzing" if EXAMPLE_MULTIPLIER == 1 else "coverage,fuzzing"),
            *("--request-timeout", "30", "--suppress-health-check", "all"),
        ],
        cwd=tmp_path,
        env=os.environ | {"SCHEMATHESIS_HOOKS": str(tmp_path / "hooks.py")},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr


arbitrary_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=3,
)
texts = st.text(max_size=20) | st.sampled_from(["it was ", "It WAS so!!!! ${a} ${b}."])
ids = st.fixed_dictionaries({}, optional={"id": st.sampled_from([1, 2, "a"])})
sessions = st.sampled_from(["s1", "s2", "s3"])
blends = st.sampled_from([BOTH, BOTH[1:], [[1, "lstm"]], [[-1, "lstm_austen"]], [[1, "nobody"]]])
steering = st.fixed_dictionaries(
    {},
    optional={
        "models": blends,
        "blend": st.sampled_from(["mixture", "product"]),
        "temp": st.floats(0, 3),
        "rate": st.sampled_from([0.01, 1000, None]),
        "top_k": st.integers(0, 2000),
    },
)
names = st.sampled_from([*GenerateOptions.__struct_fields__, "session", "slots", "other"])
extras = st.fixed_dictionaries(
    {}, optional={"heal": st.booleans(), "n": st.integers(0, 30), "alternatives": st.integers(0, 3)}
) | st.dictionaries(names, arbitrary_json, max_size=1)


def test_every_generation_gets_exactly_one_end(limited_server):
    class CommandStateMachine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.connection = connect_websocket(limited_server, max_queue=None)
            self.ws, self.expected_end_count = self.connection.__enter__(), 0

        @rule(prompt=texts, id=ids, options=steering, extra=extras, session=st.none() | sessions)
        def send_generate(self, prompt, id, options, extra, session):
            session_field = {"session": session} if session else {}
            self.ws.send("generate", **{"prompt": prompt} | id | options | extra | session_field)
            self.expected_end_count += 1

        @rule(template=texts, id=ids, extra=extras)
        def send_fill(self, template, id, extra):
            self.ws.send("fill", template=template, **id | extra)
            self.expected_end_count += 1

        @rule(
            text=texts,
            id=ids,
            extra=extras,
            command=st.sampled_from(["score", "fit", "infill", "start"]),
        )
        def send_query(self, text, id, extra, command):
            key = {"infill": "suffix", "start": "prompt"}.get(command, "text")
            self.ws.send(command, **{key: text} | id | extra)

        @rule(id=ids, options=steering, session=sessions, text=texts, choice=st.integers(0, 7))
        def send_control_command(self, id, options, session, text, choice):
            command, fields = [
                ("steer", options),
                ("cancel", {}),
                ("select-models", {"models": options.get("models")}),
                ("set", {"session": session} | options),
                ("step", {"session": session, "text": text}),
                ("step", {"session": session, "token_id": len(text)}),
                ("fork", {"session": session}),
                ("close", {"session": session}),
            ][choice]
            self.ws.send(command, **id | fields)

        def teardown(self):
            self.ws.send("cancel")
            reply_counts = Counter()
            while reply_counts["end"] < self.expected_end_count:
                reply_counts[(message := self.ws.receive())["command"]] += 1
                assert message.get("code") != "internal"
            # Retry, since pending replies may still fill the `requests` limit.
            while not reply_counts["models"]:
                self.ws.send("models", id="last")
                while (message := self.ws.receive()).get("id") != "last":
                    reply_counts[message["command"]] += 1
                reply_counts[message["command"]] += 1
            self.connection.__exit__(None, None, None)
            assert reply_counts["end"] == self.expected_end_count

    machine_settings = settings(max_examples=60 * EXAMPLE_MULTIPLIER, stateful_step_count=20)
    run_state_machine_as_test(CommandStateMachine, settings=machine_settings)
    wait_until(
        lambda: (
            [read_metric(limited_server, name) for name in ("queue", "memory", "sessions")]
            == [0] * 3
        )
    )


@settings(max_examples=120 * EXAMPLE_MULTIPLIER)
@given(
    st.sampled_from(
        [
            *("fastai1/models/txl_holmes.pth", "fastai2/models/lstm.pth", "fastai2/export.pkl"),
            *("austen/model.json", "austen/weights.safetensors", "austen/tokenizer.model"),
        ]
    ),
    st.integers(-3000, 6000) | st.integers(0, 10**7),
    st.none() | st.binary(min_size=1, max_size=8) | st.just(b"99999999") | st.just(b"\xff" * 8),
)
def test_corrupt_model_files_raise_bad_model(
    fast, exact, tmp_path_factory, name, offset, corruption
):
    """`fast` and `exact` precompile the kernels, so that `peak` excludes the compiler's memory."""
    top, directory = name.partition("/")[0], tmp_path_factory.mktemp("damaged")
    shutil.copytree((paths.BUNDLED_MODELS if top == "austen" else DIRECTORY) / top, directory / top)
    data = (directory / name).read_bytes()
    offset %= len(data)
    (directory / name).chmod(0o600)
    (directory / name).write_bytes(
        data[:offset] + (corruption + data[offset + len(corruption) :] if corruption else b"")
    )
    tracemalloc.start()
    try:
        with playground.load(directory / (top if top == "austen" else name)) as loaded:
            loaded.generate("it was", n=3)
    except PlaygroundError as error:
        assert error.code == "bad_model"  # noqa: PT017 (harmless damage raises nothing)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        shutil.rmtree(directory)
    assert peak < 400e6
