"""3x3 filters as Winograd's algorithm multiplies them: one matrix for each position of a tile."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from manylane.backends.cpu.ops.products.records import FAR_POINT, NEAR_POINT
from manylane.backends.cpu.weights.formats import Format
from manylane.backends.reference.blas import one_blas_thread
from manylane.derivations import derivation
from manylane.graph import Array

_POINTS = {2: (0, 1, -1), 4: (0, NEAR_POINT, -NEAR_POINT, FAR_POINT, -FAR_POINT)}


class WinogradFormat(NamedTuple):
    """For squares of `size` by `size` outputs. The weights are `gain` times too large."""

    size: int
    matrices: Format
    gain: int = 1

    @property
    def positions(self) -> int:
        return (self.size + 2) ** 2

    def nbytes(self, weights: Array) -> int:
        return weights.size // 9 * self.positions * self.matrices.weights.itemsize

    @derivation
    def transform(self, weights: Array) -> Array:
        """[filters, channels, 3, 3] to [positions, channels, filters]: filters at the points."""
        points = _POINTS[self.size]
        rows = [
            np.array([1, p, p * p]) / math.prod(p - q for q in points if q != p) for p in points
        ]
        line = np.array([*rows, [0, 0, 1]])
        taps = weights.reshape(-1, 9).astype(np.float32, copy=False)
        with one_blas_thread([taps]):
            spread = (self.gain * np.kron(line, line)).astype(np.float32) @ taps.T
        return spread.reshape(-1, *weights.shape[:2]).swapaxes(1, 2)


LARGE_SQUARES, SMALL_SQUARES = WinogradFormat(4, Format.FLOAT32), WinogradFormat(2, Format.FLOAT32)
INTEGER_SQUARES = WinogradFormat(2, Format.WORDS, gain=4)  # the transform divides by four at most
