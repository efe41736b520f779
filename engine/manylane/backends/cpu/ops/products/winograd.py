"""3x3 convolutions by Winograd's algorithm, and the choice of which layers get it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from manylane.backends.cpu.isa import Target
from manylane.backends.cpu.ops.products.packed import emit_products, keep_panels
from manylane.backends.cpu.ops.products.recognition import Linear
from manylane.backends.cpu.ops.products.records import Stages, Tiling, WinogradStep
from manylane.backends.cpu.ops.products.weighted import Weighted, flat_header, header
from manylane.backends.cpu.weights.formats import SCALE
from manylane.backends.cpu.weights.winograd import (
    INTEGER_SQUARES,
    LARGE_SQUARES,
    SMALL_SQUARES,
    WinogradFormat,
)
from manylane.backends.cpu.workload import FLOAT, Settings
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape, split
from manylane.graph import Layer
from manylane.tracing import ceil_div, minimum

_LARGEST_FOR_4X4 = 256 * 256
"""In channel pairs. Beyond, the larger weights take longer to read than the smaller to multiply."""
_LARGEST_IN_ONE_STEP = 128 * 128
_DEEPEST_INTEGER_SUM = 2**31 // (4 * 255 * 9 * 255)
_TILE_BYTES = 256 << 10


def formats_for(linear: Linear, target: Target) -> Sequence[WinogradFormat]:
    """The formats that would speed this layer up, best first."""
    if linear.anchor.op != "Conv" or linear.weights.shape[2:] != (3, 3):
        return ()
    attributes, channels = linear.anchor.attributes, linear.weights.shape[:2]
    steps = (*(attributes["strides"] or ()), *(attributes["dilations"] or ()), attributes["group"])
    image = (linear.y.shape or ())[1:-1]
    side = min((size for size in image if isinstance(size, int)), default=math.inf)
    if set(steps) != {1} or side < 6 or any(count % target.lanes for count in channels):
        return ()
    if linear.scale is not None:
        # VNNI multiplies bytes twice as fast as words, which is all that Winograd would gain.
        suits = not target.byte_dot and 32 <= min(channels) <= max(channels) <= _DEEPEST_INTEGER_SUM
        return (INTEGER_SQUARES,) if suits else ()
    if linear.y.exact or not 16 <= min(channels) <= max(channels) <= 4096:
        return ()
    is_roomy = side >= 10 and math.prod(channels) <= _LARGEST_FOR_4X4
    return (LARGE_SQUARES, SMALL_SQUARES) if is_roomy else (SMALL_SQUARES,)


class Winograd(Weighted):
    def __init__(
        self, layer: Layer, settings: Settings, linear: Linear, kind: WinogradFormat
    ) -> None:
        super().__init__(layer, settings, linear)
        self.size, integers = kind.size, kind.matrices.is_integer
        self.kernel = self.use("winograd.convolve")
        self.stages = Stages(
            self.use("winograd.spread", size=kind.size, integers=integers),
            self.use("winograd.gather", size=kind.size, in_bytes=self.ending.itemsize == 1),
            kind.positions,
        )
        is_large = linear.weights.size > 9 * _LARGEST_IN_ONE_STEP
        self.multiply = self.use("matrices.multiply") if is_large else None
        rows = {SCALE: header(linear)[SCALE] / kind.gain} if integers else {}
        weights = kind.transform(linear.weights)[:, None]
        self.panels, self.packed = keep_panels(self, kind.matrices, weights, rows)
        self.header = self.keep(flat_header(linear))

    def emit(self, tape: Tape, x: Operand, y: Operand, residual: Operand | None, *_: Any) -> None:
        panels, area = self.panels, self.stages.positions
        down, across = (ceil_div(length, self.size) for length in y.shape[1:3])
        tiles, x_pitch, y_pitch = (
            x.shape[0] * down * across,
            *map(_pitch, (panels.steps, self.channels)),
        )
        image = *x.shape[1:], *self.window(x).before, *y.shape[1:]
        tiling = Tiling._make((*image, down, across, tiles, x_pitch, y_pitch))
        shape = panels.sweep(area * y_pitch, panels.count, rows_outer=False)

        def step(
            items: int, inputs: Operand | None = None, products: Operand | None = None
        ) -> None:
            """An operand is named only by the steps that touch it, which keeps its life short."""
            record = WinogradStep(
                None if products else x, self.levels, inputs,
                None if inputs or products else self.packed, panels.nbytes, products, self.header,
                None if inputs else residual, None if inputs else y,
                tiling, self.stages, items, shape, self.ending,
            )  # fmt: skip
            tape.emit(self.kernel, items, record)

        if not self.multiply:
            cached = _TILE_BYTES // (4 * area * (x_pitch + y_pitch))
            most = min(max(cached // panels.tile.rows, 2), 4) * panels.tile.rows
            # An even number, so that two threads finish together.
            items = minimum(2 * ceil_div(tiles, 2 * most + 1), ceil_div(tiles, 4))
            step(items)
            return
        inputs, products = (tape.allocate((tiles, area, n), FLOAT) for n in (x_pitch, y_pitch))
        step(split(tiles, area * tiling.channels / 4).items, inputs=inputs)
        strides, distances = (area * x_pitch, area * y_pitch), (x_pitch, panels.nbytes, y_pitch)
        operands = inputs, self.packed, products, None
        emit_products(tape, self.multiply, panels, area, tiles, strides, distances, operands)
        step(split(tiles, area * tiling.filters / 4).items, products=products)


def _pitch(words: int) -> int:
    """Off a multiple of 256 bytes, or a tile's positions would all fall in a few cache sets."""
    return words if words % 64 else words + 16
