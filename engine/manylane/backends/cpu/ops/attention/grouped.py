"""ONNX Runtime's GroupQueryAttention, whole: one step adds to the caches, and one attends."""

from __future__ import annotations

from typing import Any

import numpy as np

from manylane.backends.cpu.ops.attention.lowering import Attending, strides_of
from manylane.backends.cpu.ops.attention.records import (
    Angles,
    Appending,
    AppendStep,
    Cache,
    Operands,
    Scoring,
    Sizes,
    Strides,
)
from manylane.backends.cpu.workload import FLOAT, Settings
from manylane.backends.native.operands import Operand, known
from manylane.backends.native.tape import Tape, split
from manylane.backends.native.workload import Fusion
from manylane.errors import ModelError
from manylane.graph import Layer, Links
from manylane.operators import OPERATORS
from manylane.tracing import all_of, ceil_div, maximum, require, when, where

_PAST_KEY, _PAST_VALUE, _LASTS, _TOTAL, _COS, _SIN, _POSITIONS = range(3, 10)
_TURN, _TURN_BACK = (2, 0, 1, 3), (1, 2, 0, 3)
"""From [batch, heads, length, depth] to how state keeps a cache, and back."""
_CARRIED_FLOATS = 1 << 17
"""Of each cache, by one item. A cache that grows in place needs none, so these items are long."""


