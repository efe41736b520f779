"""One band of rows through several layers, whose results stay in the second-level cache.

The layers' own kernels do the work. Their pointers are offsets from bases, so moving a base moves
them to another row, or into a *room* that holds only the rows which this band needs.
"""

from typing import Any

import numpy as np

from manylane.backends.cpu.ops.bands.records import (
    MOST_STAGES,
    MOST_VIEWS,
    OUTSIDE,
    BandsStep,
    Stage,
    View,
)
from manylane.backends.cpu.vectors import (
    Ints,
    Pointer,
    address,
    copy_bytes,
    inline,
    kernel,
    local,
    typed,
)
from manylane.backends.cpu.vectors.entry import call_routine, resolve_record
from manylane.executable.layout import FIRST_ARRAY_BASE, KEEPER, SCRATCH_BYTES

_RUN, _IMAGE, _HELD = range(3)
"""The first words of the kept memory. Then come the first and the end of the rows in each room."""
_BASES, _SPANS = FIRST_ARRAY_BASE + MOST_VIEWS, 2 * MOST_STAGES


@kernel
def run(item: int, scratch: Pointer, party: Ints, bases: Ints, p: BandsStep) -> None:
    """Windows overlap, so a thread that has just done a neighbouring band has some rows already."""
    image, band = divmod(item, p.bands)
    kept = scratch + SCRATCH_BYTES
    notes, missing = typed(kept, np.int64), local(item, _SPANS)
    held, own_bases = notes + _HELD, local(item, _BASES)
    is_same = party[KEEPER] == address(p.stages) and notes[_RUN] == address(bases)
    if not (is_same and notes[_IMAGE] == image):
        for at in range(2 * p.stage_count):
            held[at] = 0
    party[KEEPER], notes[_RUN], notes[_IMAGE] = address(p.stages), address(bases), image

    first, end = band * p.band, min(p.rows, (band + 1) * p.band)
    for index in range(p.stage_count - 1, -1, -1):
        stage = resolve_record(p.stages[index], Stage, bases)
        if index < p.stage_count - 1:
            first, end = _make_room(
                kept + stage.room, stage.row_bytes, held + 2 * index, first, end
            )
        missing[2 * index], missing[2 * index + 1] = first, end
        if first < end:
            size, stride, before, span = stage.reach
            first, end = first * stride - before, (end - 1) * stride - before + span
            first, end = max(first, 0), min(end, size)

    for at in range(FIRST_ARRAY_BASE):
        own_bases[at] = bases[at]
    for index in range(p.stage_count):
        stage = resolve_record(p.stages[index], Stage, bases)
        for row in range(missing[2 * index], missing[2 * index + 1]):
            for at in range(stage.view_count):
                view = resolve_record(stage.views[at], View, bases)
                start = address(view.place) + image * view.image_bytes
                if view.within != OUTSIDE:
                    owner = index + view.within
                    room = kept + resolve_record(p.stages[owner], Stage, bases).room
                    start = address(room) - held[2 * owner] * view.row_bytes
                own_bases[FIRST_ARRAY_BASE + at] = start + view.moves * row * view.row_bytes
            for part in range(row * stage.pace, row * stage.pace + stage.items):
                call_routine(stage.kernel, stage.parameters, own_bases, scratch, part)


@inline
def _make_room(room: Any, row_bytes: int, held: Ints, first: int, end: int) -> tuple[int, int]:
    """Makes `room` that of these rows, with those that it has in place. Gives the other ones."""
    old, low, high = held[0], max(first, held[0]), min(end, held[1])
    held[0], held[1] = first, end
    if low >= high or (first < low and high < end):
        return first, end
    for step in range(high - low if first != old else 0):
        row = low + step if first > old else high - 1 - step
        copy_bytes(room + (row - first) * row_bytes, room + (row - old) * row_bytes, row_bytes)
    return (high, end) if low == first else (first, low)
