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
    attributes, channels = linear.anchor.attributes, linear.weights.shape[:2]
    if linear.anchor.op != "Conv" or linear.weights.shape[2:] not in ((3, 3), (1, 3, 3)):
        return ()
    steps, gaps = attributes["strides"] or (), (attributes["dilations"] or (1, 1))[-2:]
    pads_frames = linear.weights.ndim == 5 and any((attributes["pads"] or ())[::3])
    if {*steps, attributes["group"]} != {1} or gaps[0] != gaps[1] or pads_frames:
        return ()
    sides = [size for size in (linear.y.shape or ())[-3:-1] if isinstance(size, int)]
    side = min(sides, default=math.inf)
    if side < 6:
        return ()
    if gaps[0] > 1:  # Tiles lie between each other's pixels, and more of them pass the edge.
        waste = math.prod(ceil_div(size, 4 * gaps[0]) * 4 * gaps[0] / size for size in sides)
        suits = linear.scale is None and waste <= 2.5 and (sides or gaps[0] <= 4)
        return (LARGE_SQUARES,) if suits and takes_floats(linear) else ()
    if linear.scale is not None:
        # VNNI multiplies bytes twice as fast as words, which is all that Winograd would gain.
        suits = not target.byte_dot and 32 <= min(channels) <= max(channels) <= _DEEPEST_INTEGER_SUM
        is_whole = not any(count % target.lanes for count in channels)
        return (INTEGER_SQUARES,) if suits and is_whole else ()
    if not takes_floats(linear):
        return ()
    is_roomy = side >= 10 and math.prod(channels) <= _LARGEST_FOR_4X4
    return (LARGE_SQUARES, SMALL_SQUARES) if is_roomy else (SMALL_SQUARES,)


def takes_floats(linear: Linear) -> bool:
    return not linear.y.exact and all(16 <= count <= 4096 for count in linear.weights.shape[:2])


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
        geometry, lanes = self.window(x), self.target.lanes
        gap = geometry.dilations[-1]
        down, across = (ceil_div(length, self.size * gap) * gap for length in y.shape[-3:-1])
        tiles = math.prod(x.shape[:-3]) * down * across
        x_pitch, y_pitch = pitch_of(panels.steps, lanes), pitch_of(self.channels, lanes)
        image = *x.shape[-3:], *geometry.before[-2:], *y.shape[-3:]
        tiling = Tiling._make((*image, down, across, tiles, gap, x_pitch, y_pitch))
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


def pitch_of(words: int, lanes: int) -> int:
    """Off a multiple of 256 bytes, or a tile's positions would all fall in a few cache sets."""
    words = ceil_div(words, lanes) * lanes
    return words if words % 64 else words + 16
