"""Parsing a tree, replaying it, and recording an edit of its Markdown file."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from playground.documents.document import Document, encode_utf16
from playground.documents.errors import InvalidDocument
from playground.documents.markdown import choose_file_name, record_external_edit
from playground.documents.schema import StorageRecord
from tests.documents.builders import ROOT_STEP, build_document, encode_document, get_head_text

TEXTS = st.text("ab \n\né😀😁", max_size=30)
TOKENS = {"ends": [1], "logprobs": [0], "mixOf": [0], "leaders": [0], "mixes": []}


@st.composite
def draw_document(draw):
    """Draw a valid document, whose steps may split surrogate pairs or contain lone surrogates."""
    steps, lengths = [ROOT_STEP], [0]
    for index in range(1, draw(st.integers(1, 25))):
        parent = draw(st.integers(max(index - 3, 0), index - 1))
        at = draw(st.integers(0, lengths[parent]))
        removed = draw(st.integers(0, lengths[parent] - at))
        text = draw(TEXTS) + draw(st.sampled_from(["", "", "\ud83d"]))
        steps.append({"parent": parent, "at": at, "removed": removed, "text": text})
        lengths.append(lengths[parent] - removed + len(encode_utf16(text)) // 2)
    return build_document(steps=steps, head=draw(st.integers(0, len(steps) - 1)))


def parse_serialized(document):
    return json.loads(document.serialize_to_json(StorageRecord()).decode())


def encode_with_step(**changes):
    return encode_document(steps=[ROOT_STEP, build_document("ab")["steps"][1] | changes])


@given(draw_document())
def test_text_and_serialization_match_a_naive_replay(fields):
    document = Document.from_json(json.dumps(fields).encode())
    assert document.text == get_head_text(fields)
    assert parse_serialized(document)["steps"] == fields["steps"]


@given(draw_document(), st.data())
def test_successive_patches_match_a_naive_replay(fields, data):
    document = Document.from_json(json.dumps(fields).encode())
    for _ in range(5):
        assert document.text == get_head_text(fields)
        indices = st.integers(0, len(fields["steps"]) - 1)
        fields["head"], index = data.draw(indices), data.draw(indices)
        fields["steps"][index] = step = dict(fields["steps"][index])
        step["text"] += "+" if index else ""
        document = document.apply_patch(json.dumps(fields | {"steps": {index: step}}).encode())


@given(draw_document(), TEXTS)
def test_external_edit_appends_steps_that_yield_the_new_text(fields, text):
    document = Document.from_json(json.dumps(fields).encode())
    edited = parse_serialized(record_external_edit(document, text, 1))
    assert get_head_text(edited) == text
    assert edited["steps"][: len(fields["steps"])] == fields["steps"]


def test_distant_external_edits_store_minimal_splices_in_one_undo_entry():
    book = "".join(f"Paragraph {number} 😀.\n\n" for number in range(3000))
    document = Document.from_json(encode_document(book, history={"undo": [0], "redo": [0]}))
    revised = book.replace("Paragraph 5 ", "Chapter 5 ").replace(" 2990 😀", " 2990 😀!")
    edited = parse_serialized(record_external_edit(document, revised, 1))
    assert [step["text"] for step in edited["steps"][2:]] == ["Chapter", "!"]
    assert get_head_text(edited) == revised
    assert edited["history"] == {"undo": [0, 1], "redo": []}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (encode_document()[:-5], "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"null", "Expected `object`"),
        (encode_document(format="other"), "format"),
        (encode_document(version=3), "newer Playground"),
        (encode_document(steps=[]), "empty root"),
        (encode_document(steps=None), "must be an array"),
        (encode_document(head=2), "`head`"),
        (encode_document(history={"undo": [2], "redo": []}), "`history`"),
        (encode_with_step(parent=1), "parent of step 1"),
        (encode_with_step(removed=1), "range of step 1"),
        (encode_with_step(at=-1), "Step 1 is invalid"),
        (encode_with_step(tokens=TOKENS), "tokens of step 1"),
        (encode_with_step(extra=float("nan")), "NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_document_is_rejected_with_its_cause(data, cause):
    with pytest.raises(InvalidDocument, match=cause):
        Document.from_json(data)


@pytest.mark.parametrize(
    ("title", "expected"),
    [
        ("Who? What: a/b", "Who What a b.md"),
        ("../../etc/passwd", "etc passwd.md"),
        ("-rf", "rf.md"),
        ("..", "Untitled.md"),
        ("CON", "CON_.md"),
        ("evil\u202egnp.exe\n", "evil gnp.exe.md"),
        ("猫" * 200, "猫" * 40 + ".md"),
        ("CAFE\u0301", "CAFÉ 3.md"),
    ],
)
def test_title_becomes_a_portable_unused_file_name(title, expected):
    assert choose_file_name(title, ["café.md", "Café 2.MD"]) == expected
