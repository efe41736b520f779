"""What the kernel of bands and its lowering agree on."""

from typing import NamedTuple

from manylane.backends.cpu.parameters import Ints, Pointer, Routine

MOST_STAGES = 8
MOST_VIEWS = 64
"""The operands of one stage that move with its rows."""
BEFORE, OWN, OUTSIDE = range(-1, 2)


class Reach(NamedTuple):
    """Output row r reads `span` rows of the `size` that there are, from r * stride - before."""

    size: int
    stride: int = 1
    before: int = 0
    span: int = 1


class View(NamedTuple):
    """An operand of a stage. It is at `place`, or `within` the room of this stage or the last.

    If it `moves`, the stage's steps know one row of it. Otherwise they know a whole image.
    """

    place: Pointer
    within: int
    image_bytes: int
    row_bytes: int
    moves: int


class Stage(NamedTuple):
    """A layer's step, whose base n after the run's own is view n. It has `items` for each row.

    The items of row r begin at r * `pace`. All stages but the last write to a `room`.
    """

    kernel: Routine
    parameters: Pointer
    items: int
    pace: int
    view_count: int
    views: Ints
    reach: Reach
    room: int
    row_bytes: int


class BandsStep(NamedTuple):
    """An image's `rows` of outputs are cut into `bands` of `band` rows."""

    stage_count: int
    stages: Ints
    rows: int
    band: int
    bands: int
