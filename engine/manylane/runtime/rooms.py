"""Memory in which a state's caches grow.

A decoder has some sixty, and each token leaves the CPU's caches cold. So what is asked about them
at each run is in lists, for `map`.
"""

from __future__ import annotations

import itertools
import mmap
import operator
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from manylane.graph import Array, DType
from manylane.runtime.pages import Pages, round_up

_GROWTH = 4
_LEAST_ROOM_BYTES = 256 << 10
"""Pages that are never touched cost nothing."""

bytes_of = operator.attrgetter("nbytes")


class Rooms(NamedTuple):
    """For each value of a state: whether it `grows`, and if so where, and up to what size."""

    grows: list[bool]
    places: list[Any]
    sizes: list[int]
    others: list[int]
    """The positions of those that do not."""

    def arrays(self, shapes: Sequence[tuple[int, ...]], dtypes: Sequence[DType]) -> list[Array]:
        """Each begins its room, or is new."""
        make: Any = np.ndarray
        return [*map(make, shapes, dtypes, self.places)]


def new_rooms(value_bytes: Sequence[int], grows: list[bool]) -> Rooms:
    """They are all one mapping."""
    pairs = zip(value_bytes, grows, strict=True)
    sizes = [max(_GROWTH * nbytes, _LEAST_ROOM_BYTES) * is_cache for nbytes, is_cache in pairs]
    # Rooms that were a power of two apart would compete for the same lines of the caches.
    strides = [round_up(size, mmap.PAGESIZE) + mmap.PAGESIZE for size in sizes]
    *starts, total = itertools.accumulate(strides, initial=0)
    whole = Pages(total, is_sparse=True).bytes.data
    places = [whole[at : at + n] if n else None for at, n in zip(starts, sizes, strict=True)]
    others = [at for at, size in enumerate(sizes) if not size]
    return Rooms(grows, places, [size or sys.maxsize for size in sizes], others)
