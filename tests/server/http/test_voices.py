"""Instant voices on a real server: creation, deletion, authorization and reloading."""

import gzip
import io
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import docx
import pytest
import requests

import playground
from playground.protocol import errors
from playground.runtime import paths
from tests.references import CHECKPOINTS
from tests.server.websocket_client import connect_websocket, read_metric, wait_until
from tests.serving import Server

TEXT = "\n\n".join(
    f"Zoë Quillfeather wound the brass kestrel {count} times, and it sang." for count in range(40)
)
OPTIONS = {"prompt": "It was a dark night, and the rain fell. " * 6, "n": 12, "seed": 1}
OTHER_ORIGIN = "https://demo.example"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("voices")


@pytest.fixture(scope="module")
def voice_server(directory):
    flags = [
        "--allow-origin",
        OTHER_ORIGIN,
        "--allow-host",
        "demo.example",
        "--limit=message=50000",
    ]
    flags += ["--limit=voice=60000", "--limit=upload=200000"]
    with Server(*flags, env=os.environ | {"PLAYGROUND_MODELS": str(directory)}) as server:
        yield server
        assert "Traceback" not in server.log


def create_voice(server, name, text=TEXT, headers=None, **fields):
    body = {"name": name, "text": text, **fields}
    return requests.post(
        f"{server.url}/voices",
        json=body,
        headers=server.owner_headers if headers is None else headers,
    )


def delete_voice(server, name, headers=None):
    headers = server.owner_headers if headers is None else headers
    return requests.delete(f"{server.url}/voices/{name}", headers=headers)


def get_bases(server):
    listing = requests.get(f"{server.url}/models").json()
    return {model["name"]: model["base"] for model in listing["models"]}


def get_bits_per_byte(server, name):
    body = {"text": TEXT[:130], "models": [[1, name]]}
    reply = requests.post(f"{server.url}/score", json=body)
    return reply.json().get("bits_per_byte", reply.status_code)


def test_created_voice_is_usable_immediately_and_stores_only_text(voice_server, directory):
    reply = create_voice(
        voice_server, "Zoë's tale", "\ufeff" + TEXT.replace("\n", " \r\n") + "\0", id=7
    ).json()
    assert (reply["id"], reply["name"], reply["base"]) == (7, "Zoë's tale", "general")
    assert requests.get(f"{voice_server.url}/models").json()["loading"] == []
    assert get_bits_per_byte(voice_server, "Zoë's tale") < 0.8 * get_bits_per_byte(
        voice_server, "general"
    )
    assert (get_bases(voice_server)["Zoë's tale"], get_bases(voice_server)["general"]) == (
        "general",
        None,
    )
    files = {file.name: file.read_text("utf-8") for file in (directory / "Zoë's tale").iterdir()}
    assert json.loads(files.pop("instant.json")) == {
        "format": 1,
        "base": "general",
        "description": "",
    }
    assert files == {"text.txt": TEXT + "\n"}

    assert delete_voice(voice_server, "Zoë's tale").json() == {"name": "Zoë's tale"}
    assert get_bits_per_byte(voice_server, "Zoë's tale") == 404
    assert not (directory / "Zoë's tale").exists()


def test_uploaded_files_are_parsed_by_extension(voice_server, directory):
    word, document = io.BytesIO(), docx.Document()
    document.add_paragraph("From Word.")
    document.save(word)
    files = {"a.DOCX": word.getvalue(), "b.txt.gz": gzip.compress(TEXT.encode())}
    files |= {"c.csv": b"n,line\n1,From a table.\n", "": b""}
    form = {"name": "dropped", "text": "Pasted.", "column": "line", "base": "austen"}
    sent = [("files", item) for item in files.items()]
    reply = requests.post(
        f"{voice_server.url}/voices", headers=voice_server.owner_headers, data=form, files=sent
    ).json()
    assert reply.get("base") == "austen", reply
    expected = f"Pasted.\n\nFrom Word.\n\n{TEXT}\n\nFrom a table.\n"
    assert (directory / "dropped/text.txt").read_text("utf-8") == expected
    broken = requests.post(
        f"{voice_server.url}/voices",
        headers=voice_server.owner_headers,
        data=form,
        files={"files": ("x.docx", b"no")},
    )
    assert "x.docx is damaged" in broken.json()["error"]["message"]


