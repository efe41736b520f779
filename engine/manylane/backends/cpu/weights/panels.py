"""Choosing a tile, packing weights for it, and cutting a product into work items."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import ml_dtypes
import numpy as np

from manylane.backends.cpu.isa import Target
from manylane.backends.cpu.ops.products.records import ARITHMETIC, Sweep
from manylane.graph import Array
from manylane.tracing import (
    ceil_div,
    maximum,
    minimum,
    where,
)

# By the number of registers: rows, vectors, and the share of the peak rate that such a tile gets.
_TILES = {
    16: [(6, 2, 1.0), (4, 3, 0.97), (8, 1, 0.75)],
    32: [(6, 4, 1.0), (8, 3, 0.99), (8, 2, 0.95), (8, 1, 0.75)],
}
# With 16 registers, integer products without VNNI need some of them for what lies between.
_CROWDED_TILES = {
    "words": [(6, 2, 1.0), (3, 3, 0.9), (8, 1, 0.75)],
    "widened": [(6, 2, 1.0), (8, 1, 0.75)],
    "offset": [(6, 2, 1.0), (8, 1, 0.75)],
    "small_bytes": [(5, 2, 1.0), (8, 1, 0.9)],
}

_CYCLES_PER_ITEM = 250_000
_FEWEST_CYCLES = 5_000
_ITEMS_WANTED = 8
_CACHED_WEIGHT_BYTES = 160 << 10
_CACHED_ROW_BYTES = 256 << 10
_COLUMNS_PER_STAGING = 128


class Tile(NamedTuple):
    rows: int
    vectors: int
    columns: int


def choose_tile(target: Target, columns: int, arithmetic: str = "float32") -> Tile:
    """The tile that wastes least on a matrix of so many columns."""
    crowded = target.registers == 16 and arithmetic in _CROWDED_TILES
    rows, vectors, _ = min(
        _CROWDED_TILES[arithmetic] if crowded else _TILES[target.registers],
        key=lambda tile: ceil_div(columns, tile[1] * target.lanes) * tile[1] / tile[2],
    )
    return Tile(rows, vectors, vectors * target.lanes)


class Panels(NamedTuple):
    """The layout of one packed matrix."""

    tile: Tile
    columns: int
    segments: int
    steps: int
    panel_bytes: int

    @property
    def count(self) -> int:  # type: ignore[override]
        return ceil_div(self.columns, self.tile.columns)

    @property
    def nbytes(self) -> int:
        return self.count * self.panel_bytes

    def sweep(self, y_stride: int, block_panels: int, *, rows_outer: bool) -> Sweep:
        blocks = ceil_div(self.count, block_panels)
        return Sweep(*self[1:], y_stride, block_panels, blocks, rows_outer)


def lay_out(tile: Tile, arithmetic: str, segments: int, run: int, columns: int) -> Panels:
    kind = ARITHMETIC[arithmetic]
    steps = ceil_div(run, kind.step)
    per_column = 4 * kind.header_rows + segments * steps * kind.step_bytes
    return Panels(tile, columns, segments, steps, tile.columns * per_column)


def pack(
    weights: Array, tile: Tile, arithmetic: str, header: Mapping[int, Array]
) -> tuple[Panels, Array]:
    """Packs [groups, segments, run, columns], with header rows of [groups, columns] or less."""
    groups, segments, run, columns = weights.shape
    kind, panels = ARITHMETIC[arithmetic], lay_out(tile, arithmetic, segments, run, columns)
    packed = np.zeros((groups, panels.count, panels.panel_bytes), np.uint8)
    header_bytes = 4 * kind.header_rows * tile.columns
    rows = packed[..., :header_bytes].reshape(groups, panels.count, kind.header_rows, -1)
    for row, values in header.items():
        _spread(np.broadcast_to(values, (groups, columns)), rows[:, :, row].view(values.dtype))
    body = packed[..., header_bytes:].view(
        ml_dtypes.bfloat16 if arithmetic == "bfloat16" else kind.weights
    )
    body = body.reshape(groups, panels.count, segments, panels.steps, tile.columns, kind.step)
    for within in range(kind.step):
        values = weights[:, :, within :: kind.step]
        _spread(values, body[:, :, :, : values.shape[2], :, within])
    return panels, packed


def _spread(values: Array, target: Array) -> None:
    """[groups, ..., columns] into [groups, panels, ..., a tile's columns]."""
    width = target.shape[-1]
    whole, rest = divmod(values.shape[-1], width)
    split = values[..., : whole * width].reshape(*values.shape[:-1], whole, width)
    target[:, :whole] = np.moveaxis(split, -2, 1)
    if rest:
        target[:, whole, ..., :rest] = values[..., whole * width :]


def divide(
    panels: Panels, rows: int, products: int, y_stride: int, staged: float = 0
) -> tuple[int, Sweep]:
    """The most rows for an item, and its panels, for `products` products of `rows` rows each.

    An item is long enough to hide its overhead and short enough to pause after, and whichever of
    its rows and its weights is read repeatedly fits in the L2 cache. Staged rows are staged again
    by each item that reads them, so those items take more columns: `staged` is the share of a
    row's depth that has to be staged for it, the rest being its neighbours'.
    """
    tile, count, depth = panels.tile, panels.count, panels.segments * panels.steps
    row_cycles = (depth + 8) * tile.vectors / 2
    total = products * maximum(rows, 4) * count * row_cycles
    cycles = minimum(maximum(total / _ITEMS_WANTED, _FEWEST_CYCLES), _CYCLES_PER_ITEM)
    rows_outer = (panels.nbytes <= _CACHED_WEIGHT_BYTES) & (rows >= 4 * tile.rows)
    fewest = minimum(count, max(round(_COLUMNS_PER_STAGING * staged / tile.columns), 1))
    fewest, most_rows = where(
        rows_outer,
        (count, maximum(cycles / (count * row_cycles), 2 * tile.rows)),
        # With fewer than four tiles to a panel, memory cannot deliver the weights in time.
        (fewest, maximum(_CYCLES_PER_ITEM / (fewest * row_cycles), 4 * tile.rows)),
    )
    row_bytes = 4 * depth * (staged or 1) + 16
    most_rows = minimum(most_rows, maximum(_CACHED_ROW_BYTES / row_bytes, 4 * tile.rows))
    even_rows = ceil_div(rows, ceil_div(rows, math.floor(most_rows)))
    block_rows = minimum(rows, ceil_div(even_rows, tile.rows) * tile.rows)
    most_panels = maximum(round(cycles / (maximum(block_rows, 4) * row_cycles)), fewest)
    block_panels = ceil_div(count, ceil_div(count, most_panels))
    return block_rows, panels.sweep(y_stride, block_panels, rows_outer=rows_outer)