class GroupedAttention(Attending):
    ops = ("com.microsoft.GroupQueryAttention",)

    @classmethod
    def accepts(cls, layer: Layer) -> bool:
        query, past, lasts = layer.operand(0), layer.input(_PAST_KEY), layer.operand(_LASTS)
        integers = {_LASTS: np.int32, _TOTAL: np.int32, _POSITIONS: np.int64}
        types = [x.dtype == integers.get(at, FLOAT) for at, x in enumerate(layer.inputs) if x]
        is_flat = all(len(x.shape or range(3)) == 3 for x in (query, *layer.inputs[1:3]) if x)
        return bool(past and lasts) and all(types) and is_flat

    @classmethod
    def fuse_turns(cls, layer: Layer, links: Links) -> Fusion | None:
        """Takes in the transposes that keep its caches as state."""
        if layer.op not in cls.ops or len(layer.outputs) < 3:
            return None
        pasts = layer.inputs[_PAST_KEY:_LASTS]
        before = [links.producer(x, "Transpose") for x in pasts if x and links.sole_consumer(x)]
        after = [links.sole_consumer(y, "Transpose") for y in layer.outputs[1:3]]
        turns = [each for each in (*before, *after) if each]
        if [tuple(x.attributes["perm"] or ()) for x in turns] != [_TURN_BACK] * 2 + [_TURN] * 2:
            return None
        inputs = [*layer.inputs]
        inputs[_PAST_KEY:_LASTS] = [each.operand(0) for each in turns[:2]]
        outputs = [layer.output, *[each.output for each in turns[2:]]]
        part, attributes = [*turns[:2], layer, *turns[2:]], layer.attributes | {"turned": True}
        return Fusion(
            part, layer.op, inputs, outputs, attributes, cls, OPERATORS[layer.op].shaped_by
        )

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        self.append = self.use("appending.append")
        self.order = _TURN_BACK if self.attributes.get("turned") else (0, 1, 2, 3)

    def arrange(
        self,
        tape: Tape,
        query: Operand,
        key: Operand | None,
        value: Operand | None,
        past_key: Operand,
        past_value: Operand,
        lasts: Operand,
        total: Operand,
        cos: Operand | None = None,
        sin: Operand | None = None,
        positions: Operand | None = None,
        bias: Operand | None = None,
        sinks: Operand | None = None,
        *_: None,
    ) -> list[Operand]:
        sizes, added = self._sizes(query, key, value, total)
        batch, heads, queries, keys, depth, _width, group = sizes
        past = self._past_shape(past_key, past_value, sizes)
        require(lasts.count == batch, lambda: f"seqlens_k has {lasts.count} values, for {batch}")
        present = (*past[:2], maximum(past[2], keys), depth)
        stored = tuple(present[self.order.index(axis)] for axis in range(4))
        caches = [tape.allocate(stored, FLOAT) for _ in range(2)]
        turned, y = (tape.allocate((batch, queries, heads * depth), FLOAT) for _ in range(2))
        at, row = strides_of(stored, self.order), heads // group * depth
        for _each in when(turned.count + caches[0].count):
            starts = (0, 0) if key else (heads * depth, heads * depth + row)
            key_cache, value_cache = (
                Cache(x.view((maximum(x.count - start, 0),), start), x.shape[2], old, new)
                for x, start, old, new in zip(
                    (key or query, value or query),
                    starts,
                    (past_key, past_value),
                    caches,
                    strict=True,
                )
            )
            items = maximum(
                split(batch * queries, (heads * depth + 2 * row) / 8).items,
                ceil_div(caches[0].count, _CARRIED_FLOATS),
            )
            layout = Appending(
                added, past[2], present[2], strides_of(past_key.shape, self.order), at
            )
            angles = self._angles(cos, sin, positions, sizes)
            step = AppendStep(
                query,
                query.shape[2],
                turned,
                key_cache,
                value_cache,
                lasts,
                sizes,
                layout,
                angles,
                items,
            )
            tape.emit(self.append, items, step, fault="position {value} is out of range")
        rows = Strides(queries * heads * depth, depth, heads * depth, 1)
        across = Strides(at.batch, at.head, at.column, at.row)
        mask_at = _bias_strides(bias, sizes)
        operands = Operands(turned, caches[0], caches[1], bias, y, rows, across, at, mask_at, rows)
        self.attend(tape, operands, sizes, self._scoring(lasts, sinks, sizes))
        if self.order == _TURN_BACK:
            caches[0].begins_with, caches[1].begins_with = past_key, past_value
        return [y, *caches]

    def _sizes(
        self, query: Operand, key: Operand | None, value: Operand | None, total: Operand
    ) -> tuple[Sizes, int]:
        """And how many positions bring keys."""
        heads, shared = self.attributes["num_heads"], self.attributes["kv_num_heads"]
        given = [x.shape for x in (query, key, value) if x]
        if any(len(shape) != 3 for shape in given) or heads % shared or len(total.ints()) != 1:
            raise ModelError(f"shapes {[*map(list, given)]} do not fit {heads} and {shared} heads")
        (batch, queries, hidden), parts = query.shape, heads if key else heads + 2 * shared
        depth, added = hidden // parts, given[-1][1]
        fits = [_is(shape, (batch, added, shared * depth)) for shape in given[1:]]
        require(
            all_of([hidden % parts == 0, added <= queries, *fits]),
            lambda: f"shapes {[*map(list, given)]} do not fit {heads} and {shared} heads",
        )
        keys: Any = total.ints()[0]
        require(keys > 0, lambda: f"total_sequence_length is {keys}")
        return Sizes(batch, heads, queries, keys, depth, depth, heads // shared), added

    def _past_shape(self, keys: Operand, values: Operand, sizes: Sizes) -> tuple[int, ...]:
        if len(keys.shape) != 4:
            raise ModelError(f"past_key has shape {list(keys.shape)}, and must have 4 dimensions")
        shape = tuple(keys.shape[axis] for axis in self.order)
        wanted = sizes.batch, sizes.heads // sizes.group, shape[2], sizes.depth
        require(
            _is(shape, wanted) & _is(values.shape, keys.shape),
            lambda: f"past_key and past_value must both have shape {list(wanted)}",
        )
        return shape

    def _angles(
        self, cos: Operand | None, sin: Operand | None, positions: Operand | None, sizes: Sizes
    ) -> Angles:
        if not self.attributes["do_rotary"]:
            return Angles()
        if not cos or not sin or len(cos.shape) != 2:
            raise ModelError("do_rotary needs cos_cache and sin_cache, of two dimensions")
        require(
            _is(sin.shape, cos.shape) & (2 * cos.shape[1] <= sizes.depth),
            lambda: f"tables of {list(cos.shape)} and {list(sin.shape)} do not fit the heads",
        )
        angles = Angles(cos, sin, *cos.shape, self.attributes["rotary_interleaved"])
        if not positions:
            return angles
        if len(positions.shape) != 2:
            raise ModelError(f"position_ids has shape {list(positions.shape)}, and not of rank 2")
        (rows, length), counts_on = positions.shape, sizes.queries == sizes.keys
        has_all = ((rows == 1) | (rows == sizes.batch)) & (length >= sizes.queries)
        require(
            has_all | (counts_on & (positions.count > 0)),
            lambda: f"position_ids of shape {list(positions.shape)} do not fit the queries",
        )
        pitch = where(rows == 1, 0, length)
        return angles._replace(positions=positions, pitch=pitch, counts_on=counts_on)

    def _scoring(self, lasts: Operand, sinks: Operand | None, sizes: Sizes) -> Scoring:
        given = self.attributes
        if not sinks and given["smooth_softmax"] == 1:
            sinks = known(np.zeros(1, FLOAT))
        count = sinks.count if sinks else 1
        require((count == 1) | (count == sizes.heads), lambda: f"head_sink has {count} values")
        return Scoring(
            given["scale"], max(given["softcap"], 0.0), False, lasts, given["causal"],
            max(given["local_window_size"], 0), sinks, count > 1,
        )  # fmt: skip


def _is(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    return len(shape) == len(wanted) and all_of(a == b for a, b in zip(shape, wanted, strict=True))


def _bias_strides(bias: Operand | None, sizes: Sizes) -> Strides:
    shape = bias.shape if bias else ()
    pairs = zip(shape[::-1], sizes[:4][::-1], strict=False)
    require(
        len(shape) <= 4 and all_of((a == 1) | (a == b) for a, b in pairs),
        lambda: f"attention_bias of shape {list(shape)} does not fit scores of {list(sizes[:4])}",
    )
    return strides_of(shape, range(len(shape)))
