"""The formats of packed weights. Each says how it is stored, and how it is multiplied.

Weights are packed in *panels*: a few header rows, then the weights of one tile's columns, step by
step along the depth. A *step* is 32 bits of an input row: one float32, two 16-bit values or four
bytes, by the format. For Arm's matrix instructions, which multiply two rows at once, it is 64.
"""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16

from manylane.backends.cpu.isa import Target

# The header's rows, each with one 32-bit value per column. Each format has the first few.
BIAS, SLOPE, SCALE, SUMS, OFFSET = range(5)

# Rows, vectors, and the share of the peak rate that such a tile gets: with 32 registers, and 16.
_ROOMY = (6, 4, 1.0), (8, 3, 0.98), (8, 2, 0.95), (8, 1, 0.75)
_ODD = ((5, 5, 0.97),)
# To multiply by lane, each row needs a register too.
_BY_LANE = (6, 4, 1.0), (7, 3, 0.98), (8, 2, 0.95), (8, 1, 0.75)
_WITHOUT_SDOT = (4, 4, 1.0), (6, 2, 0.95), (8, 1, 0.85)
_TIGHT = (6, 2, 1.0), (4, 3, 0.97), (8, 1, 0.75)
_WIDENING = (6, 2, 1.0), (8, 1, 0.75)


class Tile(NamedTuple):
    rows: int
    vectors: int
    columns: int


class Format(Enum):
    """
    inputs, weights: the types that inputs are staged in and weights are stored in.
    dot: which of the vector layer's `DOTS` multiplies one step.
    tight: the tiles for 16 registers, of which products without VNNI need some for what is between.
    """

    FLOAT32 = np.float32, np.float32, 2, "dot_floats"
    BFLOAT16 = np.uint16, bfloat16, 2, "dot_bfloats"
    BYTES = np.uint8, np.int8, 4, "dot_bytes"
    """For VNNI."""
    SMALL_BYTES = np.uint8, np.int8, 4, "dot_small_bytes", ((5, 2, 1.0), (8, 1, 0.9))
    """Without VNNI, if no pair of products can saturate."""
    WORDS = np.int16, np.int16, 4, "dot_words", ((6, 2, 1.0), (3, 3, 0.9), (8, 1, 0.75))
    """Any 8-bit weights, less their zero point."""
    WIDENED = np.int16, np.int8, 4, "dot_words", _WIDENING
    """Words, from weights of half the size."""
    OFFSET = np.int16, np.int8, 5, "dot_words", _WIDENING
    """The same, plus an offset for each column."""
    SIGNED_BYTES = np.int8, np.int8, 5, "dot_signed_bytes"
    """For Arm. A column's offset is applied to the total of each row."""
    PAIRED_BYTES = np.int8, np.int8, 5, "square_of_bytes"
    PAIRED_BFLOAT16 = np.uint16, bfloat16, 2, "square_of_bfloats"
    """These two take rows in pairs, whose steps take turns in memory."""
    LANEWISE = np.float32, np.float32, 3, "dot_floats"
    """Depthwise, of floats or of bytes."""
    LANEWISE_WORDS = np.int32, np.int16, 3, "dot_words"
    """Depthwise, of bytes on Arm."""

    def __init__(
        self,
        inputs: type,
        weights: type,
        header_rows: int,
        dot: str,
        tight: tuple[tuple[int, int, float], ...] = _TIGHT,
    ) -> None:
        self.inputs, self.weights = np.dtype(inputs), np.dtype(weights)
        self.header_rows, self.dot, self._tight = header_rows, dot, tight
        self.is_paired, self.takes_totals = dot.startswith("square"), inputs is np.int8
        self.step = (8 if self.is_paired else 4) // self.inputs.itemsize
        self.step_bytes = self.step * self.weights.itemsize  # of one column
        self.is_integer, self.has_offsets = self.weights.kind == "i", header_rows > OFFSET

    def tiles(self, target: Target) -> dict[Tile, float]:
        """With the share of the peak rate that each gets."""
        listed: tuple[tuple[int, int, float], ...] = _ROOMY
        if target.registers == 16:
            listed = self._tight
        elif target.is_neon and not self.is_paired:
            listed = _WITHOUT_SDOT if self.is_integer and not target.has("dotprod") else _BY_LANE
        if target.registers == 32 and self is Format.FLOAT32:
            listed += _ODD
        return {Tile(rows, n, n * target.lanes): share for rows, n, share in listed}

    def best_tile(self, target: Target, columns: int) -> Tile:
        """The one that wastes least on a matrix of so many columns."""
        shares = self.tiles(target)
        return min(shares, key=lambda t: -(-columns // t.columns) * t.vectors / shares[t])

    def kernel(self, tile: Tile) -> tuple[str, dict[str, str | int]]:
        """The name and the options of the routine that multiplies by panels of this format."""
        options: dict[str, str | int] = {"rows": tile.rows, "vectors": tile.vectors}
        return "sweep.sweep", {"weights_format": self.name, **options}
