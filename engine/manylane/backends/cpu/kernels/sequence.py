"""Arithmetic sequences."""

import numpy as np

from manylane.backends.cpu.kernels.rows import item_range
from manylane.backends.cpu.vectors import Pointer, kernel, typed
from manylane.backends.cpu.vectors.entry import Entry


def arithmetic(dtype: str) -> Entry:
    """`terms` holds the first term and the difference, in 64 bits."""
    element = getattr(np, dtype)
    wide = np.float64 if np.dtype(dtype).kind == "f" else np.int64

    @kernel
    def arithmetic(item: int, terms: Pointer, y: Pointer, count: int, chunk: int) -> None:
        first, difference = typed(terms, wide)[0], typed(terms, wide)[1]
        for at in item_range(item, chunk, count):
            typed(y, element)[at] = first + at * difference

    return arithmetic
