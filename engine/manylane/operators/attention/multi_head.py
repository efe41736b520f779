"""ONNX Runtime's multi-head attention operators, in the terms of the standard one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from manylane.errors import UnsupportedError
from manylane.graph import Tensor
from manylane.operators.attention.standard import (
    after,
    as_bias,
    band_bias,
    merge_heads,
    per_sequence,
    provably_equal,
    score,
    split_heads,
)
from manylane.operators.checks import expect_integers, expect_rank, expect_together
from manylane.operators.composite import Flag, Results, composite, refuse
from manylane.operators.emitter import Emitter
from manylane.operators.quantized.wrapped import matmul_integer_to_float


def _padding_bias(emit: Emitter, mask: Tensor | None, key: Tensor, penalty: float) -> Tensor | None:
    """A mask is ones and zeros, or a list that begins with each sequence's end.

    In a list of 2 * batch, each one's start follows. In one of 3 * batch + 2, what follows is where
    the sequences would lie without their padding, which has no bearing on the result.
    """
    if mask is None:
        return None
    expect_integers(mask)
    if mask.rank == 4:
        raise UnsupportedError("an attention mask of rank 4")
    if len(expect_rank(mask, "the mask", 1, 2, 3)) > 1:
        allowed = emit("Greater", mask, np.zeros((), mask.dtype))
        allowed = emit("Unsqueeze", allowed, [1, 2] if mask.rank == 2 else [1])
        return as_bias(emit, allowed, key.dtype, penalty)
    batch, keys = emit("Shape", key, end=1), emit.indices(key, 2)
    if provably_equal(mask, 0, key, 0):
        return as_bias(emit, emit("Less", keys, per_sequence(emit, mask)), key.dtype, penalty)
    double = emit("Add", batch, batch)
    ends = per_sequence(emit, emit("Gather", mask, emit.indices(key, 0)))
    following = emit("Slice", emit("Pad", mask, emit("Concat", [0], batch, axis=0)), batch, double)
    has_starts = emit("Equal", emit("Shape", mask), double)
    starts = emit("Where", has_starts, per_sequence(emit, following), 0)
    allowed = emit("And", emit("Less", keys, ends), emit("GreaterOrEqual", keys, starts))
    return as_bias(emit, allowed, key.dtype, penalty)


def _unpacked(emit: Emitter, packed: Tensor, count: int) -> list[Tensor]:
    """[batch, length, heads, count, head size] to `count` of [batch, length, hidden]."""
    parts = emit.several("Split", count, packed, [1] * count, axis=3)
    expect_rank(packed, "a packed input", 5)
    return [emit("Reshape", part, [0, 0, -1]) for part in parts]


@composite("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    emit: Emitter,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_length: Tensor | None = None,
    beams: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: Flag = 0,
) -> Results:
    refuse("MultiHeadAttention", past_sequence_length=past_length, cache_indirection=beams)
    expect_together(past_key=past_key, past_value=past_value)
    if key is None:
        query, key, value = _unpacked(emit, query, 3)
    elif value is None:
        key, value = _unpacked(emit, key, 2)
    if bias is not None:
        width = emit("Shape", query, start=-1)
        rest = emit("Sub", emit("Shape", bias), emit("Add", width, width))
        biases = emit.several("Split", 3, bias, emit("Concat", width, width, rest, axis=0))
        # Keys and values that come split into heads were projected earlier, bias and all.
        query, key, value = (
            x if len(x.shape or ()) == 4 else emit("Add", x, part)
            for x, part in zip((query, key, value), biases, strict=True)
        )
    query, key, value = (split_heads(emit, x, num_heads) for x in (query, key, value))
    offset = None if past_key is None else emit.length(past_key, 2)
    if unidirectional and not provably_equal(query, 2, key, 2):
        # The last query is the newest token, and sees all the keys, however many they are.
        is_last = emit("Equal", emit("Add", emit.indices(query, 2), 1), emit.length(query, 2))
        leap = emit("Where", is_last, emit.length(key, 2), 0)
        offset = emit.plus(emit("Unsqueeze", leap, [1]), offset)
    key, value = after(emit, past_key, key), after(emit, past_value, value)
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
    if emit.output_count == 1:
        return (y,)
    return y, emit("Concat", *(emit("Unsqueeze", part, [0]) for part in cache), axis=0)


@composite("com.microsoft.Attention", like=multi_head_attention)
def packed_attention(
    emit: Emitter,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_length: Tensor | None = None,
    *,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    **attributes: Any,
) -> Results:
    """`rotary_embedding_dim` means nothing without `do_rotary`."""
    refuse("Attention", past_sequence_length=past_length)
    third = emit("Div", emit("Shape", weights, start=1), 3)
    sizes = qkv_hidden_sizes or emit("Concat", third, third, third, axis=0)
    # Splitting the weights, which are constant, saves splitting the product at every run.
    matrices = emit.several("Split", 3, weights, sizes, axis=1)
    biases = [None] * 3 if bias is None else emit.several("Split", 3, bias, sizes)
    projections = [
        emit.plus(emit("MatMul", x, matrix), part)
        for matrix, part in zip(matrices, biases, strict=True)
    ]
    return _self_attention(emit, projections, mask, past, attention_bias, **attributes)


@composite("com.microsoft.QAttention", like=multi_head_attention)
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
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
    **attributes: Any,
) -> Results:
    joined = matmul_integer_to_float(
        emit, x, weights, x_scale, weights_scale, x_zero, weights_zero, bias
    )
    return _self_attention(
        emit,
        emit.several("Split", 3, joined, axis=-1, num_outputs=3),
        mask,
        past,
        None,
        **attributes,
    )
