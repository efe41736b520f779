"""Linear attention: a recurrence whose state is a matrix for each head."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from manylane.errors import ModelError
from manylane.graph import Array, Shape, Tensor
from manylane.graph.dims import differ
from manylane.operators.checks import (
    divide_evenly,
    expect_positive,
    expect_rank,
    expect_shape,
    float_type,
    shared_float_type,
)
from manylane.operators.definition import operator


def linear_attention_shapes(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    update_rule: str,
    v_num_heads: int,
    **_: Any,
) -> list[Shape]:
    if ("gated" in update_rule, "delta" in update_rule) != (decay is not None, beta is not None):
        raise ModelError(f"decay and beta are not given as update rule {update_rule!r} needs")
    batch, steps, hidden = expect_rank(query, "the query", 3)
    heads, output_heads = v_num_heads or kv_num_heads, v_num_heads or q_num_heads
    expect_positive(heads=output_heads)
    for fewer in (q_num_heads, kv_num_heads):
        divide_evenly(output_heads, fewer, "the heads")
    key_size = divide_evenly(hidden, q_num_heads, "the query's features")
    value_size = divide_evenly(expect_rank(value, "the value", 3)[2], heads, "the value's features")
    state = (heads, key_size, value_size)
    expect_shape(key, "the key", batch, steps, kv_num_heads * key_size)
    expect_shape(value, "the value", batch, steps, heads * value_size)
    expect_shape(past, "past_state", batch, *state)
    expect_positive(head_size=key_size)
    for gate, name, widths in (
        (decay, "decay", (heads, heads * key_size)),
        (beta, "beta", (1, heads)),
    ):
        if gate is not None:
            width = expect_rank(gate, name, 3)[2]
            expect_shape(gate, name, batch, steps, width)
            if all(differ(width, each) for each in widths):
                raise ModelError(f"{name} has {width} features, and must have one of {widths}")
    return [(batch, steps, output_heads * value_size), (batch, *state), (batch, steps, *state)]


def linear_attention_types(query: Tensor, *others: Any, **_: Any) -> list[DTypeLike]:
    state = float_type(others[2] if len(others) > 2 and others[2] else query)
    return [shared_float_type(query, *others[:2], *others[3:]), state, state]


def _heads(x: Array, count: int, repeated_to: int) -> Array:
    """[batch, steps, features] to [batch, steps, heads, 1, head size]."""
    split = x.astype(np.float32).reshape(*x.shape[:2], count, 1, x.shape[2] // count)
    return split.repeat(repeated_to // count, 2)


@operator("LinearAttention", shape=linear_attention_shapes, dtype=linear_attention_types)
def linear_attention(
    query: Array,
    key: Array,
    value: Array,
    past: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: Literal["linear", "gated", "delta", "gated_delta"] = "gated_delta",
    v_num_heads: int = 0,
    output_count: int = 2,
) -> tuple[Array, ...]:
    """`chunk_size` is a hint for parallel forms of the recurrence, and changes no result."""
    (batch, steps, _), heads = query.shape, v_num_heads or kv_num_heads
    keys, values = _heads(key, kv_num_heads, heads), _heads(value, heads, heads)
    queries = _heads(query, q_num_heads, v_num_heads or q_num_heads)
    readers, key_size, value_size = queries.shape[2] // heads, keys.shape[4], values.shape[4]
    queries = queries.reshape(batch, steps, heads, readers, key_size) * (scale or key_size**-0.5)
    kept = None if decay is None else np.exp(_heads(decay, heads, heads)).swapaxes(3, 4)
    state = np.zeros((batch, heads, key_size, value_size), np.float32)
    state_type = (query if past is None else past).dtype
    if past is not None:
        state[:] = past
    y = np.empty((batch, steps, heads, readers, value_size), query.dtype)
    states = np.empty((batch, steps if output_count > 2 else 0, *state.shape[1:]), state_type)
    for time in range(steps):
        update = values[:, time]
        if kept is not None:
            state *= kept[:, time]
        if beta is not None:
            update = beta[:, time, :, None, None] * (update - keys[:, time] @ state)
        state += keys[:, time].swapaxes(2, 3) * update
        y[:, time] = queries[:, time] @ state
        if output_count > 2:
            states[:, time] = state
    return y.reshape(batch, steps, heads * readers * value_size), state.astype(state_type), states
