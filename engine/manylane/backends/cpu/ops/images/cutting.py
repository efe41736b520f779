"""Cutting a channels-last output into the regions of its work items."""

from manylane.backends.cpu.ops.images.records import Regions
from manylane.backends.native.tape import split
from manylane.tracing import ceil_div, maximum, minimum, where

_SMALLEST_BLOCK = 64


def cut(
    rows: int,
    width: int,
    channels: int,
    columns: int,
    block: int,
    value_ns: float,
    by_rows: bool = False,
) -> tuple[int, Regions]:
    """The items and the tiles of an output, given roughly the largest tile that is wanted."""
    block = minimum(maximum(block // _SMALLEST_BLOCK, 1) * _SMALLEST_BLOCK, channels)
    strips = where(block < channels, width, ceil_div(width, maximum(columns, 1)))
    columns = -(-width // strips)
    across = -(-width // columns) * -(-channels // block)
    tile_ns = 20 + columns * (2 + block * value_ns)
    chunk = 1 if by_rows else minimum(split(rows * across, tile_ns).size, rows)
    return -(-rows // chunk) * across, Regions(rows, channels, chunk, columns, block)
