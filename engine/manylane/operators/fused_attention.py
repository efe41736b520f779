"""ONNX Runtime's attention operators, in the terms of the standard one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from manylane.errors import ModelError, UnsupportedError
from manylane.graph import Tensor
from manylane.operators.attention import (
    after,
    as_bias,
    band_bias,
    merge_heads,
    per_head_product,
    per_sequence,
    rotary_embedding,
    rotate,
    score,
    split_heads,
)
from manylane.operators.composite import Emitter, Results, composite
from manylane.operators.operands import divide_evenly, expect_rank
from manylane.operators.quantized import matmul_integer_to_float


def _padding_bias(emit: Emitter, mask: Tensor | None, key: Tensor, penalty: float) -> Tensor | None:
    """A mask is each sequence's end (then, optionally, each one's start), or ones and zeros."""
    if mask is None:
        return None
    if len(expect_rank(mask, "the mask", 1, 2, 3)) > 1:
        allowed = emit("Greater", mask, np.zeros((), mask.dtype))
        allowed = emit("Unsqueeze", allowed, [1, 2] if mask.rank == 2 else [1])
        return as_bias(emit, allowed, key.dtype, penalty)
    batch, keys = emit("Shape", key, end=1), emit.indices(key, 2)
    if key.shape is not None and mask.dims[0] == key.dims[0]:
        return as_bias(emit, emit("Less", keys, per_sequence(emit, mask)), key.dtype, penalty)
    # Zeros stand in for starts that are not there.
    bounds = emit("Pad", mask, emit("Concat", [0], batch, axis=0))
    ends = per_sequence(emit, emit("Slice", bounds, [0], batch))
    starts = per_sequence(emit, emit("Slice", bounds, batch, emit("Add", batch, batch)))
    allowed = emit("And", emit("Less", keys, ends), emit("GreaterOrEqual", keys, starts))
    return as_bias(emit, allowed, key.dtype, penalty)


@composite("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    emit: Emitter,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Results:
    if bias is not None:
        width, total = int(query.dims[-1]), int(bias.size)
        biases = emit.several(3, "Split", bias, [width, width, total - 2 * width])
        # Keys and values that come split into heads were projected earlier, bias and all.
        query, key, value = (
            emit("Add", x, part) if x.rank == 3 else x
            for x, part in zip((query, key, value), biases, strict=True)
        )
    query, key, value = (split_heads(emit, x, num_heads) for x in (query, key, value))
    key, value = after(emit, past_key, key), after(emit, past_value, value)
    offset = None if past_key is None else emit.length(past_key, 2)
    causal = band_bias(emit, query, key, offset, -1, 0 if unidirectional else -1)
    padding = _padding_bias(emit, mask, key, mask_filter_value)
    scores = score(emit, query, key, [padding, causal, attention_bias], scale or None).biased
    return merge_heads(emit, emit("MatMul", emit("Softmax", scores), value)), key, value, scores


def _self_attention(
    emit: Emitter,
    projections: Sequence[Tensor],
    mask: Tensor | None,
    past: Tensor | None,
    attention_bias: Tensor | None,
    **attributes: Any,
) -> Results:
    """Attention whose cache is one tensor, with the keys stacked on the values."""
    query, key, value = projections
    past_key, past_value = (past and emit("Gather", past, index) for index in (0, 1))
    y, *cache, _ = multi_head_attention(
        emit, query, key, value, None, mask, attention_bias, past_key, past_value, **attributes
    )
    if not emit.wants(1):
        return (y,)
    return y, emit("Concat", *(emit("Unsqueeze", part, [0]) for part in cache), axis=0)


@composite("com.microsoft.Attention")
def packed_attention(
    emit: Emitter,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Results:
    columns = int(expect_rank(weights, "the weight", 2)[1])
    sizes = qkv_hidden_sizes or [int(divide_evenly(columns, 3, "the weight's columns"))] * 3
    # Splitting the weights, which are constant, saves splitting the product at every run.
    matrices = emit.several(3, "Split", weights, sizes, axis=1)
    biases = [None] * 3 if bias is None else emit.several(3, "Split", bias, sizes)
    projections = [
        emit.add(emit("MatMul", x, matrix), part)
        for matrix, part in zip(matrices, biases, strict=True)
    ]
    return _self_attention(
        emit,
        projections,
        mask,
        past,
        attention_bias,
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )


@composite("com.microsoft.QAttention")
def quantized_attention(
    emit: Emitter,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weights_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weights_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Results:
    joined = matmul_integer_to_float(
        emit, x, weights, x_scale, weights_scale, x_zero, weights_zero, bias
    )
    return _self_attention(
        emit,
        emit.several(3, "Split", joined, axis=-1, num_outputs=3),
        mask,
        past,
        None,
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )


@composite("com.microsoft.GroupQueryAttention")
def group_query_attention(
    emit: Emitter,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    last_positions: Tensor | None = None,
    total_length: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: Literal[1] = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    qk_output: Literal[0] = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
) -> Results:
    if last_positions is None or total_length is None:
        raise ModelError("seqlens_k and total_sequence_length are required")
    if key is None or value is None:
        heads = [num_heads, kv_num_heads, kv_num_heads]
        joined = split_heads(emit, query, sum(heads))
        query, key, value = emit.several(3, "Split", joined, heads, axis=1)
    query = split_heads(emit, query, num_heads)
    key, value = split_heads(emit, key, kv_num_heads), split_heads(emit, value, kv_num_heads)

    # A prompt that is padded on the right is longer than its sequence, and starts at 0.
    ends = emit("Add", emit("Reshape", emit.cast(last_positions, np.int64), [-1]), 1)
    starts = emit("Max", emit("Sub", ends, emit.length(query, 2)), 0)
    if do_rotary:
        if positions is None:
            positions = emit("Add", emit("Unsqueeze", starts, [1]), emit.indices(query, 2))
        cos, sin = (emit("Gather", table, positions) for table in (cos, sin))
        query, key = (rotate(emit, x, cos, sin, -3, rotary_interleaved) for x in (query, key))
    total = emit("Reshape", emit.cast(total_length, np.int64), [1])
    key, value = (
        _update_cache(emit, past, new, starts, total)
        for past, new in ((past_key, key), (past_value, value))
    )

    seen_key, seen_value = (emit("Slice", x, [0], total, [2]) for x in (key, value))
    left = local_window_size - 1 if local_window_size > 0 else -1
    band = band_bias(emit, query, seen_key, per_sequence(emit, starts), left, 0)
    scores = score(emit, query, seen_key, [band, attention_bias], scale or None, softcap).biased
    if head_sink is None and smooth_softmax == 1:
        head_sink = Tensor.constant(np.zeros(1, query.dtype))
    weights = _softmax_with_sink(emit, scores, head_sink)
    return merge_heads(emit, per_head_product(emit, weights, seen_value)), key, value


def _update_cache(
    emit: Emitter, past: Tensor | None, new: Tensor, starts: Tensor, total: Tensor
) -> Tensor:
    """The cache, grown to `total` if it is shorter, with each sequence's new entries written."""
    if past is None:
        return new
    growth = emit("Max", emit("Sub", total, emit("Shape", past, start=2, end=3)), 0)
    grown = emit("Pad", past, emit("Concat", [0], growth, axis=0), None, [2])
    return emit("TensorScatter", grown, new, starts)


def _softmax_with_sink(emit: Emitter, scores: Tensor, sink: Tensor | None) -> Tensor:
    """A sink is one more score for each head, which takes its share and weighs no value."""
    if sink is None:
        return emit("Softmax", scores)
    shape = emit("Concat", emit("Shape", scores, end=3), [1], axis=0)
    column = emit("Expand", emit("Reshape", sink, [-1, 1, 1]), shape)
    return emit("Slice", emit("Softmax", emit("Concat", scores, column, axis=3)), [0], [-1], [3])


@composite("com.microsoft.RotaryEmbedding")
def offset_rotary_embedding(
    emit: Emitter,
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    if scale != 1:
        raise UnsupportedError(f"attribute scale={scale} of com.microsoft.RotaryEmbedding")
    if positions.rank < 2:
        positions = emit("Add", emit.indices(x, x.rank - 2), positions)
    if x.rank == 3 and not num_heads:
        num_heads = int(divide_evenly(x.dims[2], 2 * cos.dims[1], "the hidden size"))
    return rotary_embedding(
        emit,
        x,
        cos,
        sin,
        positions,
        interleaved=interleaved,
        num_heads=num_heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )
