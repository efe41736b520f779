"""The formats of packed weights, on which packing and kernels agree.

Weights are packed in *panels*: a few header rows, then the weights of one tile's columns, step by
step along the depth. A *step* is 32 bits of an input row: one float32, two 16-bit values or four
bytes, by the format.
"""

from __future__ import annotations

from enum import Enum

import numpy as np

# The header's rows, each with one 32-bit value per column. Each format has the first few.
BIAS, SLOPE, SCALE, SUMS, OFFSET = range(5)


class Format(Enum):
    """The types that inputs are staged in and weights stored in, and the rows of a header."""

    FLOAT32 = "real numbers", np.float32, np.float32, 2
    BFLOAT16 = "real numbers, as their upper halves", np.uint16, np.uint16, 2
    BYTES = "for VNNI", np.uint8, np.int8, 4
    SMALL_BYTES = "without VNNI, if no pair of products can saturate", np.uint8, np.int8, 4
    WORDS = "any 8-bit weights, less their zero point", np.int16, np.int16, 4
    WIDENED = "words, from weights of half the size", np.int16, np.int8, 4
    OFFSET = "the same, plus an offset for each column", np.int16, np.int8, 5
    LANEWISE = "depthwise, of floats or of bytes", np.float32, np.float32, 3

    def __init__(self, _: str, inputs: type, weights: type, header_rows: int) -> None:
        self.inputs, self.weights, self.header_rows = (
            np.dtype(inputs),
            np.dtype(weights),
            header_rows,
        )
        self.step = 4 // self.inputs.itemsize
        self.step_bytes = self.step * self.weights.itemsize  # of one column
        self.is_integer = self.weights.kind == "i"
