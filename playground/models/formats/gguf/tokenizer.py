"""Builds a tokenizer that splits text as llama.cpp does, from a GGUF file's metadata."""

from typing import Any, NamedTuple

import msgspec
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

from playground.architectures.transformer_config import Unsupported
from playground.models.formats.gguf.header import Header
from playground.models.formats.transformers_tokenizer import has_incidental_fim_tokens
from playground.tokenization.chat import ChatTemplate
from playground.tokenization.hub_tokenizer import HubTokenizer
from playground.tokenization.spellings import SPACE


class _PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # Regexes that are applied in sequence to split the text.
    ignores_merges: bool = False  # If true, a word in the vocabulary is encoded without merges.
    adds_bos: bool = False  # The default of `add_bos_token`.


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_PREFIX, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|"
    + _PREFIX
    + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|"
    + _SPACES
)
_LLAMA3 = _QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    f"{_PREFIX}{_UPPER}*{_LOWER}+|{_PREFIX}{_UPPER}+{_LOWER}*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
)
_PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        ("gpt-2", "phi-2", "olmo", "mpt"): _PreTokenizer((_GPT2,)),
        ("smollm", "starcoder", "refact"): _PreTokenizer((r"\p{N}", _GPT2)),
        ("qwen2", "deepseek-r1-qwen"): _PreTokenizer((_QWEN2,)),
        ("smaug-bpe", "dbrx"): _PreTokenizer((_LLAMA3,)),
        ("llama-bpe", "llama3", "llama-v3", "falcon3"): _PreTokenizer((_LLAMA3,), True, True),
        ("tekken", "pixtral"): _PreTokenizer((_TEKKEN,), True, True),
    }.items()
    for name in names
}
# GGUF metadata lists only some end tokens, so llama.cpp detects the others by their text.
_END_TOKENS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<eos>", "<end_of_turn>", "<｜end▁of▁sentence｜>"),
}
_PREFIX_KEY = "tokenizer.ggml."


class _Vocabulary(msgspec.Struct):
    model: str
    tokens: list[str]
    token_type: list[int]
    pre: str = "default"
    scores: list[float] = []
    merges: list[str] = []
    add_bos_token: bool | None = None
    add_space_prefix: bool = True  # Applies to SentencePiece models only.
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    # The fields below do not affect a prompt's token ids. Text is always normalized to NFC.
    add_eos_token: Any = None
    add_sep_token: Any = None
    clean_spaces: Any = None
    is_nfc: Any = msgspec.field(default=None, name="normalizer.nfc")
    scheme: Any = msgspec.field(default=None, name="metaspace.prepend_scheme")


