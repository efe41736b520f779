"""What the kernels of normalizations and their lowering agree on."""

from typing import NamedTuple

from manylane.backends.cpu.ops.images.records import Regions
from manylane.backends.cpu.parameters import Floats

KINDS = ("softmax", "log_softmax", "layer", "rms", "l1", "l2")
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


class MomentsStep(NamedTuple):
    x: Floats
    found: Floats
    groups: Groups
    tasks: int
    chunk: int


class MergeStep(NamedTuple):
    found: Floats
    scale: Floats
    factors: Floats
    epsilon: float
    groups: Groups
    tasks: int
    chunk: int


class ApplyStep(NamedTuple):
    x: Floats
    factors: Floats
    bias: Floats
    y: Floats
    groups: Groups
    tiles: Regions


class ResponseStep(NamedTuple):
    x: Floats
    y: Floats
    channels: int
    size: int
    alpha: float
    beta: float
    bias: float
    tiles: Regions


class LinesStep(NamedTuple):
    x: Floats
    y: Floats
    scale: Floats
    bias: Floats
    summaries: Floats
    epsilon: float
    lines: Lines
