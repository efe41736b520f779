"""Choosing a tile, packing weights for it, and cutting a product into work items."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from manylane.backends.cpu.isa import Target
from manylane.backends.cpu.ops.products.records import Sweep
from manylane.backends.cpu.parameters import Routine
from manylane.backends.cpu.weights.formats import OFFSET, Format
from manylane.derivations import derivation
from manylane.graph import Array
from manylane.tracing import ceil_div, maximum, minimum, where

# By the number of registers: rows, vectors, and the share of the peak rate that such a tile gets.
_TILES = {
    16: [(6, 2, 1.0), (4, 3, 0.97), (8, 1, 0.75)],
    32: [(6, 4, 1.0), (8, 3, 0.99), (8, 2, 0.95), (8, 1, 0.75)],
}
# With 16 registers, integer products without VNNI need some of them for what lies between.
_CROWDED_TILES = {
    Format.WORDS: [(6, 2, 1.0), (3, 3, 0.9), (8, 1, 0.75)],
    Format.WIDENED: [(6, 2, 1.0), (8, 1, 0.75)],
    Format.OFFSET: [(6, 2, 1.0), (8, 1, 0.75)],
    Format.SMALL_BYTES: [(5, 2, 1.0), (8, 1, 0.9)],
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


def tiles_of(target: Target, kind: Format) -> dict[Tile, float]:
    """With the share of the peak rate that each gets."""
    crowded = _CROWDED_TILES.get(kind) if target.registers == 16 else None
    listed = crowded or _TILES[target.registers]
    return {Tile(rows, vectors, vectors * target.lanes): share for rows, vectors, share in listed}


def choose_tile(target: Target, kind: Format, columns: int) -> Tile:
    """The tile that wastes least on a matrix of so many columns."""
    shares = tiles_of(target, kind)
    return min(shares, key=lambda t: ceil_div(columns, t.columns) * t.vectors / shares[t])


class Panels(NamedTuple):
    """The layout of one packed matrix, and the routine that multiplies by it."""

    kind: Format
    tile: Tile
    routine: Routine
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
        return Sweep(*self[2:], y_stride, block_panels, blocks, rows_outer)


def lay_out(kind: Format, tile: Tile, routine: Routine, shape: Sequence[int]) -> Panels:
    """For [segments, run, columns]."""
    segments, run, columns = shape
    steps = ceil_div(run, kind.step)
    per_column = 4 * kind.header_rows + segments * steps * kind.step_bytes
    return Panels(kind, tile, routine, columns, segments, steps, tile.columns * per_column)


@derivation
def pack(weights: Array, panels: Panels, header: Mapping[int, Array]) -> Array:
    """Packs [groups, segments, run, columns], with header rows of [groups, columns] or less."""
    (groups, segments, _, columns), kind, tile = weights.shape, panels.kind, panels.tile
    if kind is Format.OFFSET:
        offsets = weights.min((1, 2)) + 128
        weights = weights - offsets[:, None, None]
        header = {**header, OFFSET: np.repeat(offsets, 2, axis=-1).view(np.int32)}
    packed = np.zeros((groups, panels.count, panels.panel_bytes), np.uint8)
    header_bytes = 4 * kind.header_rows * tile.columns
    rows = packed[..., :header_bytes].reshape(groups, panels.count, kind.header_rows, -1)
    for row, values in header.items():
        _spread(np.full((groups, columns), values), rows[:, :, row].view(values.dtype))
    body = packed[..., header_bytes:].view(
        ml_dtypes.bfloat16 if kind is Format.BFLOAT16 else kind.weights
    )
    body = body.reshape(groups, panels.count, segments, panels.steps, tile.columns, kind.step)
    for within in range(kind.step):
        values = weights[:, :, within :: kind.step]
        _spread(values, body[:, :, :, : values.shape[2], :, within])
    return packed


def _spread(values: Array, target: Array) -> None:
    """[groups, ..., columns] into [groups, panels, ..., a tile's columns]."""
    width = target.shape[-1]
    whole, rest = divmod(values.shape[-1], width)
    split = values[..., : whole * width].reshape(*values.shape[:-1], whole, width)
    target[:, :whole] = split.transpose(0, -2, *range(1, split.ndim - 2), -1)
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