@pytest.mark.parametrize("name", ["", "book.txt"])
@pytest.mark.parametrize("encoding", ["", "utf-8"])
def test_form_accepts_blank_file_and_fields(voice_server, name, encoding):
    form = {"name": "blank", "text": TEXT, "column": "", "encoding": encoding}
    assert requests.post(
        f"{voice_server.url}/voices",
        headers=voice_server.owner_headers,
        data=form,
        files={"files": (name, b"More.")},
    ).ok
    assert delete_voice(voice_server, "blank").ok


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        *(({"name": name}, 400, "name") for name in ("", "../up", ".a", "a:1", "a,b", "a.", "NUL")),
        ({"name": "a" * 61}, 400, "60"),
        ({"name": "General"}, 409, "taken"),
        ({"text": "a" * 1999 + " " * 50}, 400, "only 1,999"),
        ({"text": "a" * 60_001}, 413, "'voice'"),
        ({"text": "a" * 200_001}, 413, "'upload'"),
        ({"base": "nobody"}, 404, "nobody"),
        ({"base": str(paths.BUNDLED_MODELS / "austen")}, 404, "Unknown model"),
    ],
)
def test_rejected_voice_names_the_cause_and_writes_nothing(
    voice_server, directory, fields, status, cause
):
    before = set(directory.iterdir())
    reply = create_voice(voice_server, **{"name": "refused"} | fields)
    assert reply.status_code == status
    assert cause in reply.json()["error"]["message"]
    assert set(directory.iterdir()) == before


def test_concurrent_creations_of_one_name_succeed_once(voice_server, directory):
    with ThreadPoolExecutor() as pool:
        replies = list(
            pool.map(
                lambda n: create_voice(voice_server, "race", f"{TEXT} {n}").status_code, range(4)
            )
        )
    assert sorted(replies) == [200, 409, 409, 409]
    assert (directory / "race/text.txt").read_text("utf-8") == f"{TEXT} {replies.index(200)}\n"
    assert (
        "Give both texts to general"
        in create_voice(voice_server, "on", base="race").json()["error"]["message"]
    )


def test_delete_removes_only_the_voice_files(voice_server, directory):
    shutil.copytree(paths.BUNDLED_MODELS / "holmes", directory / "trained")
    assert create_voice(voice_server, "noted", base="trained").ok
    (directory / "noted/notes.md").write_text("Mine.")
    for name in ("general", "trained", "nobody", "trained%2F..%2Fnoted", "%00"):
        assert delete_voice(voice_server, name).status_code == 404
    assert requests.post(f"{voice_server.url}/predict/trained", json=OPTIONS).ok
    states = read_metric(voice_server, "prefix_cache_bytes")
    assert delete_voice(voice_server, "noted").ok
    assert requests.get(
        f"{voice_server.url}/predict/trained?n=1"
    ).ok  # The engine runs any pending cache eviction before this request.
    assert read_metric(voice_server, "prefix_cache_bytes") >= states > 0
    assert [file.name for file in (directory / "noted").iterdir()] == ["notes.md"]
    assert create_voice(voice_server, "noted").ok
    assert (directory / "noted/notes.md").read_text() == "Mine."
    (directory / "noted/instant.json").unlink()
    assert (
        create_voice(voice_server, "noted").status_code == 409
    )  # Without instant.json, text.txt is a user's file and must not be overwritten.


