"""What the kernels of reductions and their lowering agree on."""

from typing import NamedTuple

from manylane.backends.cpu.ops.elementwise.signatures import INTEGERS, NUMBERS
from manylane.backends.cpu.ops.movement.records import Tiles
from manylane.backends.cpu.parameters import Floats, Ints, Pointer

RANGE_TYPES = ("int16", "int32", "int64", "float32", "float64")


class Fold(NamedTuple):
    """A `source` becomes a `total`, passes `prologue`, and is combined by `operation`."""

    operation: str
    prologue: str
    source: str
    total: str
    result: str


_COMBINATIONS = [("Add", "Abs"), ("Add", "Square")]
_COMBINATIONS += [(operation, "Identity") for operation in ("Add", "Mul", "Max", "Min")]
FOLDS = [
    *[Fold(*each, dtype, dtype, dtype) for each in _COMBINATIONS for dtype in NUMBERS],
    # Means and norms of integers, and means of quantized values.
    *[Fold("Add", "Identity", dtype, "float64", "float64") for dtype in INTEGERS],
    *[Fold("Add", "Square", dtype, "float64", "float64") for dtype in INTEGERS],
    *[Fold("Add", "Identity", dtype, "int32", "float32") for dtype in ("int8", "uint8")],
]


class Middle(NamedTuple):
    """What a reduction's kernel needs besides its tiles. `elements` counts the whole input."""

    inner: int
    span: int
    segments: int
    elements: int


class TopKStep(NamedTuple):
    x: Floats
    values: Floats
    indices: Ints
    rows: int
    chunk: int
    length: int
    k: int
    largest: int
    span: int


class FoldStep(NamedTuple):
    x: Pointer
    y: Pointer
    neutral: Pointer
    middle: Middle
    tiles: Tiles


class SearchStep(NamedTuple):
    x: Pointer
    y: Ints
    winners: Pointer
    origins: Ints
    middle: Middle
    tiles: Tiles


class RangeStep(NamedTuple):
    terms: Pointer
    y: Pointer
    length: int
    chunk: int


class CumSumStep(NamedTuple):
    x: Pointer
    y: Pointer
    origin: int
    stride: int
    length: int
    span: int
    exclusive: int
    down: int
    tiles: Tiles
