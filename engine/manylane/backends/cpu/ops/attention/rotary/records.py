"""What the rotary kernel and its lowering agree on."""

from typing import NamedTuple

from manylane.backends.cpu.parameters import Floats


class Rows(NamedTuple):
    """One of the axes before the features: its length, and each operand's stride in elements."""

    length: int
    x: int
    cos: int
    sin: int


class RotaryStep(NamedTuple):
    """A row of `y` is made of `length` features of a row of `x`, from `start` on.

    If the angles are `full`, each feature has one. Otherwise each pair has.
    """

    x: Floats
    cos: Floats
    sin: Floats
    y: Floats
    outer: Rows
    middle: Rows
    inner: Rows
    chunk: int
    start: int
    length: int
    pairs: int
    interleaved: int
    full: int
