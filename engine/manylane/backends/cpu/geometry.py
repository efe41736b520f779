"""The records that normalizations, pools and resizing hand to their kernels."""

from typing import NamedTuple

WHOLE, SUMMARIZE, APPLY = range(3)
"""A line that is too long for one item takes two steps: summarize each piece, then apply."""


class Lines(NamedTuple):
    """A tensor as [outer, length, inner], of which each line of `length` is normalized.

    A task is a piece of one row if `inner` is 1, and otherwise of a vector of adjacent columns.
    """

    length: int
    inner: int
    piece: int
    pieces: int
    tasks: int
    chunk: int
    phase: int
