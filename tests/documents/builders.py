"""Builds documents in the page's format, and replays their trees without the package's code."""

import json

ROOT_STEP = {"parent": None, "at": 0, "removed": 0, "text": ""}


def build_document(text="", title="", **fields):
    steps = [ROOT_STEP, {"parent": 0, "at": 0, "removed": 0, "text": text}]
    header = {"format": "playground-document", "version": 2, "title": title, "notes": ""}
    return header | {"head": 1, "steps": steps} | fields


def encode_document(*arguments, **fields):
    return json.dumps(build_document(*arguments, **fields)).encode()


def replay_steps(document):
    """Return the text at each step."""
    texts = [b""]
    for step in document["steps"][1:]:
        parent, start = texts[step["parent"]], 2 * step["at"]
        inserted = step["text"].encode("utf-16-le", "surrogatepass")
        texts.append(parent[:start] + inserted + parent[start + 2 * step["removed"] :])
    return [text.decode("utf-16-le", "surrogatepass") for text in texts]


def get_head_text(document):
    return replay_steps(document)[document["head"]]
