"""Operators that rearrange, cut, join, repeat, pad or fill."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from manylane.backends.cpu.ops.movement.records import BorderStep, JoinStep, TriangleStep
from manylane.backends.cpu.ops.movement.strided import (
    ROW_NS,
    Movement,
    StridedCopy,
    cover_rows,
    shifted,
)
from manylane.backends.cpu.ops.movement.tiling import broadcast_strides, merge_axes, strides_of
from manylane.backends.cpu.ops.reductions.records import RANGE_TYPES, RangeStep
from manylane.backends.cpu.workload import CpuWorkload, Settings
from manylane.backends.native.operands import Operand, known
from manylane.backends.native.tape import Tape, split
from manylane.graph import Layer
from manylane.graph.dims import look_alike
from manylane.operators.movement.shapes import permutation
from manylane.operators.movement.slicing import pad_widths, slice_spans
from manylane.tracing import all_of, branching, maximum, minimum, no, surely, when

_DIVISIONS_NS = 15


class Transpose(StridedCopy):
    ops: ClassVar[tuple[str, ...]] = ("Transpose",)
    transposes = True

    def arrange(self, tape: Tape, x: Operand) -> Operand:
        return self.permute(tape, x, x.shape, permutation(len(x.shape), self.attributes["perm"]))

    def permute(self, tape: Tape, x: Operand, dims: Sequence[int], order: Sequence[int]) -> Operand:
        strides, lengths = strides_of(dims, self.itemsize), [dims[axis] for axis in order]
        return self.read(tape, x, lengths, lengths, [strides[axis] for axis in order])


class Blocks(Transpose):
    """Axes go by letters: batch, channel, the row and column of a block, and `i`, `j` within it."""

    ops = ("DepthToSpace", "SpaceToDepth")

    def arrange(self, tape: Tape, x: Operand) -> Operand:
        shape, side = self.shapes(x)[0], self.attributes["blocksize"]
        channels = "cij" if self.attributes.get("mode") == "CRD" else "ijc"
        deep_shape = x.shape if self.op == "DepthToSpace" else shape
        if self.attributes["channels_last"]:
            deep, wide, (batch, height, width, depth) = f"nhw{channels}", "nhiwjc", deep_shape
        else:
            deep, wide, (batch, depth, height, width) = f"n{channels}hw", "nchiwj", deep_shape
        lengths = dict(
            zip("nhwcij", (batch, height, width, depth // side**2, side, side), strict=True)
        )
        source, target = (deep, wide) if self.op == "DepthToSpace" else (wide, deep)
        order = [source.index(axis) for axis in target]
        return self.permute(tape, x, [lengths[axis] for axis in source], order).view(shape)


class Slice(StridedCopy):
    ops = ("Slice",)

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        before, after = layer.operand(0).shape, layer.output.shape
        self.looks_whole = bool(before and after and look_alike(before, after))

    def arrange(self, tape: Tape, x: Operand, *bounds: Any) -> Operand:
        start, shape, strides = 0, [], []
        spans: list[Any] = branching(lambda: slice_spans(x, *bounds))
        for span, stride in zip(spans, strides_of(x.shape, self.itemsize), strict=True):
            start += span.start * stride
            shape.append(span.length)
            strides.append(span.step * stride)
        # Only a request tells whether it takes all, and so needs no copy.
        is_whole = self.looks_whole and all_of([start == 0, *map(operator.eq, shape, x.shape)])
        cut = x
        for _ in when(no(is_whole)):
            cut = self.read(tape, x, shape, shape, strides, start)
        return cut.otherwise(no(is_whole), x) if self.looks_whole else cut


class Expand(StridedCopy):
    ops = ("Expand",)

    def arrange(self, tape: Tape, x: Operand, sizes: Operand) -> Operand:
        shape = self.shapes(x, sizes)[0]
        return self.read(tape, x, shape, shape, broadcast_strides(x.shape, self.itemsize, shape))


class Tile(StridedCopy):
    ops = ("Tile",)

    def arrange(self, tape: Tape, x: Operand, repeats: Operand) -> Operand:
        shape = self.shapes(x, repeats)[0]
        counts: Sequence[Any] = repeats.ints()
        lengths = [n for pair in zip(counts, x.shape, strict=True) for n in pair]
        strides = [n for stride in strides_of(x.shape, self.itemsize) for n in (0, stride)]
        return self.read(tape, x, shape, lengths, strides)


class ConstantOfShape(StridedCopy):
    ops = ("ConstantOfShape",)

    def arrange(self, tape: Tape, sizes: Operand) -> Operand:
        shape, value = self.shapes(sizes)[0], self.attributes["value"]
        element = known(np.float32(0) if value is None else value)
        return self.read(tape, element, shape, shape, [0] * len(shape))


class Joining(Movement):
    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        self.kernel = self.use("bytewise.join")

    def rows(self, whole: Operand) -> int:
        return math.prod(whole.shape[: self.attributes["axis"]])

    def emit(self, tape: Tape, whole: Operand, parts: list[Operand], splits: bool) -> None:
        for _ in when(whole.count):
            rows = self.rows(whole)
            edges = (0, *itertools.accumulate([part.nbytes // rows for part in parts]))
            tiles = cover_rows(rows, edges[-1], len(parts) * ROW_NS)
            tape.emit(self.kernel, tiles.items, JoinStep(whole, parts, edges, tiles, splits))


class Concat(Joining):
    ops = ("Concat",)

    def arrange(self, tape: Tape, *inputs: Operand) -> Operand:
        shape, parts = self.shapes(*inputs)[0], [x for x in inputs if not surely(x.count == 0)]
        if len(parts) == 1:
            return parts[0].view(shape)
        y = tape.allocate(shape, self.dtypes[0])
        self.emit(tape, y, parts, splits=False)
        if self.attributes["axis"] % len(shape) == 0:
            y.begins_with = inputs[0]
        return y


class Split(Joining):
    ops = ("Split",)

    def arrange(self, tape: Tape, x: Operand, *others: Operand | None) -> list[Operand]:
        shapes = self.shapes(x, *others)
        if surely(self.rows(x) == 1):
            starts = itertools.accumulate(map(math.prod, shapes), initial=0)
            return list(map(x.view, shapes, starts))
        parts = [tape.allocate(shape, x.dtype) for shape in shapes]
        self.emit(tape, x, parts, splits=True)
        return parts


class Pad(StridedCopy):
    """Copies the middle, then pads axis by axis from the innermost, which fills the corners."""

    ops = ("Pad",)

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        self.border = self.use("bytewise.border")

    def arrange(
        self,
        tape: Tape,
        x: Operand,
        pads: Operand,
        value: Operand | None = None,
        axes: Operand | None = None,
    ) -> Operand:
        shape = self.shapes(x, pads, value, axes)[0]
        widths: list[Any] = branching(lambda: pad_widths(x, pads, axes))
        x_strides, y_strides = (strides_of(each, self.itemsize) for each in (x.shape, shape))
        kept, x_start, y_start = [], 0, 0
        for axis, (before, after) in enumerate(widths):
            kept.append(x.shape[axis] + minimum(before, 0) + minimum(after, 0))
            x_start += maximum(-before, 0) * x_strides[axis]
            y_start += maximum(before, 0) * y_strides[axis]
        if surely(all_of(map(operator.eq, kept, shape))):
            return self.read(tape, x, shape, shape, x_strides, x_start)
        y = tape.allocate(shape, x.dtype)
        for _ in when(math.prod(kept)):
            middle = merge_axes(zip(kept, x_strides, y_strides, strict=True))
            self.copy(tape, shifted(x, x_start), shifted(y, y_start), middle)
        if self.attributes["mode"] != "constant":
            value = None
        elif value is None:
            value = known(np.zeros((), x.dtype))
        for axis in reversed(range(len(shape))):
            for _ in when((y.count > 0) & (kept[axis] < shape[axis])):
                self._pad_axis(tape, y, value, axis, maximum(widths[axis][0], 0), kept[axis])
        tape.count(0, x.nbytes + y.nbytes)
        return y

    def _pad_axis(
        self, tape: Tape, y: Operand, value: Operand | None, axis: int, before: int, kept: int
    ) -> None:
        step = math.prod(y.shape[axis + 1 :]) * self.itemsize
        period = {"reflect": 2 * kept - 2, "wrap": kept}.get(self.attributes["mode"], 0)
        rows, added = math.prod(y.shape[:axis]), y.shape[axis] - kept
        row_ns = 2 * ROW_NS if value else added * (ROW_NS + _DIVISIONS_NS / rows)
        tiles = cover_rows(rows, added * step, row_ns)
        border = BorderStep(
            y, value, self.itemsize, tiles, before * step, kept * step, step, period
        )
        tape.emit(self.border, tiles.items, border)


class Trilu(Movement):
    ops = ("Trilu",)

    @classmethod
    def accepts(cls, layer: Layer) -> bool:
        return super().accepts(layer) and all(k.dtype == np.int64 for k in layer.operands[1:])

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        self.kernel = self.use("bytewise.triangle")

    def arrange(self, tape: Tape, x: Operand, k: Operand | None = None) -> Operand:
        y, diagonal, upper = self.output(tape, x, k), k or (0,), bool(self.attributes["upper"])
        for _ in when(x.count):
            tiles = cover_rows(math.prod(x.shape[:-1]), x.shape[-1] * self.itemsize, _DIVISIONS_NS)
            step = TriangleStep(x, y, diagonal, upper, self.itemsize, x.shape[-2], tiles)
            tape.emit(self.kernel, tiles.items, step)
        return y


class Range(CpuWorkload):
    ops = ("Range",)

    @classmethod
    def accepts(cls, layer: Layer) -> bool:
        return layer.output.dtype.name in RANGE_TYPES

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        self.kernel = self.use("sequence.arithmetic", dtype=layer.output.dtype.name)

    def arrange(self, tape: Tape, start: Operand, limit: Operand, delta: Operand) -> Operand:
        y = self.output(tape, start, limit, delta)
        terms = *start.ints(), *delta.ints()
        items, chunk = split(y.count, 0.5)
        tape.emit(self.kernel, items, RangeStep(terms, y, y.count, chunk))
        tape.count(y.count)
        return y
