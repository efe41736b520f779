"""What the kernels that quantize and their lowering agree on."""

from typing import NamedTuple

from manylane.backends.cpu.parameters import Floats, Pointer


class RangesStep(NamedTuple):
    x: Floats
    y: Floats
    length: int
    chunk: int


class QuantizeStep(NamedTuple):
    x: Floats
    extremes: Floats
    extreme_count: int
    y: Pointer
    scale: Floats
    zero: Pointer
    length: int
    chunk: int


class RowsStep(NamedTuple):
    x: Floats
    y: Pointer
    scales: Floats
    zeros: Pointer
    rows: int
    chunk: int
    length: int
    asymmetric: int
