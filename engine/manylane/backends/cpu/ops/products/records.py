"""What the matrix-product kernels and their lowering agree on.

Weights are packed in *panels*: a few header rows, then the weights of one tile's columns, step by
step along the depth. A *step* is 32 bits of an input row: one float32, two 16-bit values or four
bytes, by the arithmetic.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

# The header's rows, each with one 32-bit value per column. Each arithmetic has the first few.
BIAS, SLOPE, SCALE, SUMS, OFFSET = range(5)


class Arithmetic(NamedTuple):
    """The types that inputs are staged in and weights stored in, and the values in one step."""

    inputs: str
    weights: str
    step: int
    header_rows: int

    @property
    def step_bytes(self) -> int:
        """The weights of one column for one step."""
        return self.step * np.dtype(self.weights).itemsize


ARITHMETIC = {
    "float32": Arithmetic("float32", "float32", 1, 2),
    "bfloat16": Arithmetic("uint16", "uint16", 2, 2),
    "bytes": Arithmetic("uint8", "int8", 4, 4),
    "small_bytes": Arithmetic("uint8", "int8", 4, 4),  # without VNNI, if no pair can saturate
    "words": Arithmetic("int16", "int16", 2, 4),
    "widened": Arithmetic("int16", "int8", 2, 4),  # words, from weights of half the size
    "offset": Arithmetic("int16", "int8", 2, 5),  # the same, plus an offset for each column
    "lanewise": Arithmetic("float32", "float32", 1, 3),  # depthwise, of floats or of bytes
}


class Sweep(NamedTuple):
    """A product's columns and depth, and how its panels are divided between work items.

    The depth is `segments` runs of `steps` each. With `rows_outer`, an item finishes a few rows
    at a time, which suits weights that stay in cache; otherwise it finishes a panel at a time.
    """

    columns: int
    segments: int
    steps: int
    panel_bytes: int
    y_stride: int
    block_panels: int
    panel_blocks: int
    rows_outer: int


class Matrices(NamedTuple):
    """Rows that are read where they are. A `_group` is the distance between two products."""

    rows: int
    block_rows: int
    row_blocks: int
    x_stride: int
    x_group: int
    weights_group: int
    y_group: int


class Axis(NamedTuple):
    """One axis of a sliding window, cut into `blocks` of `block` outputs.

    A block's inputs are staged with their padding. If the axis is `unfolded`, each output gets
    its own copy of its taps, which is smaller where windows have gaps in or between them.
    """

    size: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    before: int
    block: int
    blocks: int
    unfolded: int


class Rescaling(NamedTuple):
    """Where the scale and the zero point of an input that was quantized at run time are."""

    per_image: int
    per_row: int


# F(4x4, 3x3) interpolates at 0, infinity and plus and minus these. They are exact in float32, and
# lie nearer to each other's inverses than the textbook's 1 and 2, which keeps errors smaller.
NEAR_POINT, FAR_POINT = 0.625, 1.5


class Tiling(NamedTuple):
    """An image cut into Winograd tiles. A `_pitch` is the 32-bit words between two positions."""

    height: int
    width: int
    channels: int
    top: int
    left: int
    out_height: int
    out_width: int
    filters: int
    down: int
    across: int
    tiles: int
    x_pitch: int
    y_pitch: int
    zero: int
