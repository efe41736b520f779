"""What tiled kernels and their lowering agree on."""

from typing import NamedTuple


class Tiles(NamedTuple):
    """`total` tiles, `chunk` to an item, of at most `height` of `rows` by `width` of `columns`.

    A table of `rank` axes goes with it, innermost first. Each has a length, each operand's
    stride, and how far a step moves along the rows and the columns.
    """

    total: int
    chunk: int
    rank: int
    rows: int
    columns: int
    height: int
    width: int
