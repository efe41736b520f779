"""Packing weights in panels, and cutting a product into work items."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from manylane.backends.cpu.ops.products.records import Sweep
from manylane.backends.cpu.parameters import Routine
from manylane.backends.cpu.weights.formats import OFFSET, Format, Tile
from manylane.derivations import derivation
from manylane.graph import Array
from manylane.tracing import ceil_div, maximum, minimum, where

_CYCLES_PER_ITEM = 250_000
_FEWEST_CYCLES = 5_000
_ITEMS_WANTED = 8
_CACHED_WEIGHT_BYTES = 160 << 10
_CACHED_ROW_BYTES = 256 << 10
_STREAMED_BYTES = 2 << 20
_COLUMNS_PER_STAGING = 128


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

    @derivation
    def pack(self, weights: Array, header: Mapping[int, Array]) -> Array:
        """Of [groups, segments, run, columns], with header rows of [groups, columns] or less."""
        groups, kind, width = len(weights), self.kind, self.tile.columns
        if kind.has_offsets and weights.dtype != np.int8:
            offsets = weights.min((1, 2)) + 128
            weights = weights - offsets[:, None, None]
            twice = np.repeat(offsets, 2, axis=-1).view(np.int32)
            header = {**header, OFFSET: offsets.astype(np.int32) if kind.takes_totals else twice}
        packed = np.zeros((groups, self.count, self.panel_bytes), np.uint8)
        header_bytes = 4 * kind.header_rows * width
        rows = packed[..., :header_bytes].reshape(groups, self.count, kind.header_rows, -1)
        for row, values in header.items():
            target = rows[:, :, row].view(values.dtype)
            _spread(np.full((groups, self.columns), values), target)
        body = packed[..., header_bytes:].view(kind.weights)
        body = body.reshape(groups, self.count, self.segments, self.steps, width, kind.step)
        for within in range(kind.step):
            values = weights[:, :, within :: kind.step]
            _spread(values, body[:, :, :, : values.shape[2], :, within])
        return packed


def lay_out(kind: Format, tile: Tile, routine: Routine, shape: Sequence[int]) -> Panels:
    """For [segments, run, columns]."""
    segments, run, columns = shape
    steps = ceil_div(run, kind.step)
    per_column = 4 * kind.header_rows + segments * steps * kind.step_bytes
    return Panels(kind, tile, routine, columns, segments, steps, tile.columns * per_column)


def _spread(values: Array, target: Array) -> None:
    """[groups, ..., columns] into [groups, panels, ..., a tile's columns]."""
    width = target.shape[-1]
    whole, rest = divmod(values.shape[-1], width)
    split = values[..., : whole * width].reshape(*values.shape[:-1], whole, width)
    split = split.transpose(0, -2, *range(1, split.ndim - 2), -1)
    # Columns that are a multiple of 2 KiB apart evict each other, if more than 8 are read in turn.
    step = width if values.strides[-1] % 2048 else 8
    for start in range(0, width, step):
        target[:, :whole, ..., start : start + step] = split[..., start : start + step]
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
    row_bytes = (8 if panels.kind.is_paired else 4 * (staged or 1)) * depth + 16
    most_rows = minimum(most_rows, maximum(_CACHED_ROW_BYTES / row_bytes, 4 * tile.rows))
    even_rows = ceil_div(rows, ceil_div(rows, math.floor(most_rows)))
    block_rows = minimum(rows, ceil_div(even_rows, tile.rows) * tile.rows)
    most_panels = maximum(round(cycles / (maximum(block_rows, 4) * row_cycles)), fewest)
    block_panels = ceil_div(count, ceil_div(count, most_panels))
    # A lone panel has no next one, and prefetching pages that are not there is slow.
    rows_outer |= (count == 1) & (products == 1)
    streams = 4 * products * rows * panels.columns > _STREAMED_BYTES
    shape = panels.sweep(y_stride, block_panels, rows_outer=rows_outer)
    return block_rows, shape._replace(streams=streams)
