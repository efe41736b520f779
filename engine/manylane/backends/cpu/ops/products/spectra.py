"""Short-time Fourier transforms of short frames, as products with the Fourier basis."""

from __future__ import annotations

import numpy as np

from manylane.backends.cpu.ops.products.packed import PackedMatrix, emit_products
from manylane.backends.cpu.workload import FLOAT, CpuWorkload, Settings
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape
from manylane.graph import Layer, scalar

_STEP, _WINDOW, _LENGTH = 1, 2, 3
_LONGEST_FRAME = 512
"""The basis grows with the square of this, and beyond it a fast transform wins."""


class ShortTimeFourier(CpuWorkload):
    """One side, and so of a real signal. Frames are rows that overlap, and are read in place."""

    ops = ("STFT",)
    absorbed = (_WINDOW,)

    @classmethod
    def accepts(cls, layer: Layer) -> bool:
        signal, *settings = layer.operands
        if signal.dtype != FLOAT or any(each.value is None for each in settings):
            return False
        is_real = bool(layer.attributes["onesided"])
        frame, window = _frame(layer), layer.input(_WINDOW)
        fits = window is None or window.shape == (frame,)
        return is_real and fits and bool(scalar(layer.input(_STEP))) and 0 < frame <= _LONGEST_FRAME

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        frame, window = _frame(layer), layer.input(_WINDOW)
        basis = np.fft.rfft(np.eye(frame)).view(np.float64)
        if window is not None:
            basis = window.array[:, None] * basis
        self.step = int(scalar(layer.input(_STEP)) or 0)
        self.matrix = PackedMatrix(self, basis.astype(FLOAT)[None], {})

    def arrange(self, tape: Tape, signal: Operand, *others: Operand | None) -> Operand:
        y, matrix = self.output(tape, signal, *others), self.matrix
        batch, frames = y.shape[:2]
        emit_products(
            tape, matrix.kernel, matrix.panels, batch, frames, (self.step, matrix.columns),
            (signal.shape[1], 0, frames * matrix.columns), (signal, matrix.weights, y, None),
        )  # fmt: skip
        tape.count(2 * y.count * matrix.depth)
        return y


def _frame(layer: Layer) -> int:
    """Zero where the signal's length decides."""
    window = layer.input(_WINDOW)
    return int(scalar(layer.input(_LENGTH), 0 if window is None else window.array.size) or 0)
