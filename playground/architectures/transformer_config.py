"""The base of the configs that mirror transformers' config.json and checkpoint layout."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Protocol, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from playground.architectures.native_config import Size
from playground.architectures.operations import Activation, AttentionLayer, Operations
from playground.protocol.errors import BadModel

ActivationName = Literal["relu", "silu", "swish", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"]
ACTIVATIONS: dict[ActivationName, Activation] = {
    "relu": "relu",
    "silu": "swish",
    "swish": "swish",
    "gelu_new": "gelu",
    "gelu_fast": "gelu",
    "gelu_pytorch_tanh": "gelu",
}
Positive = Annotated[float, msgspec.Meta(gt=0)]

# Config keys that do not affect a forward pass: file metadata, and options for training,
# classification or transformers' decoding.
IGNORED_CONFIG_KEYS = re.compile(
    r"""_.* | .*_version | .*_token_id | .*(dropout|pdrop) | summary_.* | output_.* | unsloth_.*
    | architectures | (torch_)?dtype | torchscript | use_bfloat16 | tf_legacy_loss | return_dict.*
    | id2label | label2id | problem_type | finetuning_task | task_specific_params | prefix
    | tokenizer_class | transformers\.js_config | is_llama_config | is_decoder | use_cache
    | initializer_range | gradient_checkpointing | pretraining_tp | chunk_size_feed_forward
    | n_ctx | n_special | predict_special_tokens | reorder_and_upcast_attn | attn_implementation
    | do_sample | temperature | top_[kp] | typical_p | (min|max)_length | num_beam.*
    | num_return_sequences | .*_penalty | .*no_repeat_ngram_size | early_stopping""",
    re.VERBOSE,
)


class Unsupported(Exception):
    """Raised for a model feature that is not implemented natively. The message names it."""


class Module(NamedTuple):
    """A weight in the checkpoint, and its optional bias."""

    source: str  # transformers' name, without the base model's prefix.
    target: str  # The name in `forward`. Modules with equal `target` are concatenated in order.
    shape: tuple[int, ...]  # [output, input] for a linear layer.
    bias: bool = False
    transposed: bool = False  # Whether the checkpoint stores the weight as [input, output].
    offset: float = 0  # `forward` reads (the stored weight + `offset`) × `scale`.
    scale: float = 1

    @property
    def is_linear(self) -> bool:
        return len(self.shape) == 2 and self.target not in ("embedding", "positions")


class GroupedRows(NamedTuple):
    """Rows of a 4-bit matrix, as the arguments of the CPU kernels' `pack_groups`."""

    values: NDArray[np.uint8]
    scales: list[NDArray[Any]]
    block_scales: list[NDArray[np.float32]]


class Checkpoint(Protocol):
    """The stored tensors of a transformer."""

    def read(self, module: Module, part: str, rows: slice | None = None) -> NDArray[Any]:
        """Return a module's "weight" or "bias" in any float dtype, with the shape of `Module`.

        Only the embedding and the decoder are read by `rows`, which are in bounds and not empty.
        """

    def get_group_format(self, module: Module) -> str | None:
        """Return the 4-bit format of `module` if the kernels can use it without requantizing."""
        return None

    def read_groups(self, modules: Sequence[Module], row_count: int) -> Iterator[GroupedRows]:
        """Yield the first `row_count` rows of `modules` of one format, in whole panels."""
        return iter(())


class LowRank(NamedTuple):
    """A LoRA update, which adds `inputs @ down.T @ up.T`. `up` includes the LoRA's scaling."""

    down: NDArray[np.float32]  # [rank, input]
    up: NDArray[np.float32]  # [output, rank]


class TransformerConfig(msgspec.Struct, frozen=True, kw_only=True):
    """A decoder-only transformer. Fields have the names and defaults of config.json."""

    prefix: ClassVar[str]  # A regex for the optional prefix of the base model's tensor names.
    unused_modules: ClassVar[tuple[str, ...]] = ()  # Name prefixes of non-text tensors.
    # Maps the last component of a linear layer's name to the fraction of its leading outputs whose
    # inputs need more than 8 bits. The decoder's leading outputs are the most frequent tokens.
    high_precision_fractions: ClassVar[dict[str, float]] = {"down_proj": 1, "decoder": 1 / 8}

    hidden_size: Size
    tie_word_embeddings: bool = False
    is_causal: Literal[True] = True

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        """Raise `Unsupported` unless each of `options` is implemented, disabled or ignored."""
        for name, value in options.items():
            is_known = name in cls.__struct_encode_fields__ or name == "model_type"
            if value and not is_known and not IGNORED_CONFIG_KEYS.fullmatch(name):
                raise Unsupported(f"the option {name}")
        try:
            return msgspec.convert(options, cls)
        except msgspec.ValidationError as error:
            raise Unsupported(f"a value in its config ({error})") from None

    def remove_prefix(self, name: str) -> str:
        return re.sub(f"^{self.prefix}", "", name)

    def match_updates(self, updates: dict[str, LowRank]) -> dict[str, LowRank]:
        """Return `updates` keyed by `Module.source`. Raise `BadModel` for a bad name or shape."""
        updates = {self.remove_prefix(name): update for name, update in updates.items()}
        updates = {n: u for n, u in updates.items() if not n.startswith(self.unused_modules)}
        shapes = {m.source: m.shape for m in self.list_modules()[:-1] if m.is_linear}
        for name, update in sorted(updates.items()):
            if name not in shapes:
                raise BadModel(f"it adapts {name}, which is not a linear module of a layer.")
            if (len(update.up), update.down.shape[1]) != shapes[name]:
                raise BadModel(f"its {name} is not of the size that its base has.")
        return updates

    def list_attention_layers(self) -> list[AttentionLayer]:
        raise NotImplementedError

    def list_modules(self) -> list[Module]:
        """Return the checkpoint's modules, with the embedding first and the decoder last."""
        raise NotImplementedError

    def forward[Rows](self, ops: Operations[Rows]) -> Rows:
        raise NotImplementedError
