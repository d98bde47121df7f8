import pytest
import sentencepiece
from hypothesis import example, given, settings
from hypothesis import strategies as st

from playground.tokenization.detokenizer import IncrementalDetokenizer
from playground.tokenization.markup import MAX_REPEATS
from playground.tokenization.normalization import normalize

QUICK = settings(max_examples=150, derandomize=True, deadline=None, database=None)
numbers = st.lists(st.integers(0, 30) | st.integers(0, 900), max_size=25)
words = st.sampled_from(["the", "The", "THERE", "harbour", "House,", "dark.", "1890", "one"])


def decode_stream(tokenizer, ids, prompt="", heal=False, stop=()):
    decoder = IncrementalDetokenizer(tokenizer, tokenizer.encode_prompt(prompt, heal), stop)
    return [*map(decoder.push, ids), decoder.flush()]


def continue_prompt(tokenizer, prompt, pieces, heal=False):
    return prompt + "".join(
        decode_stream(tokenizer, map(tokenizer.get_piece_id, pieces.split()), prompt, heal)
    )


def encode_and_decode_text(tokenizer, text):
    return "".join(decode_stream(tokenizer, tokenizer.encode(text)[len(tokenizer.encode("")) :]))


def map_to_sampleable_ids(tokenizer, numbers):
    ids = [number % len(tokenizer.pieces) for number in numbers]
    return [i for i in ids if i not in tokenizer.suppressed_ids | tokenizer.end_ids]


@QUICK
@given(st.text() | st.text("▁\ufdd0 \n\r\0The🙂é"))
def test_byte_fallback_round_trips_any_text(tokenizers, text):
    assert encode_and_decode_text(tokenizers["exact"], text) == normalize(text)


@QUICK
@given(numbers)
def test_joined_stream_equals_batch_decoding(tokenizers, numbers):
    tokenizer = tokenizers["lower"]
    ids = map_to_sampleable_ids(tokenizer, numbers)
    expected = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.model).decode(ids)
    assert "".join(decode_stream(tokenizer, ids)) == expected


def test_partial_utf8_character_is_buffered(tokenizers):
    tokenizer = tokenizers["exact"]
    ids = tokenizer.encode("🙂")[1:]
    assert decode_stream(tokenizer, ids) == ["", "", "", "🙂", ""]
    assert decode_stream(tokenizer, ids[:2]) == ["", "", ""]
    assert decode_stream(tokenizer, [ids[0], tokenizer.get_piece_id("▁the")], "a") == [
        "",
        " the",
        "",
    ]


@pytest.mark.parametrize("tokenizer_name", ["fastai1", "fastai2-own-order"])
@pytest.mark.parametrize(
    "text",
    [
        "The HOUSE, at Lyme",
        "Odd!!!! He paid 10000 pounds",
        "it was dark dark dark dark there",
        "Harbour Harbour Harbour Harbour THERE",
        "so" + "o" * 11,
    ],
)
def test_markers_decode_to_original_text(tokenizers, tokenizer_name, text):
    assert encode_and_decode_text(tokenizers[tokenizer_name], text) == text


def test_markers_without_leading_space_round_trip(tokenizers):
    assert (
        encode_and_decode_text(tokenizers["bare-markers"], "The HOUSE at Lyme")
        == "The HOUSE at Lyme"
    )


def test_repeat_count_is_capped_and_malformed_repeat_is_ignored(tokenizers):
    tokenizer = tokenizers["fastai2-own-order"]
    assert continue_prompt(tokenizer, "a", "▁xxrep ▁ 9 9 9 9 9 ▁ !") == "a" + "!" * MAX_REPEATS
    assert continue_prompt(tokenizer, "a", "▁xxwrep ▁ 9 9 9 ▁the") == "a" + " the" * MAX_REPEATS
    assert continue_prompt(tokenizer, "a", "▁xxrep ▁the ▁xxwrep ▁xxmaj ▁house") == "a the House"


@QUICK
@given(numbers)
def test_peek_equals_push_and_emits_no_marker(tokenizers, numbers):
    for tokenizer in tokenizers.values():
        ids = map_to_sampleable_ids(tokenizer, numbers)
        decoder, peeked = (
            IncrementalDetokenizer(tokenizer, tokenizer.encode_prompt("A ", False)),
            [],
        )
        for token_id in ids:
            decoder.peek(ids[0])
            peeked.append(decoder.peek(token_id))
            decoder.push(token_id)
        assert peeked == decode_stream(tokenizer, ids, "A ")[:-1]
        assert not any("xx" + name in text for text in peeked for name in ("maj", "up", "rep"))