def read_tokenizer(header: Header, name: str) -> HubTokenizer:
    """Build the tokenizer. Raise `Unsupported` if it is unknown, or any exception if corrupt."""
    vocabulary = _read_vocabulary(header)
    tokens, types = vocabulary.tokens, vocabulary.token_type
    while types[-1] == TokenType.UNUSED:  # Drop trailing padding tokens, as transformers does.
        tokens, types = tokens[:-1], types[:-1]
    ids = {token: token_id for token_id, token in enumerate(tokens)}
    if len(ids) < len(tokens):
        raise ValueError("its vocabulary has a token twice")
    if vocabulary.model == "llama":
        backend, adds_bos = _build_sentencepiece(vocabulary, ids), True
        defaults = {"bos_token": 1, "eos_token": 2, "unk_token": 0}
    else:
        pre_tokenizer, defaults = _PRE_TOKENIZERS[vocabulary.pre], {}
        backend, adds_bos = _build_bpe(vocabulary, ids, pre_tokenizer), pre_tokenizer.adds_bos
    named_ids = {
        "bos_token": vocabulary.bos_token_id,
        "eos_token": vocabulary.eos_token_id,
        "unk_token": vocabulary.unknown_token_id,
        "pad_token": vocabulary.padding_token_id,
    }
    valid_ids = range(len(tokens))
    named = defaults | {key: i for key, i in named_ids.items() if i is not None and i in valid_ids}
    ends = [named.get("eos_token"), vocabulary.eot_token_id, vocabulary.eom_token_id]
    ends += sorted(ids[t] for t in ids.keys() & _END_TOKENS if types[ids[t]] != TokenType.NORMAL)
    end_ids = [token_id for token_id in ends if token_id is not None and token_id in valid_ids]
    backend.add_tokens(
        [
            AddedToken(
                token, normalized=False, special=kind != TokenType.USER_DEFINED or i in end_ids
            )
            for i, (token, kind) in enumerate(zip(tokens, types, strict=True))
            if kind not in (TokenType.NORMAL, TokenType.BYTE)
        ]
    )
    if adds_bos if vocabulary.add_bos_token is None else vocabulary.add_bos_token:
        bos = [("BOS", named["bos_token"])]
        backend.post_processor = processors.TemplateProcessing("BOS $A", special_tokens=bos)
    source = header.metadata.get("tokenizer.chat_template")
    variables = {key: tokens[token_id] for key, token_id in named.items()}
    template = ChatTemplate(str(source), variables) if source else None
    first_id = named.get("bos_token", [*end_ids, 0][0])
    tokenizer = HubTokenizer(backend, end_ids, first_id, False, template)
    names = [name, str(header.metadata.get("general.name"))]
    architecture = header.metadata["general.architecture"]
    tokenizer.prefers_fim = not has_incidental_fim_tokens(backend, architecture, names)
    return tokenizer


def _read_vocabulary(header: Header) -> _Vocabulary:
    # Ignore other `*_token_id` keys, such as fill-in-the-middle ids, which do not affect encoding.
    metadata = {
        key: value
        for key, value in header.metadata.items()
        if not key.endswith("_token_id") or hasattr(_Vocabulary, key.removeprefix(_PREFIX_KEY))
    }
    vocabulary = header._replace(metadata=metadata).read_section(_PREFIX_KEY, _Vocabulary)
    if vocabulary.model not in ("llama", "gpt2"):
        raise Unsupported(f"the tokenizer model {vocabulary.model[:80]}")
    if vocabulary.model == "gpt2" and vocabulary.pre not in _PRE_TOKENIZERS:
        raise Unsupported(f"the pre-tokenizer {vocabulary.pre[:80]}")
    if vocabulary.model == "gpt2" and vocabulary.scheme not in (None, "never"):
        raise Unsupported(f"the metadata {_PREFIX_KEY}metaspace.prepend_scheme")
    return vocabulary


def _build_bpe(vocabulary: _Vocabulary, ids: dict[str, int], pre_tokenizer: _PreTokenizer) -> Any:
    merges = [merge.partition(" ")[::2] for merge in vocabulary.merges]
    backend = Tokenizer(models.BPE(ids, merges, ignore_merges=pre_tokenizer.ignores_merges))
    splits = [Split(Regex(pattern), "isolated") for pattern in pre_tokenizer.patterns]
    backend.pre_tokenizer = Sequence([*splits, ByteLevel(add_prefix_space=False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    return backend


def _build_sentencepiece(vocabulary: _Vocabulary, ids: dict[str, int]) -> Any:
    """Return a BPE tokenizer that, like SentencePiece, applies the highest-scoring merge first."""
    scores, types = vocabulary.scores, vocabulary.token_type
    # Whitespace tokens have equal scores and merge from the left, so ties rank longer tokens first.
    ranked = sorted(ids, key=lambda token: (-scores[ids[token]], -len(token)))
    merges = [
        (token[:length], token[length:])
        for token in ranked
        if types[ids[token]] == TokenType.NORMAL
        for length in range(len(token) - 1, 0, -1)
        if token[:length] in ids and token[length:] in ids
    ]
    backend = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    prefix = [normalizers.Prepend(SPACE)] if vocabulary.add_space_prefix else []
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    backend.decoder = decoders.ByteFallback()
    return backend
