"""A model's file, taken apart into its weights and all the rest."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from manylane.graph import Array, DType, Graph
from manylane.sources import Fetched

LONGEST_SHAPE = 8


def is_weight(dtype: DType, shape: Sequence[int]) -> bool:
    """Shapes, indices, masks and strings are part of the structure."""
    if dtype == np.int32:
        return math.prod(shape) > LONGEST_SHAPE
    return dtype not in (np.int64, bool, object, np.void)


@dataclass(frozen=True, eq=False, kw_only=True)
class Parsed(Fetched):
    """A source that brings its own way of being read."""

    read: Callable[[str | None, bool], Graph]


class Structure(NamedTuple):
    """
    key: equal for files that differ only in their weights, `name` and `metadata`.
    name: None if that is in `key` too.
    weights: decodes them.
    read: the graph of a signature, with other weights and with or without its variables. It sees
        nothing that is not in `key`.
    """

    key: bytes
    name: str | None
    metadata: dict[str, bytes]
    weights: Callable[[], list[Array]]
    read: Callable[[list[Array], str | None, bool], Graph]

    def of(self, weights: list[Array]) -> Parsed:
        return Parsed(b"", read=partial(self.read, weights))
