"""Which part of a channels-last output an item of a pool or of a resizing computes."""

from typing import NamedTuple

from manylane.backends.cpu.ops.images.records import Regions
from manylane.backends.cpu.vectors import inline


class Tile(NamedTuple):
    first_row: int
    end_row: int
    column: int
    columns: int
    channel: int
    channels: int


@inline
def find_tile(item: int, tiles: Regions, width: int) -> Tile:
    rest, block = divmod(item, (tiles.channels + tiles.block - 1) // tiles.block)
    band, strip = divmod(rest, (width + tiles.columns - 1) // tiles.columns)
    row, column, channel = band * tiles.chunk, strip * tiles.columns, block * tiles.block
    return Tile(
        row,
        min(row + tiles.chunk, tiles.rows),
        column,
        min(tiles.columns, width - column),
        channel,
        min(tiles.block, tiles.channels - channel),
    )


@inline
def room_from(row: int, tile: Tile, tiles: Regions, width: int) -> int:
    """How many elements this item has yet to write in one run, from the tile's start in `row`."""
    length = tile.columns * tile.channels
    return length * (tile.end_row - row) if length == width * tiles.channels else length
