"""What the matrix-product kernels and their lowering agree on."""

import math
from typing import NamedTuple

from manylane.backends.cpu.parameters import Floats, Ints, Pointer, Routine

ACTIVATIONS = ("gelu", "gelu_tanh", "hard_swish", "leaky", "sigmoid", "swish", "tanh")
SHARED_WINDOWS = ((3, 1, 1), (3, 2, 1), (3, 1, 2), (5, 1, 1), (5, 2, 1), (5, 1, 2), (7, 1, 1))
"""The taps, stride and dilation of depthwise rows whose neighbouring windows share their loads."""
NARROW_WINDOWS = SHARED_WINDOWS[:2]
"""The same, for fewer channels than a vector has."""
ANY_WINDOW = (0, 0, 0)
NARROW_GROUPS = (2, 4, 8)
"""Groups of so many channels and as many filters are computed side by side in one vector."""


FACTOR, ZERO, TOTAL, ROW_WORDS = range(4)
"""What may come with a row of integers: a float32 scale, its zero point, and the sum of them."""


class Ending(NamedTuple):
    """What becomes of sums within two bounds: float32, perhaps activated, or bytes of any sign.

    With `is_gated`, the residual is a factor. With `is_bare`, integer sums are stored as they are.
    """

    activation: Routine = None
    itemsize: int = 4
    low: float = -math.inf
    high: float = math.inf
    is_gated: int = 0
    is_bare: int = 0


class Levels(NamedTuple):
    """Bytes are read as unsigned, once the bits of `flip` are flipped. Then `zero` stands for 0."""

    zero: int
    flip: int


class Sweep(NamedTuple):
    """A product's columns and depth, and how its panels are divided between work items.

    The depth is `segments` runs of `steps` each. With `rows_outer`, an item finishes a few rows
    at a time, which suits weights that stay in cache; otherwise it finishes a panel at a time.
    So many segments of the weights are `skipped` before the first. An output that `streams` is
    too large for the cache, so each tile asks for the lines of the next.
    """

    routine: Routine
    columns: int
    segments: int
    steps: int
    panel_bytes: int
    y_stride: int
    block_panels: int
    panel_blocks: int
    rows_outer: int
    skipped: int = 0
    streams: int = 0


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

    scales: Floats = None
    zeros: Pointer = None
    per_image: int = 0
    per_row: int = 0


# F(4x4, 3x3) interpolates at 0, infinity and plus and minus these. They are exact in float32, and
# lie nearer to each other's inverses than the textbook's 1 and 2, which keeps errors smaller.
NEAR_POINT, FAR_POINT = 0.625, 1.5


# Along a line, tiles have four outputs and take the taps four at a time. They are interpolated at
# plus and minus each of these, and at infinity.
LINE_TILE, LINE_POINTS, LINE_POSITIONS = 4, (0.5, 1.0, 2.0), 7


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
    dilation: int
    x_pitch: int
    y_pitch: int


class Stages(NamedTuple):
    """The routines before and after Winograd's products, and the positions of a tile."""

    spread: Routine
    gather: Routine
    positions: int


class DepthwiseStep(NamedTuple):
    """If it `fetches`, it asks ahead for the next row, as suits an image beyond the cache."""

    x: Pointer
    weights: Floats
    y: Pointer
    depth: Axis
    height: Axis
    width: Axis
    channels: int
    ending: Ending
    slopes: Floats
    levels: Levels
    rescaling: Rescaling
    fetches: int


class MultiplyStep(NamedTuple):
    x: Floats
    batch: Ints
    weights: Pointer
    residual: Floats
    y: Floats
    layout: Matrices
    shape: Sweep
    ending: Ending


class WindowsStep(NamedTuple):
    """With `totals`, the weights have offsets, which need the total of each window."""

    x: Pointer
    weights: Pointer
    residual: Floats
    y: Pointer
    depth: Axis
    height: Axis
    width: Axis
    groups: int
    channels: int
    weights_group: int
    shape: Sweep
    ending: Ending
    levels: Levels
    rescaling: Rescaling
    totals: int


class PackStep(NamedTuple):
    x: Floats
    batch: Ints
    y: Floats
    depth: int
    width: int
    chunk: int
    panels: int


class OverlapStep(NamedTuple):
    """The blocks of `width` count periods. With `weights`, x is the input of a depthwise layer."""

    x: Floats
    weights: Floats
    header: Floats
    y: Floats
    depth: Axis
    height: Axis
    width: Axis
    groups: int
    filters: int
    ending: Ending


class WinogradStep(NamedTuple):
    x: Pointer
    levels: Levels
    inputs: Floats
    weights: Pointer
    weights_group: int
    products: Floats
    header: Floats
    residual: Floats
    y: Pointer
    tiling: Tiling
    stages: Stages
    items: int
    shape: Sweep
    ending: Ending


class LinesStep(NamedTuple):
    """The blocks of `width` count tiles. A `_pitch` is the floats between two positions."""

    x: Floats
    weights: Pointer
    weights_group: int
    header: Floats
    residual: Floats
    y: Floats
    width: Axis
    channels: int
    x_pitch: int
    y_pitch: int
    shape: Sweep
    ending: Ending
