"""Gather, GatherElements and GatherND."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from manylane.backends.cpu.ops.elementwise.chain import Chain
from manylane.backends.cpu.ops.elementwise.instructions import is_elementwise, translate
from manylane.backends.cpu.ops.gathering.records import ColumnsStep, ElementsStep, SlicesStep
from manylane.backends.cpu.ops.movement.strided import (
    TILE_BYTES,
    Movement,
    StridedCopy,
    cover,
    row_tile,
)
from manylane.backends.cpu.ops.movement.tiling import even_part, merge_axes, strides_of
from manylane.backends.cpu.toolchain.kernel import Kernel
from manylane.backends.cpu.workload import Settings
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape
from manylane.backends.native.workload import Fusion
from manylane.graph import Layer, Links, Tensor
from manylane.operators.arguments import normalize_axis
from manylane.tracing import maximum, no, require, surely, when, where

_INDEX_NS = 2
_COLUMN_TILE = 2048


class Indexed(Movement):
    @classmethod
    def accepts(cls, layer: Layer) -> bool:
        return super().accepts(layer) and layer.operand(1).dtype in (np.int32, np.int64)

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        self.indices_name = layer.operand(1).name

    def outside(self, lengths: Sequence[int], index: object = "{value}") -> str:
        ranges = " by ".join(f"[{-n}, {n - 1}]" for n in lengths)
        return f"index {index} in {self.indices_name!r} is out of range {ranges}"

    def emit_slices(
        self,
        tape: Tape,
        kernel: Kernel,
        operands: tuple[Operand, Operand, Operand],
        first: int,
        depth: int,
        batched: bool,
    ) -> None:
        """Tuples of `depth` indices choose along the axes of `x` from `first` on.

        The axes before that share the tuples, unless they are `batched`. Indices are checked even
        where the slices are empty.
        """
        x, indices, y = operands
        outer, lengths = math.prod(x.shape[:first]), x.shape[first : first + depth]
        size = where(outer, math.prod(x.shape[first + depth :]) * x.dtype.itemsize, 0)
        count = math.prod(indices.shape[first:-1]) if batched else indices.count
        index_size = indices.dtype.itemsize
        axes = [
            (
                maximum(outer, 1),
                math.prod(lengths) * size,
                batched * count * depth * index_size,
                count * size,
            ),
            (count, 0, depth * index_size, size),
            (size, 1, 0, 1),
        ]
        for _ in when(count * outer if batched else count):
            tiles = cover(axes, *row_tile(count, size, (1 + depth) * _INDEX_NS))
            step = SlicesStep(x, indices, y, index_size, depth, lengths, tiles)
            tape.emit(kernel, tiles.items, step, fault=self.outside(lengths))
            tape.count(0, 2 * y.nbytes + indices.nbytes)


class Gather(Indexed, StridedCopy):
    ops = ("Gather",)

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        self.slices = self.use("gather.slices")
        self.columns = None
        if self.attributes["axis"] != 0:
            self.columns = self.use("gather.columns", itemsize=self.itemsize)
        self.run = _consecutive(layer.operand(1))

    def arrange(self, tape: Tape, x: Operand, indices: Operand) -> Operand:
        return self.take(tape, x, indices, self.attributes["axis"])

    def take(self, tape: Tape, x: Operand, indices: Operand, axis: int) -> Operand:
        axis = normalize_axis(axis, len(x.shape))
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        outer, length = math.prod(x.shape[:axis]), x.shape[axis]
        inner = math.prod(x.shape[axis + 1 :])
        if self.run:
            for index in (self.run[0], self.run[-1]):
                is_within = (-length <= index) & (index < length)
                require(is_within, functools.partial(self.outside, [length], index))
            strides = strides_of((outer, length, inner), x.dtype.itemsize)
            start = (self.run.start + length * (self.run.start < 0)) * strides[1]
            return self.read(tape, x, shape, (outer, len(self.run), inner), strides, start)
        y = tape.allocate(shape, x.dtype)
        lanes, in_columns = self.target.lanes, False
        if self.columns:
            # The last tile of a row must have a whole vector too.
            last = (indices.count - 1) % even_part(maximum(indices.count, 1), _COLUMN_TILE) + 1
            in_columns = (inner == 1) & (outer > 1) & (indices.count >= lanes) & (last >= lanes)
            for _ in when(in_columns):
                self._emit_columns(tape, self.columns, x.view((outer, length)), indices, y)
        for _ in when(no(in_columns)):
            self.emit_slices(tape, self.slices, (x, indices, y), axis, 1, batched=False)
        return y

    def _emit_columns(
        self, tape: Tape, kernel: Kernel, x: Operand, indices: Operand, y: Operand
    ) -> None:
        (rows, length), count = x.shape, indices.count
        size, index_size = self.itemsize, indices.dtype.itemsize
        axes = [(rows, length * size, 0, count * size), (count, 0, index_size, size)]
        width = even_part(count, _COLUMN_TILE)
        height = even_part(rows, maximum(TILE_BYTES // (maximum(width, length) * size), 4))
        tiles = cover(axes, (height, width), width * (_INDEX_NS + 0.2 * height))
        step = ColumnsStep(x, indices, y, index_size, length, tiles)
        tape.emit(kernel, tiles.items, step, fault=self.outside([length]))


class DequantizedGather(Gather):
    """Gathers from a quantized table, and dequantizes only what was gathered."""

    @classmethod
    def fuse(cls, layer: Layer, links: Links) -> Fusion | None:
        if layer.op != "Gather" or not cls.accepts(layer):
            return None
        source = links.producer(layer.operand(0), "DequantizeLinear")
        if not source or not is_elementwise(source):
            return None
        table, *levels = source.operands
        if any(each.value is None for each in source.operands):
            return None
        inputs = [table, layer.operand(1), *levels]
        build = functools.partial(cls, source=source)
        return Fusion([layer], layer.op, inputs, layer.outputs, layer.attributes, build)

    def __init__(self, layer: Layer, settings: Settings, source: Layer) -> None:
        super().__init__(layer, settings)
        self.chain, self.scale_axis = Chain(self), source.attributes["axis"]
        operands = [self.chain.input(each.dtype) for each in source.operands]
        self.chain.finish(translate(self.chain, source, operands))

    def arrange(self, tape: Tape, x: Operand, indices: Operand, *levels: Operand) -> Operand:
        stored = super().arrange(tape, x, indices)
        aligned = [self._aligned(tape, each, len(x.shape), indices) for each in levels]
        return self.chain.emit(tape, [stored, *aligned], stored.shape)

    def _aligned(self, tape: Tape, level: Operand, rank: int, indices: Operand) -> Operand:
        """A scale or a zero point, shaped to broadcast against what was gathered."""
        if surely(level.count == 1):
            return level
        own, gathered = self.scale_axis % rank, self.attributes["axis"] % rank
        later_axes = rank - 1 - own + (len(indices.shape) - 1 if own < gathered else 0)
        level = self.take(tape, level, indices, 0) if own == gathered else level
        return level.view((*level.shape, *[1] * later_axes))


def _consecutive(indices: Tensor) -> range | None:
    """Constant indices as a range, if they make a slice."""
    if indices.value is None or not indices.value.size:
        return None
    listed = indices.value.ravel()
    run = range(int(listed[0]), int(listed[-1]) + 1)
    return run if (np.diff(listed) == 1).all() and (run.start < 0) == (run.stop <= 0) else None


class GatherND(Indexed):
    ops = ("GatherND",)

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        self.kernel = self.use("gather.slices")

    def arrange(self, tape: Tape, x: Operand, indices: Operand) -> Operand:
        y = self.output(tape, x, indices)
        first, depth = self.attributes["batch_dims"], int(indices.shape[-1])
        self.emit_slices(tape, self.kernel, (x, indices, y), first, depth, batched=True)
        return y


class GatherElements(Indexed):
    ops = ("GatherElements",)

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        self.kernel = self.use("gather.elements", itemsize=self.itemsize)

    def arrange(self, tape: Tape, x: Operand, indices: Operand) -> Operand:
        y = self.output(tape, x, indices)
        for _ in when(y.count):
            step = element_places(x, indices, y, self.attributes["axis"])
            tape.emit(self.kernel, step.tiles.items, step, fault=self.outside([step.length]))
            tape.count(0, 2 * y.nbytes + indices.nbytes)
        return y


def element_places(x: Operand, indices: Operand, y: Operand, axis: int) -> ElementsStep:
    """Pairs each element of `y`, which is not empty, with the one of `x` that its index names."""
    size, index_size = x.dtype.itemsize, indices.dtype.itemsize
    x_strides = strides_of(x.shape, size)
    stride, x_strides[axis] = x_strides[axis], 0
    strides = x_strides, strides_of(y.shape, index_size), strides_of(y.shape, size)
    axes = [(1, 0, 0, 0)] * 2 + merge_axes(zip(y.shape, *strides, strict=True))
    width = even_part(axes[-1][0], _COLUMN_TILE)
    height = even_part(axes[-2][0], _COLUMN_TILE // width)
    tiles = cover(axes, (height, width), height * width * _INDEX_NS)
    down, across = axes[-2][1:], axes[-1][1:]
    return ElementsStep(x, indices, y, index_size, x.shape[axis], stride, down, across, tiles)
