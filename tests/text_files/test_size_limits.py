import gzip
import io
import tracemalloc

import pytest

from playground.protocol.errors import TooLarge
from playground.protocol.limits import Limits
from playground.text_files import docx_reader, reader, rtf_reader
from playground.text_files.budget import ReadBudget
from tests.text_files.builders import build_docx, build_paragraph, build_rtf, build_run, read_bytes
from tests.text_files.oversized import OVERSIZED_FILES, build_many_files

MAX_CHARACTERS = 1_000_000


@pytest.fixture
def budget():
    return ReadBudget.from_limit(Limits(voice=MAX_CHARACTERS), "voice")


@pytest.fixture
def slow_steps_forbidden(monkeypatch):
    for module, name in [
        (docx_reader, "parse_part"),
        (rtf_reader, "_Parser"),
        (reader, "normalize"),
    ]:
        monkeypatch.setattr(module, name, lambda *_: pytest.fail("The file was parsed."))


@pytest.mark.usefixtures("slow_steps_forbidden")
@pytest.mark.parametrize("name", OVERSIZED_FILES)
def test_oversized_file_is_rejected_before_parsing_in_bounded_memory(name, budget):
    data = OVERSIZED_FILES[name](MAX_CHARACTERS)
    tracemalloc.start()
    try:
        with pytest.raises(TooLarge, match=f"^{name}.* limit"):
            read_bytes(name, data, budget=budget)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 50 * MAX_CHARACTERS


@pytest.mark.usefixtures("slow_steps_forbidden")
def test_files_of_one_request_share_the_budget(budget):
    files = [(name, io.BytesIO(data)) for name, data in build_many_files(MAX_CHARACTERS)]
    with pytest.raises(TooLarge, match="markup"):
        reader.read_files(files, budget=budget)


@pytest.mark.parametrize(
    ("name", "build_file"),
    [
        ("a.txt.gz", lambda text: gzip.compress(text.encode(), 1)),
        ("a.docx", lambda text: build_docx(build_paragraph(build_run(text)))),
        ("a.rtf", lambda text: build_rtf(r"{\pict " + "0f" * 3_000_000 + "}" + text)),
        ("a.csv", lambda text: f"id,text\n1,{text}".encode()),
    ],
)
def test_text_just_under_the_limit_is_read(name, build_file, budget):
    text = "Word word." * (MAX_CHARACTERS // 10 - 20)
    assert read_bytes(name, build_file(text), budget=budget) == text


def test_underestimated_text_length_is_rejected_while_parsing(budget):
    with pytest.raises(TooLarge, match="'voice'"):
        read_bytes("a.rtf", build_rtf("a" * (MAX_CHARACTERS + 1)), budget=budget)