def test_voice_reloads_when_its_base_changes(voice_server, directory):
    expected = {}
    for base in ("holmes", "austen"):
        assert create_voice(voice_server, f"on-{base}", base=base).ok
        expected[base] = get_bits_per_byte(voice_server, f"on-{base}")
    assert expected["holmes"] != expected["austen"]
    shutil.copytree(paths.BUNDLED_MODELS / "holmes", directory / "moving")
    assert create_voice(voice_server, "follower", base="moving").ok
    assert get_bits_per_byte(voice_server, "follower") == expected["holmes"]

    shutil.copytree(paths.BUNDLED_MODELS / "austen", directory / "moving", dirs_exist_ok=True)
    get_bases(voice_server)
    assert get_bits_per_byte(voice_server, "follower") == expected["austen"]
    shutil.rmtree(directory / "moving")
    wait_until(lambda: "follower" not in get_bases(voice_server))
    assert "follower needs its base model" in voice_server.log
    shutil.copytree(paths.BUNDLED_MODELS / "holmes", directory / "moving")
    assert get_bits_per_byte(voice_server, "follower") == expected["holmes"]

    shutil.copytree(
        paths.BUNDLED_MODELS / "austen", directory / "holmes"
    )  # This user model shadows the bundled `holmes`.
    get_bases(voice_server)
    assert get_bits_per_byte(voice_server, "on-holmes") == expected["austen"]
    shutil.rmtree(directory / "holmes")
    get_bases(voice_server)
    assert get_bits_per_byte(voice_server, "on-holmes") == expected["holmes"]


def test_client_uploads_a_voice_above_the_message_limit(voice_server):
    with playground.Client(voice_server.url) as client:
        assert client.make_voice("remote", TEXT * 20, description="Long.") in client.models()
        with pytest.raises(errors.Exists):
            client.make_voice("remote", TEXT)
        client.delete_voice("remote")
        assert "remote" not in get_bases(voice_server)


@pytest.mark.parametrize(
    "headers",
    [{}, {"Origin": OTHER_ORIGIN}, {"Authorization": "Bearer "}, {"Playground-Signature": "é.1"}],
)
def test_managing_without_the_token_is_forbidden(voice_server, directory, headers):
    create_voice(voice_server, "guarded")
    assert (
        requests.get(f"{voice_server.url}/models", headers=voice_server.owner_headers).json()[
            "may_manage"
        ]
        is True
    )
    assert requests.get(f"{voice_server.url}/models", headers=headers).json()["may_manage"] is False
    assert create_voice(voice_server, "stranger", headers=headers).status_code == 403
    assert (
        "playground token"
        in delete_voice(voice_server, "guarded", headers).json()["error"]["message"]
    )
    with connect_websocket(
        voice_server, additional_headers={k: v for k, v in headers.items() if v.isascii()}
    ) as ws:
        assert ws.send_request("make-voice", name="stranger", text=TEXT)["code"] == "forbidden"
        assert ws.send_request("delete-voice", name="guarded")["code"] == "forbidden"
    assert ("guarded" in get_bases(voice_server), (directory / "stranger").exists()) == (
        True,
        False,
    )


def test_api_key_manages_voices_through_a_proxy(tmp_path):
    shutil.copytree(paths.BUNDLED_MODELS / "holmes", tmp_path / "private")
    flags = [CHECKPOINTS["lstm"], "--behind-proxy", "--api-key", "k", "--limit=voices=2"]
    headers = {"Authorization": "Bearer k", "X-Forwarded-For": "192.0.2.1"}
    with Server(*flags, env=os.environ | {"PLAYGROUND_MODELS": str(tmp_path)}) as server:
        assert create_voice(server, "a", headers={}).status_code == 401
        assert create_voice(server, "a", headers=headers, base="private").status_code == 404
        assert create_voice(server, "a", headers=headers, base="lstm").ok
        assert create_voice(server, "b", headers=headers).json()["base"] == "general"
        assert "'voices'" in create_voice(server, "c", headers=headers).json()["error"]["message"]
        assert requests.get(f"{server.url}/predict/a", headers=headers).ok
        assert delete_voice(server, "a", headers=headers).ok
        assert requests.get(f"{server.url}/predict/a", headers=headers).status_code == 404

        shutil.copytree(tmp_path / "b", tmp_path / "diary")
        assert delete_voice(server, "diary", headers=headers).status_code == 404
        assert (
            delete_voice(server, "z", headers=headers)
            .json()["error"]["message"]
            .endswith("are: b.")
        )
        assert (tmp_path / "diary/text.txt").exists()