@pytest.mark.parametrize(
    ("tokenizer_name", "prompt", "pieces", "expected"),
    [
        ("lower", "", "▁the", "the"),
        ("lower", "in", "▁the", "in the"),
        ("lower", "in ", "▁the", "in the"),
        ("lower", "in\n", "▁the", "in\nthe"),
        ("exact", "in\n", "▁the", "in\n the"),
        ("exact", "in ", "▁the", "in the"),
        ("fastai2", "In ", "▁xxmaj ▁the", "In The"),
        ("fastai2", "the HOUSE", "s ▁the", "the HOUSES the"),
        ("home-made", "in", "▁br ▁br ▁the", "in\n\nthe"),
        ("home-made", "in\n", "▁the", "in\nthe"),
    ],
)
def test_continuation_joins_prompt(tokenizers, tokenizer_name, prompt, pieces, expected):
    assert continue_prompt(tokenizers[tokenizer_name], prompt, pieces) == expected


@pytest.mark.parametrize(
    ("tokenizer_name", "prompt", "pieces", "expected"),
    [
        ("lower", "in The", "▁there", "in There"),
        ("fastai2", "in The", "▁there ▁the", "in There the"),
        ("fastai2", "in THE", "▁there ▁the", "in THERE the"),
        ("fastai2", "in ", "▁xxmaj ▁there", "in There"),
    ],
)
def test_healed_prefix_is_not_emitted(tokenizers, tokenizer_name, prompt, pieces, expected):
    assert continue_prompt(tokenizers[tokenizer_name], prompt, pieces, heal=True) == expected


@QUICK
@given(st.lists(words, min_size=1, max_size=4).map(" ".join), st.integers(1, 30), st.integers(0))
def test_healed_token_repeats_prompt_suffix(tokenizers, text, cut, choice):
    for tokenizer_name in ("exact", "lower", "fastai2-own-order", "home-made"):
        tokenizer, prompt_text = tokenizers[tokenizer_name], text[:cut]
        prompt = tokenizer.encode_prompt(prompt_text, heal=True)
        decoder = IncrementalDetokenizer(tokenizer, prompt)
        if decoder.allowed_ids is None:
            assert prompt.ids == tokenizer.encode(prompt_text)
            continue
        assert not tokenizer.suppressed_ids.intersection(decoder.allowed_ids)
        token_id = decoder.allowed_ids[choice % len(decoder.allowed_ids)]
        expected = prompt_text + decoder.push(token_id)
        assert decoder.allowed_ids is None
        assert tokenizer.pieces[token_id].replace("▁", " ").startswith(prompt.healed_prefix)
        if tokenizer_name == "exact":
            fed = [i for i in prompt.ids if i != 0]
            assert expected == "".join(decode_stream(tokenizer, [*fed, token_id]))


@QUICK
@given(st.text("the r\né", max_size=30), st.lists(st.text("the r\né", max_size=4), max_size=3))
@example("the there", ["e the"])
@example("the th", ["the the"])
def test_stop_string_matches_across_tokens_and_is_not_emitted(tokenizers, text, stops):
    tokenizer = tokenizers["exact"]
    ids = tokenizer.encode(text)
    decoder, sent, expected = (
        IncrementalDetokenizer(tokenizer, tokenizer.encode_prompt("", False), stops),
        "",
        "",
    )
    offsets = []
    for token_id, part in zip(ids, decode_stream(tokenizer, ids), strict=False):
        sent += decoder.push(token_id)
        if not offsets:
            expected += part
            offsets = [expected.index(stop) for stop in stops if stop and stop in expected]
        assert decoder.stopped == bool(offsets)
    assert sent + decoder.flush() == expected[: min(offsets, default=None)]


def test_stop_string_matches_in_flushed_text(tokenizers):
    tokenizer = tokenizers["fastai2-own-order"]
    ids = tokenizer.encode("a no no no")[1:]
    assert "".join(decode_stream(tokenizer, ids, stop=["o n"])) == "a n"
