"""What the kernels of pools and of resizing, and their lowering, agree on."""

from typing import NamedTuple

from manylane.backends.cpu.parameters import Floats, Ints, Pointer

NEAREST, LINEAR, CUBIC = range(3)
HALF_PIXEL, SYMMETRIC, PYTORCH, CORNERS, ASYMMETRIC, CENTRES, CROP = range(7)
"""The values of Resize's `coordinate_transformation_mode`, in the operator's order."""
SIZE, LENGTH, ABOVE, BELOW, START, END, SQUEEZE, CURVE, SHIFT = range(9)
"""The float64 terms of one resized axis."""


class Sampler(NamedTuple):
    """How to fill the tables of one resized axis. Nearest samples round up if `ceils`."""

    mode: int
    transformation: int
    ceils: int
    excludes_outside: int
    normalizes: int
    is_unchanged: int
    taps: int
    chunk: int


class Codes(NamedTuple):
    """How 8-bit values stand for real ones on the way into a kernel and out of it.

    Where an operator takes several steps, the tensors between them hold floats.
    """

    zero_in: int = 0
    zero_out: int = 0
    low: int = 0
    high: int = 0
    reads_floats: int = 0
    writes_floats: int = 0


class Slide(NamedTuple):
    """A pool's window along one axis. Taps from `low` up to `high` count towards an average."""

    size: int
    output: int
    kernel: int
    stride: int
    dilation: int
    before: int
    low: int
    high: int


class Stretch(NamedTuple):
    """An axis that is resized, and the source elements behind its outputs: `taps` for each."""

    size: int
    output: int
    taps: int
    indices: Ints
    weights: Floats


class Regions(NamedTuple):
    """Output rows of channels-last pixels, cut into tiles of `columns` pixels by `block` channels.

    An item takes one tile from each of `chunk` rows. A tile of several pixels has all channels.
    """

    rows: int
    channels: int
    chunk: int
    columns: int
    block: int


class PoolStep(NamedTuple):
    x: Pointer
    y: Pointer
    size: int
    gain: float
    fewest: int
    codes: Codes
    tiles: Regions
    depth: Slide
    height: Slide
    width: Slide


class ResizeStep(NamedTuple):
    x: Pointer
    y: Pointer
    size: int
    gain: float
    outside: float
    codes: Codes
    tiles: Regions
    height: Stretch
    width: Stretch


class SampleStep(NamedTuple):
    terms: Pointer
    sampler: Sampler
    indices: Ints
    weights: Floats
