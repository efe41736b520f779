"""The records that normalizations, pools and resizing hand to their kernels."""

from typing import NamedTuple

WHOLE, SUMMARIZE, APPLY = range(3)
"""A line that is too long for one item takes two steps: summarize each piece, then apply."""


class Lines(NamedTuple):
    """A tensor as [outer, length, inner], of which each line of `length` is normalized.

    A task is a piece of one row if `inner` is 1, and otherwise of a vector of adjacent columns.
    """

    length: int
    inner: int
    piece: int
    pieces: int
    tasks: int
    chunk: int
    phase: int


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
    """An axis that is resized, and the number of source elements behind each of its outputs."""

    size: int
    output: int
    taps: int


class Tiles(NamedTuple):
    """Output rows of channels-last pixels, cut into tiles of `columns` pixels by `block` channels.

    An item takes one tile from each of `chunk` rows. A tile of several pixels has all channels.
    """

    rows: int
    channels: int
    chunk: int
    columns: int
    block: int


class Groups(NamedTuple):
    """Images [pixels, channels] whose channels are normalized `size` together.

    Their moments are first found for each channel of each `piece` of pixels.
    """

    pixels: int
    channels: int
    size: int
    piece: int
    pieces: int
    padded: int  # the channels, rounded up to whole vectors
