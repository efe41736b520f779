"""Tensors while a segment is traced: their shapes, which may have words, and their places."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from manylane.derivations import as_array
from manylane.executable.layout import WEIGHT
from manylane.graph import Array, DType, Tensor
from manylane.tracing import is_word, no, require, surely

CONSTANT = -1
"""The storage of a small array that is carried among the tape's words."""
RELOCATED = -2
"""That of an operand whose base, number `content`, is set by the kernel that calls its step."""


@dataclass(eq=False, slots=True)
class Buffer:
    """`content` is the array of a weight or a constant, or the position of one of the run's."""

    storage: int
    size: int
    content: Any = None


class Place(NamedTuple):
    when: bool
    buffer: Buffer
    offset: int


class Operand(Tensor):
    """A C-contiguous tensor. It is in the one of its `places` whose condition holds.

    One that the planner can know has a `value`, or else its elements as words in `symbolic`.
    One that `begins_with` another is written by steps that bear the two being in one place.
    """

    __slots__ = ("begins_with", "count", "nbytes", "places")
    shape: tuple[int, ...]

    def __init__(
        self, name: str, dtype: DType, shape: Sequence[int], buffer: Buffer | None = None
    ) -> None:
        super().__init__(name, dtype, tuple(shape))
        self.count = math.prod(shape)
        self.nbytes = self.count * dtype.itemsize
        self.places: tuple[Place, ...] = (Place(True, buffer, 0),) if buffer else ()
        self.begins_with: Operand | None = None

    @property
    def array(self) -> Array:
        """If the elements are words, the trace holds only for their present values from here on."""
        if self.symbolic is None:
            return super().array
        pinned = [each.trace.pin(each) if is_word(each) else each for each in self.symbolic.flat]
        return np.array(pinned, self.dtype).reshape(self.symbolic.shape)

    def view(self, shape: Sequence[int], start: int = 0) -> Operand:
        """The same memory from element `start` on, at no cost. It must lie within this operand."""
        view, skipped = Operand(self.name, self.dtype, shape), start * self.dtype.itemsize
        is_within = (start >= 0) & (start <= self.count - view.count)
        require(
            is_within | no(view.count),
            lambda: f"shape {list(shape)} at {start} is not within {list(self.shape)}",
        )
        view.places = tuple(Place(when, buffer, at + skipped) for when, buffer, at in self.places)
        return view

    def otherwise(self, condition: bool, other: Operand) -> Operand:
        """This operand's shape, in the memory of `other` unless `condition` holds."""
        chosen = Operand(self.name, self.dtype, self.shape)
        chosen.places = tuple(
            place._replace(when=place.when & side)
            for operand, side in ((self, condition), (other, no(condition)))
            for place in operand.places
            if not surely(no(side))
        )
        return chosen


def known(value: Any, name: str = "") -> Operand:
    """A small array that is known at load."""
    return _holding(CONSTANT, as_array(value, order="C"), name)


def weight(value: Array, name: str = "") -> Operand:
    """An array that kernels read where it is."""
    return _holding(WEIGHT, value, name)


def computed(elements: Array, dtype: DType, name: str = "") -> Operand:
    """A small array of objects, some of which may be words."""
    if not any(map(is_word, elements.flat)):
        return known(elements.astype(dtype), name)
    buffer = Buffer(CONSTANT, elements.size * dtype.itemsize, (elements, dtype))
    operand = Operand(name, dtype, elements.shape, buffer)
    operand.symbolic = elements
    return operand


def _holding(storage: int, value: Array, name: str) -> Operand:
    operand = Operand(name, value.dtype, value.shape, Buffer(storage, value.nbytes, value))
    operand.value = value
    return operand
