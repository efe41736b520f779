"""3x3 convolutions by Winograd's algorithm, and the choice of which layers get it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from manylane.backends.cpu.isa import Target
from manylane.backends.cpu.ops.products.linear import Linear
from manylane.backends.cpu.ops.products.matrices import emit_products
from manylane.backends.cpu.ops.products.records import FAR_POINT, NEAR_POINT, SCALE, Tiling
from manylane.backends.cpu.ops.products.weighted import Weighted, flat_header, header
from manylane.backends.cpu.toolchain.kernel import Kernel
from manylane.backends.cpu.weights.panels import choose_tile, pack
from manylane.backends.cpu.workload import FLOAT, Settings
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape, split
from manylane.backends.reference.blas import one_blas_thread
from manylane.graph import Array, Layer
from manylane.tracing import (
    ceil_div,
    minimum,
)

_POINTS = {2: (0, 1, -1), 4: (0, NEAR_POINT, -NEAR_POINT, FAR_POINT, -FAR_POINT)}
_LARGEST_FOR_4X4 = 256 * 256
"""In channel pairs. Beyond, the larger weights take longer to read than the smaller to multiply."""
_LARGEST_IN_ONE_STEP = 128 * 128
_DEEPEST_INTEGER_SUM = 2**31 // (4 * 255 * 9 * 255)
_TILE_BYTES = 256 << 10


def tile_sizes(linear: Linear, target: Target) -> Sequence[int]:
    """The sizes of tile that would speed this layer up, best first."""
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
        return (2,) if suits else ()
    if linear.y.exact or not 16 <= min(channels) <= max(channels) <= 4096:
        return ()
    return (4, 2) if side >= 10 and math.prod(channels) <= _LARGEST_FOR_4X4 else (2,)


def packed_bytes(linear: Linear, size: int) -> int:
    return linear.weights.size // 9 * (size + 2) ** 2 * (4 if linear.scale is None else 2)


class Winograd(Weighted):
    def __init__(self, layer: Layer, settings: Settings, linear: Linear) -> None:
        super().__init__(layer, settings, linear)
        self.size = size = layer.attributes["winograd"]
        weights, arithmetic, rows = _transform(linear.weights, size), "float32", {}
        if linear.scale is not None:
            # The transform divides by four at most.
            weights, arithmetic, rows = 4 * weights, "words", {SCALE: header(linear)[SCALE] / 4}
        tile = choose_tile(self.target, self.channels, arithmetic)
        self.panels, packed = pack(weights[:, None], tile, arithmetic, rows)
        self.packed, self.header = self.keep(packed), self.keep(flat_header(linear))
        tiled = {"rows": tile.rows, "vectors": tile.vectors}
        before = {"size": size, "source": linear.x.dtype.name}
        after = {"size": size, "activation": linear.activation, "output": linear.y.dtype.name}
        self.whole = None
        if linear.weights.size <= 9 * _LARGEST_IN_ONE_STEP:
            self.whole = self.use("winograd.whole", **tiled | before | after)
        else:
            words = {} if linear.scale is None else {"arithmetic": arithmetic}
            self.spread = self.use("winograd.spread", **before)
            self.multiply = self.use("product.matrices", **tiled, activation="none", **words)
            self.gather = self.use("winograd.gather", **after)

    def emit(self, tape: Tape, x: Operand, y: Operand, residual: Operand | None, *_: Any) -> None:
        down, across = (ceil_div(length, self.size) for length in y.shape[1:3])
        tiles, pitches = x.shape[0] * down * across, map(_pitch, (self.panels.steps, self.channels))
        image = *x.shape[1:], *self.window(x).before, *y.shape[1:]
        tiling = Tiling._make((*image, down, across, tiles, *pitches, self.zero))
        low, high = self.bounds
        ending = {"header": self.header, "residual": residual, "y": y, "low": low, "high": high}
        if self.whole:
            self._emit_whole(tape, self.whole, tiling, x=x, **ending)
        else:
            self._emit_stages(tape, x, tiling, **ending)

    def _emit_whole(self, tape: Tape, kernel: Kernel, tiling: Tiling, **operands: Any) -> None:
        area, panels = (self.size + 2) ** 2, self.panels
        cached = _TILE_BYTES // (4 * area * (tiling.x_pitch + tiling.y_pitch))
        most = min(max(cached // panels.tile.rows, 2), 4) * panels.tile.rows
        # An even number, so that two threads finish together.
        items = minimum(2 * ceil_div(tiling.tiles, 2 * most + 1), ceil_div(tiling.tiles, 4))
        shape = panels.sweep(area * tiling.y_pitch, panels.count, rows_outer=False)
        weights = {"weights": self.packed, "weights_group": panels.nbytes}
        tape.emit(kernel, items, tiling=tiling, items=items, shape=shape, **weights, **operands)

    def _emit_stages(self, tape: Tape, x: Operand, tiling: Tiling, **ending: Any) -> None:
        area, panels, tiles = (self.size + 2) ** 2, self.panels, tiling.tiles
        x_pitch, y_pitch = tiling.x_pitch, tiling.y_pitch
        inputs, products = (tape.allocate((tiles, area, n), FLOAT) for n in (x_pitch, y_pitch))
        items, chunk = split(tiles, area * tiling.channels / 4)
        tape.emit(self.spread, items, x=x, y=inputs, tiling=tiling, chunk=chunk)
        strides, distances = (area * x_pitch, area * y_pitch), (x_pitch, panels.nbytes, y_pitch)
        operands = inputs, self.packed, products, None
        emit_products(tape, self.multiply, panels, area, tiles, strides, distances, operands)
        items, chunk = split(tiles, area * tiling.filters / 4)
        tape.emit(self.gather, items, x=products, tiling=tiling, chunk=chunk, **ending)


def _pitch(words: int) -> int:
    """Off a multiple of 256 bytes, or a tile's positions would all fall in a few cache sets."""
    return words if words % 64 else words + 16


def _transform(weights: Array, size: int) -> Array:
    """[filters, channels, 3, 3] to [positions, channels, filters]: each filter at the points."""
    points = _POINTS[size]
    rows = [np.array([1, p, p * p]) / math.prod(p - q for q in points if q != p) for p in points]
    line = np.array([*rows, [0, 0, 1]])
    taps = weights.reshape(-1, 9).astype(np.float32, copy=False)
    with one_blas_thread([taps]):
        spread = np.kron(line, line).astype(np.float32) @ taps.T
    return spread.reshape(-1, *weights.shape[:2]).swapaxes(1, 2)
