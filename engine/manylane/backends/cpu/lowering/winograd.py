"""3x3 convolutions by Winograd's algorithm, and the choice of which layers get it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from manylane.backends.cpu.lowering.linear import Linear
from manylane.backends.cpu.lowering.panels import ceil, choose_tile, pack
from manylane.backends.cpu.lowering.product import emit_products
from manylane.backends.cpu.lowering.weighted import Weighted, flat_header
from manylane.backends.cpu.products import FAR_POINT, NEAR_POINT, Sweep, Tiling
from manylane.backends.cpu.tape import Operand, Tape, split
from manylane.backends.cpu.workload import FLOAT, Settings
from manylane.graph import Array, Layer

_POINTS = {2: (0, 1, -1), 4: (0, NEAR_POINT, -NEAR_POINT, FAR_POINT, -FAR_POINT)}
_LARGEST_FOR_4X4 = 256 * 256
"""In channel pairs. Beyond, the larger weights take longer to read than the smaller to multiply."""
_LARGEST_IN_ONE_STEP = 128 * 128
_TILE_BYTES = 256 << 10


def tile_sizes(linear: Linear, lanes: int) -> Sequence[int]:
    """The sizes of tile that would speed this layer up, best first."""
    if linear.anchor.op != "Conv" or linear.scale is not None or linear.weights.shape[2:] != (3, 3):
        return ()
    attributes, (filters, channels) = linear.anchor.attributes, linear.weights.shape[:2]
    steps = (*(attributes["strides"] or ()), *(attributes["dilations"] or ()), attributes["group"])
    if set(steps) != {1} or channels % lanes or filters % lanes or not min(channels, filters) >= 16:
        return ()
    image = (linear.y.shape or ())[1:-1]
    side = min((size for size in image if isinstance(size, int)), default=math.inf)
    if side < 6 or max(channels, filters) > 4096:
        return ()
    return (4, 2) if side >= 10 and channels * filters <= _LARGEST_FOR_4X4 else (2,)


def extra_bytes(linear: Linear, size: int) -> int:
    return linear.weights.nbytes * ((size + 2) ** 2 - 9) // 9


class Winograd(Weighted):
    def __init__(self, layer: Layer, settings: Settings, linear: Linear) -> None:
        super().__init__(layer, settings, linear)
        self.size = size = layer.attributes["winograd"]
        tile = choose_tile(self.target, self.channels)
        self.panels, packed = pack(_transform(linear.weights, size)[:, None], tile, "float32", {})
        self.packed, self.header = self.keep(packed), self.keep(flat_header(linear))
        tiled = {"rows": tile.rows, "vectors": tile.vectors}
        self.whole = None
        if linear.weights.size <= 9 * _LARGEST_IN_ONE_STEP:
            self.whole = self.use(
                "winograd.whole", size=size, activation=linear.activation, **tiled
            )
        else:
            self.spread = self.use("winograd.spread", size=size)
            self.multiply = self.use("product.matrices", activation="none", **tiled)
            self.gather = self.use("winograd.gather", size=size, activation=linear.activation)

    def emit(self, tape: Tape, x: Operand, y: Operand, residual: Operand | None, *_: Any) -> None:
        down, across = (ceil(length, self.size) for length in y.shape[1:3])
        tiles, area, panels = x.shape[0] * down * across, (self.size + 2) ** 2, self.panels
        x_pitch, y_pitch = _pitch(x.shape[3]), _pitch(self.channels)
        before = self.window(x).before
        tiling = Tiling(*x.shape[1:], *before, *y.shape[1:], down, across, tiles, x_pitch, y_pitch)  # type: ignore[call-arg]
        low, high = self.bounds
        ending = {"header": self.header, "residual": residual, "y": y, "low": low, "high": high}
        if self.whole:
            cached = _TILE_BYTES // (4 * area * (x_pitch + y_pitch))
            most = min(max(cached // panels.tile.rows, 2), 4) * panels.tile.rows
            items = min(ceil(ceil(tiles - 1, most + 1), 2) * 2 or 1, ceil(tiles, 4))
            shape = Sweep(
                self.channels,
                1,
                panels.steps,
                panels.panel_bytes,
                area * y_pitch,
                panels.count,
                1,
                0,
            )
            weights = {"weights": self.packed, "weights_group": panels.nbytes}
            tape.emit(
                self.whole, items, x=x, tiling=tiling, items=items, shape=shape, **weights, **ending
            )
            return
        inputs, products = (tape.allocate((tiles, area, n), FLOAT) for n in (x_pitch, y_pitch))
        items, chunk = split(tiles, area * x_pitch / 4)
        tape.emit(self.spread, items, x=x, y=inputs, tiling=tiling, chunk=chunk)
        strides, distances = (area * x_pitch, area * y_pitch), (x_pitch, panels.nbytes, y_pitch)
        operands = inputs, self.packed, products, None
        emit_products(tape, self.multiply, panels, area, tiles, strides, distances, operands)
        items, chunk = split(tiles, area * y_pitch / 4)
        tape.emit(self.gather, items, x=products, tiling=tiling, chunk=chunk, **ending)


def _pitch(channels: int) -> int:
    """Off a multiple of 256 bytes, or a tile's positions would all fall in a few cache sets."""
    return channels if channels % 64 else channels + 16


def _transform(weights: Array, size: int) -> Array:
    """[filters, channels, 3, 3] to [positions, channels, filters]: each filter at the points."""
    points = _POINTS[size]
    rows = [np.array([1, p, p * p]) / math.prod(p - q for q in points if q != p) for p in points]
    line = np.array([*rows, [0, 0, 1]])
    taps = weights.reshape(-1, 9)
    spread = np.einsum("pt,nt->pn", np.kron(line, line).astype(np.float32), taps, optimize=True)
    return spread.reshape(-1, *weights.shape[:2]).swapaxes(1, 2)
