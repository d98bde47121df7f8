import json
import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import requests
from click.testing import CliRunner

from playground.cli import main
from playground.cli.generate import _read_terminal_lines
from playground.runtime.console import sanitize_for_terminal
from tests.references import BOTH, CHECKPOINTS, DIRECTORY, LONG_TEXT
from tests.serving import Server

MEMBERS = [word for weight, name in BOTH for word in ("-m", f"{CHECKPOINTS[name]}:{weight}")]


def run_cli(*arguments, **options):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)


def test_generate_takes_its_prompt_from_an_argument_or_a_pipe(fast):
    flags = [*MEMBERS, "-n", 20, "--seed", 1, "--top-k", 50, "--bias", '{"▁the": 1}']
    options = {"models": BOTH, "n": 20, "seed": 1, "top_k": 50, "bias": {"▁the": 1}}
    texts = [fast.generate(prompt=p, **options).text + "\n" for p in ("it was", "so")]
    assert run_cli("generate", "it was", *flags).stdout == texts[0]
    assert run_cli("generate", *flags, input=b"\xef\xbb\xbfit was\r\n").stdout == texts[0]
    assert run_cli("generate", "--lines", *flags, input="it was\nso\n").stdout == "".join(texts)


def test_ctrl_c_discards_the_line_and_ctrl_d_exits():
    with mock.patch("builtins.input", side_effect=["it", KeyboardInterrupt, "so", EOFError]):
        assert list(_read_terminal_lines()) == ["it", "so"]


def test_generate_prints_records_with_alternatives():
    flags = [*MEMBERS, "-n", 3, "--seed", 1, "--alternatives", 2]
    lines = run_cli("generate", "so", *flags).stdout.splitlines()
    assert [len(json.loads(line)["alternatives"]) for line in lines] == [2, 2, 2]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["--temp", "hot"], "temp"), (["-m", "nobody"], "nobody"), (["--bias", "{"], "bias")],
)
def test_invalid_argument_prints_a_one_line_error(arguments, cause):
    result = run_cli("generate", "so", *arguments)
    assert result.exit_code == 1
    assert cause in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "variable"),
    [([], ""), ([], " "), (["--api-key", ""], None), (["--api-key", ""], "k")],
)
def test_empty_api_key_is_a_usage_error(flags, variable):
    result = run_cli("serve", "nobody", "--port", 0, *flags, env={"PLAYGROUND_API_KEY": variable})
    assert (result.exit_code, "The API key is empty" in result.stderr) == (2, True)


@pytest.mark.parametrize("flag", [None, "--tokenizer", "--vocab"])
def test_tilde_of_an_unknown_user_is_a_missing_path(flag):
    result = run_cli("models", *([CHECKPOINTS["lstm"], flag] if flag else []), "~nosuchuser/m")
    assert (result.exit_code, "~nosuchuser/m" in result.stderr) == (1, True)


def test_score_accepts_bom_and_crlf_and_rejects_other_encodings(tmp_path, fast):
    text, path = f"{LONG_TEXT}\n\nnaïve\n", tmp_path / "text.txt"
    bits = fast.score(text=text, models=BOTH).bits_per_byte
    path.write_text(text, "utf-8-sig", newline="\r\n")
    printed = run_cli("score", path, *MEMBERS, "--fit").stdout
    assert f"\nbits per byte: {bits:.4f}\nbest mixture: -m lstm_austen:" in printed
    for encoding in ("latin-1", "utf-16", "utf-16-le"):
        path.write_text(text, encoding)
        assert "UTF-8" in run_cli("score", path, *MEMBERS).stderr


def test_score_ignores_the_server_prompt_limit(tmp_path, fast):
    (path := tmp_path / "text.txt").write_text("it was" + " " * 1_000_000 + "so")
    perplexity = fast.score("it was so", models=BOTH).perplexity
    assert f"perplexity: {perplexity:.3f}" in run_cli("score", path, *MEMBERS).stdout


def test_models_are_grouped_by_vocabulary():
    lines = run_cli("models", *CHECKPOINTS.values()).stdout.splitlines()
    names = ["Vocabulary", "lstm_austen", "lstm_holmes", "txl_holmes", "Vocabulary", "lstm"]
    assert [line.split()[0] for line in lines] == names


def test_terminal_escape_codes_are_sanitized():
    assert sanitize_for_terminal("a\x1b[2J\x9b\tb\r\n") == "a\ufffd[2J\ufffd\tb\n"


def test_redirected_output_is_utf_8_in_any_locale(tmp_path):
    def get_output(*arguments):
        command = [sys.executable, "-m", "playground", *map(str, arguments)]
        environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
        result = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8")
        return result.stdout + result.stderr

    assert "▁br" in get_output("import", "--help")
    directory = tmp_path / "Толстой"
    imported = get_output("import", CHECKPOINTS["lstm_holmes"], "--out", directory)
    assert "Толстой: found the tokenizer" in imported
    assert f"Wrote {directory}." in imported
    assert "  Толстой  " in get_output("models", directory)


def test_classic_command_serves_a_checkpoint(tmp_path, fast):
    (tmp_path / "models/v1").mkdir(parents=True)
    shutil.copy(CHECKPOINTS["txl_holmes"], tmp_path / "models/v1/my.model.pth")
    arguments = [0, DIRECTORY / "fastai1/lower", "v1/my.model", "--transformerxl"]
    with Server(*arguments, cwd=tmp_path, port=None) as server:
        reply = requests.get(f"{server.url}/predict/v1/my.model?prompt=it&seed=1").json()
    assert reply["text"] == fast.generate(prompt="it", seed=1, models=BOTH[1:]).text


def test_port_in_use_prints_an_error_without_traceback(reference_server):
    command = [sys.executable, "-m", "playground", "serve", "--port", str(reference_server.port)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert result.stderr.startswith("Error: Cannot listen on 127.0.0.1 port")
