"""Cutting rows into tiles, whose heights must be constants for their sums to stay in registers."""

from collections.abc import Callable
from typing import Any

from manylane.backends.cpu.vectors import inline

MOST_ROWS = 8


def by_count(function: Callable[..., None], most: int) -> Callable[..., None]:
    """Calls `function(count, *arguments)` with a `count` that is a constant in each copy."""
    assert most <= MOST_ROWS

    @inline
    def call(count: int, arguments: tuple[Any, ...]) -> None:
        if count == most:
            function(most, *arguments)
        elif most > 7 and count == 7:
            function(7, *arguments)
        elif most > 6 and count == 6:
            function(6, *arguments)
        elif most > 5 and count == 5:
            function(5, *arguments)
        elif most > 4 and count == 4:
            function(4, *arguments)
        elif most > 3 and count == 3:
            function(3, *arguments)
        elif most > 2 and count == 2:
            function(2, *arguments)
        else:
            function(1, *arguments)

    return call


@inline
def even_parts(count: int, most: int) -> tuple[int, int, int]:
    """The fewest parts of at most `most`: how many, their size, and how many are one larger.

    Even parts beat full ones and a remainder, since a tile of one row runs at a quarter speed.
    """
    parts = (count + most - 1) // most
    return parts, count // parts, count % parts
