"""Scaled dot-product attention and rotary embeddings, as matrix products and a softmax.

Past the first step, queries, keys and values are all [batch, heads, length, head size].
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from manylane.errors import ModelError
from manylane.graph import DType, Tensor
from manylane.operators.checks import (
    divide_evenly,
    expect_positive,
    expect_rank,
    expect_together,
    float_type,
)
from manylane.operators.composite import Results, composite
from manylane.operators.emitter import Emitter

_SWAP_HEADS = (0, 2, 1, 3)


class Scores(NamedTuple):
    """The attention scores at each stage, all [batch, heads, queries, keys]."""

    raw: Tensor
    capped: Tensor
    biased: Tensor


def separate_heads(emit: Emitter, x: Tensor, heads: int | None) -> Tensor:
    """[batch, length, hidden] to [batch, length, heads, head size]."""
    if heads is None:
        raise ModelError("inputs of rank 3 need the number of heads")
    expect_positive(num_heads=heads)
    if x.shape is None:
        # The rank is kept, so that the next layer refuses any but 3.
        return emit("Reshape", x, emit("Concat", emit("Shape", x, end=-1), [heads, -1], axis=0))
    size = divide_evenly(expect_rank(x, "an input", 3)[2], heads, "the hidden size")
    return emit("Reshape", x, [0, 0, heads, size if isinstance(size, int) else -1])


def split_heads(emit: Emitter, x: Tensor, heads: int | None) -> Tensor:
    """[batch, length, hidden] to [batch, heads, length, head size], unless it is that already."""
    float_type(x)
    if x.shape is not None and len(expect_rank(x, "an input", 3, 4)) == 4:
        return x
    return emit("Transpose", separate_heads(emit, x, heads), perm=_SWAP_HEADS)


def merge_heads(emit: Emitter, x: Tensor) -> Tensor:
    return _flatten_heads(emit, emit("Transpose", x, perm=_SWAP_HEADS))


def _flatten_heads(emit: Emitter, x: Tensor) -> Tensor:
    hidden = emit("Mul", emit("Shape", x, start=2, end=3), emit("Shape", x, start=3))
    return emit("Reshape", x, emit("Concat", [0, 0], hidden, axis=0))


def after(emit: Emitter, past: Tensor | None, new: Tensor) -> Tensor:
    return new if past is None else emit("Concat", past, new, axis=2)


def provably_equal(a: Tensor, a_axis: int, b: Tensor, b_axis: int) -> bool:
    """Whether two axes are known to be there, and to have one length."""
    lengths = [(x.shape or ())[axis:][:1] for x, axis in ((a, a_axis), (b, b_axis))]
    return lengths[0] == lengths[1] != ()


def per_head_product(emit: Emitter, a: Tensor, b: Tensor) -> Tensor:
    """a @ b, where neighbouring heads of `a` may share a head of `b`."""
    if provably_equal(a, 1, b, 1):
        return emit("MatMul", a, b)
    if a.shape is not None and b.shape is not None:
        heads, shared = (expect_rank(x, "an input", 4)[1] for x in (a, b))
        divide_evenly(heads, shared, "the query heads")
    # Heads are repeated as exporters do it, so a backend that reads past that serves both.
    count = emit("Shape", a, start=1, end=2)
    group = emit("Div", count, emit("Shape", b, start=1, end=2))
    copies = emit("Expand", emit("Unsqueeze", b, [2]), emit("Concat", group, [1, 1], axis=0))
    target = emit("Concat", emit("Shape", b, end=1), count, emit("Shape", b, start=2), axis=0)
    return emit("MatMul", a, emit("Reshape", copies, target, allowzero=1))


def score(
    emit: Emitter,
    query: Tensor,
    key: Tensor,
    biases: Sequence[Tensor | None],
    scale: float | None,
    softcap: float = 0.0,
) -> Scores:
    if scale is None:
        factor = emit("Pow", emit.cast(emit.length(query, 3), np.float64), -0.5)
    else:
        factor = Tensor.constant(np.array(scale, np.float64))
    keys = emit("Transpose", key, perm=(0, 1, 3, 2))
    if query.dtype.itemsize < 4:
        # In 16 bits the product could overflow before it is scaled.
        root = emit.cast(emit("Sqrt", factor), query.dtype)
        raw = per_head_product(emit, emit("Mul", query, root), emit("Mul", keys, root))
    else:
        raw = emit("Mul", per_head_product(emit, query, keys), emit.cast(factor, query.dtype))
    capped = emit.scale(emit("Tanh", emit("Div", raw, softcap)), softcap) if softcap else raw
    # The biases are summed first, since they are smaller than the scores.
    return Scores(raw, capped, emit.plus(capped, _total(emit, biases)))


def _total(emit: Emitter, biases: Sequence[Tensor | None]) -> Tensor | None:
    given = [bias for bias in biases if bias is not None]
    return functools.reduce(emit.plus, given) if given else None


def as_bias(emit: Emitter, allowed: Tensor, dtype: DType, penalty: float = -math.inf) -> Tensor:
    return emit("Where", allowed, np.zeros((), dtype), np.array(penalty, dtype))


def band_bias(
    emit: Emitter, query: Tensor, key: Tensor, offset: Tensor | None, left: int, right: int
) -> Tensor | None:
    """Lets query i see keys `offset + i - left` to `offset + i + right`. -1 is no bound."""
    if left < 0 and right < 0:
        return None
    here = emit.plus(emit("Unsqueeze", emit.indices(query, 2), [1]), offset)
    ahead = emit("Sub", emit.indices(key, 2), here)
    bounds = [emit("LessOrEqual", ahead, right)] if right >= 0 else []
    bounds += [emit("GreaterOrEqual", ahead, -left)] if left >= 0 else []
    return as_bias(emit, emit("And", *bounds) if len(bounds) > 1 else bounds[0], query.dtype)


def per_sequence(emit: Emitter, values: Tensor) -> Tensor:
    """One integer for each sequence of a batch, shaped to broadcast against scores."""
    return emit("Reshape", emit.cast(values, np.int64), [-1, 1, 1, 1])


@composite("Attention")
def attention(
    emit: Emitter,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: DType | None = None,
) -> Results:
    expect_together(past_key=past_key, past_value=past_value)
    packed = bool(q_num_heads and query.shape is None) or query.rank == 3
    dtype = query.dtype
    query = split_heads(emit, query, q_num_heads)
    key = after(emit, past_key, split_heads(emit, key, kv_num_heads))
    value = after(emit, past_value, split_heads(emit, value, kv_num_heads))

    offset = None if past_key is None else emit.length(past_key, 2)
    biases = [None if mask is None else _padded_bias(emit, mask, key)]
    if lengths is not None:
        ends = per_sequence(emit, lengths)
        offset = offset or emit("Sub", ends, emit.length(query, 2))
        biases.append(as_bias(emit, emit("Less", emit.indices(key, 2), ends), dtype))
    right = 0 if is_causal else right_window_size
    biases.append(band_bias(emit, query, key, offset, left_window_size, right))

    bias = _total(emit, biases)
    scores = score(emit, query, key, [bias], scale, softcap)
    precision = dtype if softmax_precision is None else softmax_precision
    weights = emit.cast(emit("Softmax", emit.cast(scores.biased, precision)), dtype)
    y = per_head_product(emit, emit.cast(weights, value.dtype), value)
    y = emit("Transpose", y, perm=_SWAP_HEADS) if packed else y
    if bias is not None and (mask is not None or lengths is not None or left_window_size >= 0):
        # A query that sees no key gives zeros. They are put in last, to leave the products alone.
        peaks = emit("ReduceMax", emit("Expand", bias, [1, 1, 1, 1]), [-1])
        blind = emit("Equal", peaks, -math.inf)
        weights = emit("Where", blind, 0.0, weights)
        y = emit("Where", emit("Transpose", blind, perm=_SWAP_HEADS) if packed else blind, 0.0, y)
    y = emit.cast(_flatten_heads(emit, y) if packed else y, dtype)
    return y, key, value, (*scores, weights)[qk_matmul_output_mode]


def _padded_bias(emit: Emitter, mask: Tensor, key: Tensor) -> Tensor:
    """A mask as a bias. Keys past its end are hidden."""
    bias = as_bias(emit, mask, key.dtype) if mask.dtype == np.bool_ else emit.cast(mask, key.dtype)
    if mask.shape == () or provably_equal(mask, -1, key, 2):
        return bias
    missing = emit("Sub", emit("Shape", key, start=2, end=3), emit("Shape", mask, start=-1))
    return emit(
        "Pad", bias, emit("Concat", [0], missing, axis=0), np.array(-math.inf, key.dtype), [-1]
    )


def rotate(
    emit: Emitter, x: Tensor, cos: Tensor, sin: Tensor, head_axis: int, interleaved: int
) -> Tensor:
    """Turns pairs among each head's leading features. The angles are [batch, length, pairs]."""
    whole = bool(x.shape and cos.shape and x.dims[-1] == 2 * cos.dims[-1])
    half = emit("Shape", cos, start=-1)
    width = emit("Add", half, half)
    cos, sin = (emit("Unsqueeze", table, [head_axis]) for table in (cos, sin))
    if interleaved:
        first, second = (emit("Slice", x, [start], width, [3], [2]) for start in (0, 1))
    else:
        first, second = emit("Slice", x, [0], half, [3]), emit("Slice", x, half, width, [3])
    parts = [
        emit("Sub", emit("Mul", first, cos), emit("Mul", second, sin)),
        emit("Add", emit("Mul", first, sin), emit("Mul", second, cos)),
    ]
    if interleaved:
        pairs = emit("Concat", *(emit("Unsqueeze", part, [4]) for part in parts), axis=4)
        parts = [emit("Reshape", pairs, emit("Concat", [0, 0, 0], width, axis=0))]
    if not whole:
        parts.append(emit("Slice", x, width, emit("Shape", x, start=3), [3]))
    return emit("Concat", *parts, axis=3) if len(parts) > 1 else parts[0]


@composite("RotaryEmbedding")
def rotary_embedding(
    emit: Emitter,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    if positions is not None:
        cos, sin = (emit("Gather", table, positions) for table in (cos, sin))
    if rotary_embedding_dim and (cos.shape or ())[-1:] != (rotary_embedding_dim // 2,):
        pairs = [rotary_embedding_dim // 2]
        cos, sin = (emit("Slice", table, [0], pairs, [-1]) for table in (cos, sin))
    if len(expect_rank(x, "the input", 3, 4)) == 4:
        return rotate(emit, x, cos, sin, -3, interleaved)
    y = rotate(emit, separate_heads(emit, x, num_heads), cos, sin, -2, interleaved)
    return emit("Reshape", y, emit("Shape", x), allowzero=1)
