"""Families of element types, by which an operator says what its inputs may hold."""

from __future__ import annotations

import enum
import functools

import numpy as np

from manylane.graph import DType

FLOAT32 = np.dtype(np.float32)


class Elements(enum.Flag):
    BOOLEANS = enum.auto()
    INTEGERS = enum.auto()
    FLOATS = enum.auto()
    NARROW_INTEGERS = enum.auto()
    """Those of 2 and 4 bits, which are for storage and have no arithmetic."""
    COMPLEX_NUMBERS = enum.auto()
    STRINGS = enum.auto()

    def __str__(self) -> str:
        return " or ".join(str(each.name).lower().replace("_", " ") for each in self)


BOOLEANS, INTEGERS, FLOATS = Elements.BOOLEANS, Elements.INTEGERS, Elements.FLOATS
BITS = BOOLEANS | INTEGERS
REALS = INTEGERS | FLOATS
NUMBERS = REALS | Elements.COMPLEX_NUMBERS
ORDERED = BOOLEANS | REALS
QUANTIZED = REALS | Elements.NARROW_INTEGERS
ANYTHING = ~Elements(0)

_BY_KIND = {
    "b": BOOLEANS,
    "i": INTEGERS,
    "u": INTEGERS,
    "c": Elements.COMPLEX_NUMBERS,
    "O": Elements.STRINGS,
}


@functools.cache
def family(dtype: DType) -> Elements | None:
    """None for those of NumPy's types that no tensor can have, such as dates."""
    if "float" in dtype.name:
        return FLOATS
    return _BY_KIND.get(dtype.kind, Elements.NARROW_INTEGERS if "int" in dtype.name else None)
