"""Writing by index. Indices may repeat, so updates go in order, a lap after a lap."""

from typing import Any

import numpy as np

from manylane.backends.cpu.ops.gathering.kernels.gather import read_index
from manylane.backends.cpu.ops.gathering.records import (
    REDUCTIONS,
    ScatterElementsStep,
    ScatterSlicesStep,
)
from manylane.backends.cpu.ops.movement.kernels.rows import copy_rows, locate
from manylane.backends.cpu.vectors import (
    LANES,
    Ints,
    Pointer,
    fault,
    inline,
    item_range,
    kernel,
    load,
    local,
    store,
    typed,
    where,
)
from manylane.backends.cpu.vectors.entry import Entry

NONE, ADD, MUL, MAX, MIN = range(len(REDUCTIONS))
_BATCH = 128


@inline
def _combine(reduction: int, target: Pointer, source: Pointer, count: int) -> None:
    """Of float32. A NaN on either side stays."""
    y, updates = typed(target, np.float32), typed(source, np.float32)
    for at in range(0, count, LANES):
        old, new = load(y + at, count - at), load(updates + at, count - at)
        if reduction == ADD:
            new = old + new
        elif reduction == MUL:
            new = old * new
        elif reduction == MAX:
            new = where((old >= new) | (old != old), old, new)
        else:
            new = where((old <= new) | (old != old), old, new)
        store(y + at, new, count - at)


@inline
def _combine_one(reduction: int, target: Pointer, source: Pointer) -> None:
    old, new = typed(target, np.float32)[0], typed(source, np.float32)[0]
    if reduction == ADD:
        new = old + new
    elif reduction == MUL:
        new = old * new
    elif old != old or (old >= new if reduction == MAX else old <= new):
        new = old
    typed(target, np.float32)[0] = new


@kernel
def slices(item: int, lap: int, p: ScatterSlicesStep) -> int:
    """A lap has a `chunk` of the slices, which are of `size` bytes, and an item `width` of each."""
    start, end = item * p.width, min(p.total, (lap + 1) * p.chunk)
    size, positions = min(p.width, p.size - start), local(item, _BATCH)
    for first in range(lap * p.chunk, end, _BATCH):
        count = min(_BATCH, end - first)
        listed = p.indices + first * p.depth * p.index_size
        if p.index_size == 8:
            status = _find(positions, count, typed(listed, np.int64), p.depth, p.lengths)
        else:
            status = _find(positions, count, typed(listed, np.int32), p.depth, p.lengths)
        if status:
            return status
        y, updates = p.y + start, p.updates + (first * p.size + start)
        if p.reduction == NONE and p.size == 4:
            for row in range(count):
                typed(y, np.uint32)[positions[row]] = typed(updates, np.uint32)[row]
            continue
        for row in range(count):
            target, source = y + positions[row] * p.size, updates + row * p.size
            if p.reduction == NONE:
                copy_rows(target, 0, source, 0, 1, size)
            elif size == 4:
                _combine_one(p.reduction, target, source)
            else:
                _combine(p.reduction, target, source, size >> 2)
    return 0


@inline
def _find(positions: Ints, count: int, indices: Any, depth: int, lengths: Ints) -> int:
    """Writes which slice each of `count` tuples names, or gives a fault."""
    for row in range(count):
        positions[row] = 0
    for axis in range(depth):
        length = lengths[axis]
        for row in range(count):
            index = np.int64(indices[row * depth + axis])
            if np.uint64(index) >= np.uint64(length):
                if not -length <= index < 0:
                    return fault(index)
                index += length
            positions[row] = positions[row] * length + index
    return 0


def elements(itemsize: int) -> Entry:
    """The reverse of `gather.elements`, with a lap for each of its items."""
    element = getattr(np, f"uint{8 * itemsize}")

    @kernel
    def elements(lap: int, p: ScatterElementsStep) -> int:
        places, offsets = p.places, local(lap, 3)
        length, step = places.length, places.column_strides[0]
        for tile in item_range(lap, places.tiles.chunk, places.tiles.total):
            rows, width = locate(places.tiles, tile, offsets, 3)
            for _ in range(rows):
                y, updates = places.x + offsets[0], places.y + offsets[2]
                listed = places.indices + offsets[1]
                for column in range(width):
                    index = read_index(listed, places.index_size, column)
                    if not -length <= index < length:
                        return fault(index)
                    index += length if index < 0 else 0
                    target = y + (column * step + index * places.stride)
                    if p.reduction == NONE:
                        typed(target, element)[0] = typed(updates, element)[column]
                    else:
                        _combine_one(p.reduction, target, updates + 4 * column)
                for operand in range(3):
                    offsets[operand] += places.row_strides[operand]
        return 0

    return elements
