"""ONNX Runtime's operators for decoders: grouped heads over a cache, and rotary positions."""

from __future__ import annotations

from typing import Literal

import numpy as np

from manylane.errors import ModelError, UnsupportedError
from manylane.graph import Tensor
from manylane.operators.attention.standard import (
    as_bias,
    merge_heads,
    per_head_product,
    per_sequence,
    provably_equal,
    rotary_embedding,
    rotate,
    score,
    split_heads,
)
from manylane.operators.checks import divide_evenly, expect_positive, expect_rank, expect_together
from manylane.operators.composite import Flag, Results, composite, refuse
from manylane.operators.emitter import Emitter


@composite("com.microsoft.GroupQueryAttention", shaped_by=(6,))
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
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    query_gain: Tensor | None = None,
    key_gain: Tensor | None = None,
    query_lengths: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: Flag = 1,
    do_rotary: Flag = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    kv_cache_bit_width: Literal[0] = 0,
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    qk_output: Literal[0] = 0,
    rotary_interleaved: Flag = 0,
    scale: float = 0.0,
    sliding_window_cache: Literal[0] = 0,
    smooth_softmax: Literal[-1, 0, 1] = -1,
    softcap: float = 0.0,
    v_quant_type: Literal["NONE"] = "NONE",
) -> Results:
    """`qk_norm_epsilon` means nothing without the gains."""
    refuse(
        "GroupQueryAttention",
        k_scale=key_scale,
        v_scale=value_scale,
        q_norm_weight=query_gain,
        k_norm_weight=key_gain,
        query_seqlens=query_lengths,
    )
    if local_window_size == 0 or (local_window_size > 0 and not causal):
        raise UnsupportedError(f"local_window_size={local_window_size} with causal={causal}")
    if last_positions is None or total_length is None:
        raise ModelError("seqlens_k and total_sequence_length are required")
    expect_together(key=key, value=value)
    expect_together(past_key=past_key, past_value=past_value)
    expect_positive(num_heads=num_heads, kv_num_heads=kv_num_heads)
    batch = emit("Shape", query, end=1)  # Inference would say the broadcast of all the inputs'.
    if key is None or value is None:
        heads = [num_heads, kv_num_heads, kv_num_heads]
        joined = split_heads(emit, query, sum(heads))
        query, key, value = emit.several("Split", 3, joined, heads, axis=1)
    else:
        query = split_heads(emit, query, num_heads)
        key, value = split_heads(emit, key, kv_num_heads), split_heads(emit, value, kv_num_heads)

    # A prompt that is padded on the right is longer than its sequence, and starts at 0.
    ends = emit("Add", emit("Reshape", emit.cast(last_positions, np.int64), [-1]), 1)
    starts = emit("Max", emit("Sub", ends, emit.length(query, 2)), 0)
    places = emit("Add", emit("Unsqueeze", starts, [1]), emit.indices(query, 2))
    total = emit("Reshape", emit.cast(total_length, np.int64), [1])
    if do_rotary:
        turns = places if positions is None else _given_positions(emit, positions, query, total)
        cos, sin = (emit("Gather", table, turns) for table in (cos, sin))
        query = rotate(emit, query, cos, sin, -3, rotary_interleaved)
        if not provably_equal(query, 2, key, 2):  # a layer that shares a cache brings no keys
            count = emit("Shape", key, start=2, end=3)
            cos, sin = (emit("Slice", table, [0], count, [1]) for table in (cos, sin))
        key = rotate(emit, key, cos, sin, -3, rotary_interleaved)
    if past_key is not None and past_value is not None:
        past_key, past_value = _make_room(emit, past_key, past_value, ends, total)
        key = emit("TensorScatter", past_key, key, starts)
        value = emit("TensorScatter", past_value, value, starts)

    seen_key, seen_value = (emit("Slice", x, [0], total, [2]) for x in (key, value))
    newest = per_sequence(emit, emit("Sub", ends, 1))
    if causal:
        newest = emit("Min", newest, emit("Unsqueeze", places, [1, 3]))
    biases = [_window_bias(emit, seen_key, newest, local_window_size), attention_bias]
    scores = score(emit, query, seen_key, biases, scale or None, max(softcap, 0.0)).biased
    if head_sink is None and smooth_softmax == 1:
        head_sink = Tensor.constant(np.zeros(1, query.dtype))
    weights = _softmax_with_sink(emit, scores, head_sink)
    y = merge_heads(emit, per_head_product(emit, weights, seen_value))
    shape = emit("Concat", batch, emit("Shape", y, start=1), axis=0)
    return emit("Reshape", y, shape, allowzero=1), key, value


def _given_positions(emit: Emitter, positions: Tensor, query: Tensor, total: Tensor) -> Tensor:
    """In a first prompt, all the sequences count on from the very first position that is given."""
    length = emit("Shape", query, start=2, end=3)
    counted = emit("Add", emit("Slice", positions, [0, 0], [1, 1]), emit.indices(query, 2))
    listed = emit("Slice", positions, [0], length, [1])
    return emit("Where", emit("Equal", length, total), counted, listed)


def _make_room(
    emit: Emitter, keys: Tensor, values: Tensor, ends: Tensor, total: Tensor
) -> list[Tensor]:
    """The cache, grown to `total` if it is shorter, with zeros past each sequence's end.

    A caller's buffer may hold anything there, and a NaN would get through any mask.
    """
    growth = emit("Max", emit("Sub", total, emit("Shape", keys, start=2, end=3)), 0)
    pads = emit("Concat", [0], growth, axis=0)
    keys, values = (emit("Pad", past, pads, None, [2]) for past in (keys, values))
    live = emit("Less", emit("Unsqueeze", emit.indices(keys, 2), [1]), per_sequence(emit, ends))
    return [emit("Where", live, past, 0.0) for past in (keys, values)]


def _window_bias(emit: Emitter, key: Tensor, newest: Tensor, window: int) -> Tensor:
    """Lets each query see the `window` keys that end with its `newest`. Negative is all of them."""
    age = emit("Sub", newest, emit.indices(key, 2))
    allowed = emit("GreaterOrEqual", age, 0)
    if window > 0:
        allowed = emit("And", allowed, emit("Less", age, window))
    return as_bias(emit, allowed, key.dtype)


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
    interleaved: Flag = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    if scale != 1:
        raise UnsupportedError(f"attribute scale={scale} of com.microsoft.RotaryEmbedding")
    if positions.rank < 2:
        positions = emit("Add", emit.indices(x, -2), emit("Reshape", positions, [1]))
    if x.rank == 3 and not num_heads:
        head_size = 2 * expect_rank(cos, "cos_cache", 2)[1]
        num_heads = int(divide_evenly(x.dims[2], head_size, "the hidden size"))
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
