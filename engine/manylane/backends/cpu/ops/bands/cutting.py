"""How many rows a band should have, and whether some layers gain by running in bands at all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from manylane.backends.cpu.ops.bands.records import Reach
from manylane.graph.dims import ceil_div

_FEWEST_BANDS = 14
"""So that threads end an image at about the same time."""
_MOST_WORK = 24_000_000
"""Operations in a band, some 250 microseconds' worth, after which it must be possible to pause."""
_MOST_REPEATED = 0.25
"""The share of more work, if no thread does neighbouring bands."""
_ROOMS_IN_CACHE = 0.7


class Rows(NamedTuple):
    """A stage's result: so many rows of `nbytes`, each of which takes so much `work`."""

    height: int
    nbytes: int
    work: int
    reach: Reach


def rows_needed(stages: Sequence[Rows], band: int) -> list[int]:
    """The most rows of each stage's result that a band needs."""
    needed = []
    for stage in reversed(stages):
        needed.append(min(band, stage.height))
        band = (needed[-1] - 1) * stage.reach.stride + stage.reach.span
    return needed[::-1]


def choose_band(stages: Sequence[Rows], cache_bytes: int) -> int:
    """The most rows that are few enough, or zero if that would repeat too much work."""
    height = stages[-1].height
    tallest = min(ceil_div(height, _FEWEST_BANDS), _MOST_WORK // stages[-1].work + 1)
    for band in range(tallest, 0, -1):
        pairs = [*zip(rows_needed(stages, band), stages, strict=True)]
        work = sum(rows * stage.work for rows, stage in pairs)
        rooms = sum(rows * stage.nbytes for rows, stage in pairs[:-1])
        if work <= _MOST_WORK and rooms <= _ROOMS_IN_CACHE * cache_bytes:
            plain = sum(stage.height * stage.work for stage in stages) * band / height
            return band if work <= (1 + _MOST_REPEATED) * plain else 0
    return 0
