# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"
"""One decode step's attention on CUDA, which reads the paged KV cache in place.

In torch's operations, rotating, appending and gathering take a dozen kernels for each layer, and
copy the whole cache. Here `_SPLIT_COUNT` programs share the tokens of each key head, so that one
long sequence saturates the GPU, and a second kernel merges their results (as in Flash-Decoding).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from playground.architectures.operations import AttentionLayer

_SPLIT_COUNT = 16
# Bytes per key tile. The double-buffered key and value tiles must fit in shared memory.
_TILE_BYTES = 16384


def attend_one_step(
    qkv: Tensor,
    cache: Tensor,
    lengths: Tensor,
    block_table: Tensor,
    rotary: Tensor | None,
    layer: AttentionLayer,
) -> Tensor:
    """Append to `cache` [block, token, key heads then value heads, feature], and attend."""
    count, size, block_tokens = len(qkv), layer.head_size, cache.shape[1]
    group_size = layer.head_count // layer.kv_head_count
    padded_size = max(16, triton.next_power_of_2(size))
    # `partials` holds each split's normalized output, followed by its log-sum-exp.
    partials = qkv.new_empty(count * layer.head_count, _SPLIT_COUNT, size + 1, dtype=torch.float32)
    outputs = qkv.new_empty(count, layer.head_count * size)
    _attend_split[count, layer.kv_head_count, _SPLIT_COUNT](
        *(qkv, cache, lengths, block_table, rotary, partials),
        *(cache.stride(0), block_table.stride(0), layer.sliding_window or 1 << 30, layer.scale),
        kv_head_count=layer.kv_head_count,
        group_size=group_size,
        size=size,
        padded_group_size=max(16, triton.next_power_of_2(group_size)),
        padded_size=padded_size,
        block_tokens=block_tokens,
        tile_tokens=max(16, min(block_tokens, _TILE_BYTES // padded_size // qkv.itemsize)),
        split_count=_SPLIT_COUNT,
        num_stages=2,
        enable_fp_fusion=True,  # Triton 3.9 warns unless this option is explicit.
    )
    _merge_splits[(len(partials),)](
        partials, outputs, size, padded_size, _SPLIT_COUNT, enable_fp_fusion=True
    )
    return outputs


@triton.jit
def _load_rotated_heads(heads, features, mask, rotary, position, size: tl.constexpr):
    x = tl.load(heads + features, mask, 0)
    if rotary is not None:
        swapped = tl.load(heads + (features + size // 2) % size, mask, 0)
        factors = rotary + position * 2 * size + features
        cos, sin = tl.load(factors, features < size, 0), tl.load(factors + size, features < size, 0)
        x = (x * cos + swapped * sin).to(x.dtype)
    return x


@triton.jit(do_not_specialize=["table_stride", "window"])
def _attend_split(
    qkv,
    cache,
    lengths,
    block_table,
    rotary,
    partials,
    block_stride,
    table_stride,
    window,
    scale,
    kv_head_count: tl.constexpr,
    group_size: tl.constexpr,
    size: tl.constexpr,
    padded_group_size: tl.constexpr,
    padded_size: tl.constexpr,
    block_tokens: tl.constexpr,
    tile_tokens: tl.constexpr,
    split_count: tl.constexpr,
):
    sequence, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    position = tl.load(lengths + sequence * table_stride).to(tl.int32)
    block_table += sequence * table_stride
    cache += kv_head * size
    qkv += sequence * (group_size + 2) * kv_head_count * size
    kv_size = kv_head_count * size
    features, members = tl.arange(0, padded_size)[None, :], tl.arange(0, padded_group_size)[:, None]
    heads, is_feature = kv_head * group_size + members, features < size
    is_query = (members < group_size) & is_feature
    queries = _load_rotated_heads(qkv + heads * size, features, is_query, rotary, position, size)

    last_tile = position // tile_tokens
    if split == 0:  # Split 0 reads the last tile, so it appends the new key and value.
        key = qkv + group_size * kv_size + kv_head * size
        slot = cache + tl.load(block_table + position // block_tokens) * block_stride
        slot += position % block_tokens * 2 * kv_size
        rotated_key = _load_rotated_heads(key, features, is_feature, rotary, position, size)
        tl.store(slot + features, rotated_key, is_feature)
        value = tl.load(key + kv_size + features, is_feature)
        tl.store(slot + kv_size + features, value, is_feature)
    tl.debug_barrier()

    maxima = tl.full((padded_group_size, 1), -1e30, tl.float32)
    sums = tl.zeros((padded_group_size, 1), tl.float32)
    outputs = tl.zeros((padded_group_size, padded_size), tl.float32)
    first = tl.maximum(position + 1 - window, 0)
    for back in range(split, last_tile - first // tile_tokens + 1, split_count):
        start = (last_tile - back) * tile_tokens
        tokens = start + tl.arange(0, tile_tokens)
        is_visible = (tokens >= first) & (tokens <= position)
        block = cache + tl.load(block_table + start // block_tokens) * block_stride
        keys = block + (tokens % block_tokens)[:, None] * 2 * kv_size + features
        is_loaded = is_visible[:, None] & is_feature
        values = tl.load(keys + kv_size, is_loaded, 0)
        scores = tl.dot(queries, tl.trans(tl.load(keys, is_loaded, 0)), input_precision="ieee")
        scores = tl.where(is_visible[None, :], scores * scale, -1e30)
        new_maxima = tl.maximum(maxima, tl.max(scores, 1, keep_dims=True))
        weights, decay = tl.exp(scores - new_maxima), tl.exp(maxima - new_maxima)
        sums, maxima = sums * decay + tl.sum(weights, 1, keep_dims=True), new_maxima
        outputs = outputs * decay + tl.dot(weights.to(values.dtype), values, input_precision="ieee")

    sums = tl.maximum(sums, 1)  # `sums` is below 1 only for a split with no tokens.
    partials += ((sequence * kv_head_count * group_size + heads) * split_count + split) * (size + 1)
    tl.store(partials + features, outputs / sums, is_query)
    tl.store(partials + size, maxima + tl.log(sums), members < group_size)


@triton.jit
def _merge_splits(
    partials, outputs, size: tl.constexpr, padded_size: tl.constexpr, split_count: tl.constexpr
):
    head, features = tl.program_id(0), tl.arange(0, padded_size)
    partials += (head * split_count + tl.arange(0, split_count)[:, None]) * (size + 1)
    log_sums = tl.load(partials + size)
    weights = tl.exp(log_sums - tl.max(log_sums))
    parts = tl.load(partials + features[None, :], features[None, :] < size, 0)
    merged = tl.sum(parts * weights, 0) / tl.sum(weights)
    tl.store(outputs + head * size + features, merged, features < size)
