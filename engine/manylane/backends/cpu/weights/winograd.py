"""Filters as Winograd's algorithm multiplies them: one matrix for each position of a tile."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from manylane.backends.cpu.ops.products.records import (
    FAR_POINT,
    LINE_POINTS,
    LINE_POSITIONS,
    LINE_TILE,
    NEAR_POINT,
)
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
        line = _at_points(_POINTS[self.size], 3)
        taps = weights.reshape(-1, 9).astype(np.float32, copy=False)
        with one_blas_thread([taps]):
            spread = (self.gain * np.kron(line, line)).astype(np.float32) @ taps.T
        return spread.reshape(-1, *weights.shape[:2]).swapaxes(1, 2)


class LineFormat:
    """For filters along one axis, which are cut into pieces of four taps."""

    size = LINE_TILE

    def nbytes(self, weights: Array) -> int:
        taps = weights.shape[-1]
        return 4 * weights.size // taps * -(-taps // LINE_TILE) * LINE_POSITIONS

    @derivation
    def transform(self, weights: Array) -> Array:
        """[filters, channels, taps] to [positions, pieces, channels, filters]."""
        line = _at_points([sign * p for p in LINE_POINTS for sign in (1, -1)], LINE_TILE)
        whole = np.pad(weights, [(0, 0), (0, 0), (0, -weights.shape[-1] % LINE_TILE)])
        taps = whole.reshape(-1, LINE_TILE)
        with one_blas_thread([taps]):
            spread = line.astype(np.float32) @ taps.T
        return spread.reshape(LINE_POSITIONS, *weights.shape[:2], -1).swapaxes(1, 3)


def _at_points(points: Sequence[float], taps: int) -> Array:
    """A row for each point, and one for infinity."""
    rows = [p ** np.arange(taps) / math.prod(p - q for q in points if q != p) for p in points]
    return np.array([*rows, np.arange(taps) == taps - 1])


LINES = LineFormat()
LARGE_SQUARES, SMALL_SQUARES = WinogradFormat(4, Format.FLOAT32), WinogradFormat(2, Format.FLOAT32)
INTEGER_SQUARES = WinogradFormat(2, Format.WORDS, gain=4)  # the transform divides by four at most
