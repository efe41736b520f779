"""Reductions, ArgMax and ArgMin, and CumSum."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from manylane.backends.cpu.ops.elementwise.chain import Chain, constant
from manylane.backends.cpu.ops.elementwise.requantization import eight_bit_levels
from manylane.backends.cpu.ops.movement.records import Tiles
from manylane.backends.cpu.ops.movement.strided import StridedCopy, cover
from manylane.backends.cpu.ops.movement.tiling import even_part
from manylane.backends.cpu.ops.reductions.records import CumSumStep, FoldStep, Middle, SearchStep
from manylane.backends.cpu.toolchain.kernel import Kernel
from manylane.backends.cpu.workload import FLOAT, CpuWorkload, Settings
from manylane.backends.native.operands import Operand, computed, known
from manylane.backends.native.tape import Tape
from manylane.backends.native.workload import Fusion
from manylane.graph import DType, Layer, Links
from manylane.limits import MAX_TENSOR_BYTES
from manylane.operators.arithmetic.reductions import reduction_axes
from manylane.tracing import ceil_div, maximum, minimum, no, surely, when, where

_DOUBLE, _INT32, _INT64 = np.dtype(np.float64), np.dtype(np.int32), np.dtype(np.int64)
_TILE_ELEMENTS = 16_384
_COLUMN_SEGMENT = 512
"""Longer sums are made of partial sums, which also keeps their rounding errors small."""
_STRIP = 64


class _Recipe(NamedTuple):
    prologue: str
    operation: str
    epilogue: str = ""


_RECIPES = {
    "ReduceL1": _Recipe("Abs", "Add"),
    "ReduceL2": _Recipe("Square", "Add", "Sqrt"),
    "ReduceLogSum": _Recipe("Identity", "Add", "Log"),
    "ReduceMax": _Recipe("Identity", "Max"),
    "ReduceMean": _Recipe("Identity", "Add", "Div"),
    "ReduceMin": _Recipe("Identity", "Min"),
    "ReduceProd": _Recipe("Identity", "Mul"),
    "ReduceSum": _Recipe("Identity", "Add"),
    "ReduceSumSquare": _Recipe("Square", "Add"),
}


class _Round(NamedTuple):
    """One step over [outer, length, inner], which leaves a result for each segment."""

    outer: int
    length: int
    inner: int

    @property
    def longest(self) -> int:
        return where(self.inner == 1, _TILE_ELEMENTS, _COLUMN_SEGMENT)

    @property
    def result(self) -> _Round:
        # The limit is no news, but it tells a trace that a few rounds will always be enough.
        length = minimum(maximum(self.length, 1), MAX_TENSOR_BYTES)
        return self._replace(length=(length - 1) // self.longest + 1)

    def cover(self) -> tuple[Middle, Tiles]:
        (outer, length, inner), segments = self, self.result.length
        segment = even_part(maximum(length, 1), self.longest)
        span = even_part(inner, maximum(_TILE_ELEMENTS // segment, _STRIP), _STRIP)
        row_cost = (segment + 4) * where(inner > 1, maximum(span, 16), 1) + 16
        whole_rows = (span == inner) & (segments == 1)
        height = where(whole_rows, even_part(outer, _TILE_ELEMENTS // row_cost), 1)
        axes = [(outer, 1, 0, 0), (length, 0, 1, 0), (-(-inner // span), 0, 0, span)]
        tiles = cover(axes, (height, segment), 0.1 * height * row_cost, (0, 1))
        return Middle(inner, span, segments, math.prod(self)), tiles


def _around(shape: tuple[int, ...], axis: int) -> _Round:
    axis %= len(shape)
    return _Round(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))


def _is_number(dtype: DType) -> bool:
    return dtype.kind in "iu" or dtype in (FLOAT, _DOUBLE)


class Reduce(StridedCopy):
    """Takes one round for each run of neighbouring axes, and more for a long one."""

    ops = tuple(_RECIPES)

    @classmethod
    def accepts(cls, layer: Layer) -> bool:
        dtype, recipe = layer.output.dtype, _RECIPES[layer.op]
        if dtype.kind == "b":
            return recipe.operation in ("Max", "Min")
        return dtype == FLOAT if recipe.epilogue == "Log" else _is_number(dtype)

    def __init__(self, layer: Layer, settings: Settings, quantizers: Sequence[Layer] = ()) -> None:
        """`quantizers` have constant 8-bit levels, and are applied to the result."""
        super().__init__(layer, settings)
        source, recipe = layer.operand(0).dtype, _RECIPES[layer.op]
        total, self.partial = self._types(source, recipe)
        self.first = self._fold(recipe.operation, recipe.prologue, source, total)
        self.later = self._fold(recipe.operation, "Identity", self.partial, self.partial)
        self.averages, self.chain = recipe.epilogue == "Div", None
        if recipe.epilogue:
            self.chain = chain = Chain(self)
            operands = [chain.input(self.partial) for _ in range(1 + self.averages)]
            result = chain.apply(recipe.epilogue, *operands)
            for each in quantizers:
                levels = map(constant, eight_bit_levels(each) or ())
                result = chain.apply(each.op, result, *levels, to=each.output.dtype)
            chain.finish(chain.cast(result, layer.output.dtype))

    def _types(self, source: DType, recipe: _Recipe) -> tuple[DType, DType]:
        """The type that the first round works in, and the type of partial results."""
        total = _DOUBLE if recipe.epilogue and source.kind != "f" else source
        return total, total

    def _fold(
        self, operation: str, prologue: str, source: DType, total: DType
    ) -> tuple[Kernel, Operand]:
        types = {"source": source, "total": total, "result": self.partial}
        names = {role: "uint8" if each.kind == "b" else each.name for role, each in types.items()}
        kernel = self.use("folding.fold", operation=operation, prologue=prologue, **names)
        return kernel, known(np.array(_neutral(operation, total), total))

    def arrange(self, tape: Tape, x: Operand, listed: Operand | None = None) -> Operand:
        shape = self.shapes(x, listed)[0]
        axes = reduction_axes(x, listed, self.attributes["noop_with_empty_axes"])
        first, *others = _runs(x.shape, axes)
        y = self._fold_once(tape, x, first, *self.first)
        for each in (first.result, *others):
            while not surely(each.length == 1):
                folded = y
                for _ in when(each.length != 1):
                    folded = self._fold_once(tape, y, each, *self.later)
                y, each = folded.otherwise(each.length != 1, y), each.result
        y = y.view(shape)
        if self.chain:
            terms = np.array(math.prod(x.shape[axis] for axis in axes) * 1.0, object)
            count = [computed(terms, self.partial)] if self.averages else []
            y = self.chain.emit(tape, [y, *count], shape)
        tape.count(x.count, x.nbytes + y.nbytes)
        return y

    def _fold_once(
        self, tape: Tape, x: Operand, each: _Round, kernel: Kernel, neutral: Operand
    ) -> Operand:
        y = tape.allocate(each.result, self.partial)
        for _ in when(y.count):
            step = FoldStep(x, y, neutral, *each.cover())
            tape.emit(kernel, step.tiles.items, step)
        return y


def _neutral(operation: str, dtype: DType) -> Any:
    if operation in ("Add", "Mul"):
        return operation == "Mul"
    if dtype.kind in "iu":
        return np.iinfo(dtype.name).min if operation == "Max" else np.iinfo(dtype.name).max
    low, high = (False, True) if dtype.kind == "b" else (-np.inf, np.inf)
    return low if operation == "Max" else high


def _runs(shape: tuple[int, ...], axes: tuple[int, ...]) -> list[_Round]:
    """The first round for each run of axes. Outer runs have long columns, and go first."""
    marked = [(axis in axes, size) for axis, size in enumerate(shape) if not surely(size == 1)]
    rounds, outer, end = [], 1, 0
    for reduced, run in itertools.groupby(marked, lambda pair: pair[0]):
        sizes = [size for _, size in run]
        end += len(sizes)
        if reduced:
            rounds.append(_Round(outer, math.prod(sizes), math.prod(n for _, n in marked[end:])))
        else:
            outer *= math.prod(sizes)
    return rounds or [_Round(1, 1, outer)]


class QuantizedMean(Reduce):
    """Sums 8-bit values as they are. Only the means are dequantized, and quantized again."""

    @classmethod
    def fuse(cls, layer: Layer, links: Links) -> Fusion | None:
        if layer.op != "ReduceMean" or layer.output.dtype != FLOAT:
            return None
        source = links.producer(layer.operand(0), "DequantizeLinear")
        if not source or not eight_bit_levels(source):
            return None
        if any(axes.value is None for axes in layer.operands[1:]):
            return None
        sink = links.sole_consumer(layer.output, "QuantizeLinear")
        part = [layer, sink] if sink and eight_bit_levels(sink) else [layer]
        build = functools.partial(cls, quantizers=[source, *part[1:]])
        inputs = [source.operand(0), *layer.inputs[1:]]
        return Fusion(part, layer.op, inputs, part[-1].outputs, layer.attributes, build)

    def _types(self, source: DType, recipe: _Recipe) -> tuple[DType, DType]:
        return _INT32, FLOAT


class Search(CpuWorkload):
    ops = ("ArgMax", "ArgMin")

    @classmethod
    def accepts(cls, layer: Layer) -> bool:
        return _is_number(layer.operand(0).dtype)

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        self.kernel = self.use(
            "search.extreme",
            dtype=layer.operand(0).dtype.name,
            smallest=self.op == "ArgMin",
            last=bool(self.attributes["select_last_index"]),
        )

    def arrange(self, tape: Tape, x: Operand) -> Operand:
        y = self.output(tape, x)
        for _ in when(y.count):
            self._search(tape, x, None, y, _around(x.shape, self.attributes["axis"]))
            tape.count(x.count)
        return y

    def _search(
        self, tape: Tape, x: Operand, origins: Operand | None, y: Operand, each: _Round
    ) -> None:
        """A long axis gives a winner for each segment, and those are searched again."""
        is_last, (middle, tiles) = each.result.length == 1, each.cover()
        for _ in when(is_last):
            tape.emit(self.kernel, tiles.items, SearchStep(x, y, None, origins, middle, tiles))
        for _ in when(no(is_last)):
            winners, places = (tape.allocate(each.result, dtype) for dtype in (x.dtype, _INT64))
            tape.emit(
                self.kernel, tiles.items, SearchStep(x, places, winners, origins, middle, tiles)
            )
            self._search(tape, winners, places, y, each.result)


class CumSum(CpuWorkload):
    """A long axis takes several laps, so that a run can pause between them."""

    ops = ("CumSum",)

    @classmethod
    def accepts(cls, layer: Layer) -> bool:
        return _is_number(layer.output.dtype) and layer.operand(1).value is not None

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        self.kernel = self.use("sequence.running_sum", dtype=layer.output.dtype.name)

    def arrange(self, tape: Tape, x: Operand, axis: Operand) -> Operand:
        y = self.output(tape, x, axis)
        outer, length, inner = _around(x.shape, axis.array.item())
        for _ in when(y.count):
            span = even_part(length, 2 * _TILE_ELEMENTS // minimum(inner, 8))
            width = even_part(inner, maximum(_TILE_ELEMENTS // span, 16), 16)
            height = even_part(outer, _TILE_ELEMENTS // (span * width))
            backwards = (length - 1) * inner, -inner
            origin, stride = backwards if self.attributes["reverse"] else (0, inner)
            down, exclusive = length * inner, bool(self.attributes["exclusive"])
            tiles = cover(
                [(outer, down), (inner, 1)], (height, width), height * span * (1 + width / 4)
            )
            step = CumSumStep(x, y, origin, stride, length, span, exclusive, down, tiles)
            tape.emit(self.kernel, tiles.items, step, laps=ceil_div(length, span))
            tape.count(x.count, 2 * x.nbytes)
        return y
