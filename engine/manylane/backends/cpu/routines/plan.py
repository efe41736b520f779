"""Planning: from a blueprint and a request's dimensions to a tape that can be walked.

It evaluates the blueprint's operations, tests its checks, lays out the arena, and fills in the
kernels' parameters. All of it is linear in the blueprint, but for sorting buffers.
"""

from typing import Any

import numpy as np

from manylane.backends.cpu.vectors import Ints, Pointer, copy_bytes, inline, typed
from manylane.backends.cpu.vectors.entry import routine
from manylane.backends.cpu.vectors.system import checked_add, checked_multiply, checked_subtract
from manylane.executable import layout
from manylane.tracing import operations as op

ARENA_START = layout.ARENA_BASE << layout.OFFSET_BITS


@routine
def plan(description: int, memory: int, _: int, __: int) -> int:
    """Gives the arena's size, or else -1 - (2 * the check that failed + whether it overflowed)."""
    tables, values = typed(description, np.int64), typed(memory, np.int64)
    count = tables[layout.BUFFERS + 1]
    places = values + tables[layout.SCRATCH_AT]
    spoiled = typed(places + layout.SCRATCH_PER_BUFFER * count, np.uint8)
    _evaluate(tables, values, spoiled)
    checks = _rows(tables, layout.CHECKS)
    for index in range(tables[layout.CHECKS + 1]):
        if spoiled[checks[index]] or not values[checks[index]]:
            return -1 - (2 * index + spoiled[checks[index]])
    _copy(tables, layout.PLACES, places)
    arena_bytes = _lay_out(tables, values, places, places + count, places + 2 * count)
    if _fill_in(tables, values, spoiled, places) or arena_bytes >> layout.OFFSET_BITS:
        return -2 - 2 * tables[layout.CHECKS + 1]
    _list_steps(tables, values, places)
    return arena_bytes


@inline
def _rows(tables: Ints, table: int) -> Any:
    return typed(tables[table], np.int32)


@inline
def _copy(tables: Ints, table: int, target: Ints) -> None:
    copy_bytes(target, typed(tables[table], np.int64), 8 * tables[table + 1])


@inline
def _evaluate(tables: Ints, values: Ints, spoiled: Pointer) -> None:
    _copy(tables, layout.CONSTANTS, values + tables[layout.ARGUMENT_COUNT])
    first = tables[layout.ARGUMENT_COUNT] + tables[layout.CONSTANTS + 1]
    for at in range(first):
        spoiled[at] = 0
    row = _rows(tables, layout.OPERATIONS)
    for at in range(first, first + tables[layout.OPERATIONS + 1]):
        code, a, b = row[layout.CODE], row[layout.FIRST], row[layout.SECOND]
        if code == op.WHERE:
            b = b if values[a] else row[layout.THIRD]
            values[at], overflows = values[b], False
        elif code < op.WHERE:
            values[at], overflows = _on_integers(code, values[a], values[b])
        else:
            overflows = _on_reals(code, values, at, a, b)
        spoiled[at] = spoiled[a] | spoiled[b] | overflows
        row += layout.OPERATION_FIELDS


@inline
def _on_integers(code: int, a: int, b: int) -> tuple[int, bool]:
    if code == op.ADD:
        return checked_add(a, b)
    if code == op.SUBTRACT:
        return checked_subtract(a, b)
    if code == op.MULTIPLY or (code == op.DIVIDE and -1 <= b <= 0):
        return checked_multiply(a, b)
    if code == op.DIVIDE:
        return a // b, False
    if code == op.MINIMUM:
        return min(a, b), False
    if code == op.MAXIMUM:
        return max(a, b), False
    return int(a < b if code == op.LESS else a == b), False


@inline
def _on_reals(code: int, values: Ints, at: int, first: int, second: int) -> bool:
    reals = typed(values, np.float64)
    a, b = reals[first], reals[second]
    if code == op.REAL_ADD:
        reals[at] = a + b
    elif code == op.REAL_MULTIPLY:
        reals[at] = a * b
    elif code == op.REAL_DIVIDE:
        reals[at] = a / b
    elif code == op.REAL_LESS:
        values[at] = a < b
    elif code == op.REAL_EQUAL:
        values[at] = a == b
    elif code == op.TO_REAL:
        reals[at] = values[first]
    elif code == op.SINGLE:
        reals[at] = np.float32(a)
    elif code == op.SINGLE_BITS:
        typed(values + at, np.float32)[0] = a
    else:
        values[at] = a
        values[at] -= values[at] > a
        return not -(2.0**63) <= a < 2.0**63
    return False


@inline
def _lay_out(tables: Ints, values: Ints, places: Ints, keys: Ints, order: Ints) -> int:
    """The largest buffers go first, each into the lowest gap between those that it lives with.

    `keys` are the sizes, negated. A buffer of the arena that has no place yet is at zero.
    """
    buffers, count = _rows(tables, layout.BUFFERS), 0
    for index in range(tables[layout.BUFFERS + 1]):
        row = buffers + index * layout.BUFFER_FIELDS
        if row[layout.STORAGE] == layout.ARENA and values[row[layout.SIZE]]:
            keys[index], order[count] = -values[row[layout.SIZE]] & -layout.ALIGNMENT, index
            count += 1
    _sort(order, count, keys)
    top, others = ARENA_START, order + count
    for at in range(count):
        row = buffers + order[at] * layout.BUFFER_FIELDS
        if row[layout.COUNT] != layout.CROWDED:
            neighbours, placed = _rows(tables, layout.NEIGHBOURS) + row[layout.NUMBER], 0
            for each in range(row[layout.COUNT]):
                others[placed] = neighbours[each]
                placed += places[neighbours[each]] != 0
            _sort(others, placed, places)
            start, size = ARENA_START, -keys[order[at]]
            for each in range(placed):
                if start + size <= places[others[each]]:
                    break
                start = max(start, places[others[each]] - keys[others[each]])
            places[order[at]], top = start, max(top, start + size)
    for at in range(count):
        if not places[order[at]]:
            places[order[at]], top = top, top - keys[order[at]]
    return top - ARENA_START


@inline
def _sort(indices: Ints, count: int, keys: Ints) -> None:
    """Shell's sort, by key and then by index."""
    gap = count
    while gap > 1:
        gap = 1 if gap < 12 else gap * 5 // 11
        for end in range(gap, count):
            index, at = indices[end], end
            while at >= gap:
                other = indices[at - gap]
                if keys[other] < keys[index] + (other < index):
                    break
                indices[at], at = other, at - gap
            indices[at] = index


@inline
def _fill_in(tables: Ints, values: Ints, spoiled: Pointer, places: Ints) -> int:
    """Writes the tape's words, and says whether any of them overflowed."""
    words, overflows = values + tables[layout.TAPE_AT], 0
    _copy(tables, layout.WORDS, words)
    row = _rows(tables, layout.PATCHES)
    for _ in range(tables[layout.PATCHES + 1]):
        if values[row[layout.WHEN]]:
            target = typed(words, np.uint8) + row[layout.POSITION]
            if row[layout.WIDTH] == 8:
                typed(target, np.int64)[0] = values[row[layout.VALUE]]
            else:
                copy_bytes(target, values + row[layout.VALUE], row[layout.WIDTH])
            overflows |= spoiled[row[layout.VALUE]]
        row += layout.PATCH_FIELDS
    row = _rows(tables, layout.POINTERS)
    for _ in range(tables[layout.POINTERS + 1]):
        if values[row[layout.WHEN]]:
            # An empty buffer has no place, and must still differ from an operand that is left out.
            place = places[row[layout.BUFFER]] or ARENA_START
            words[row[layout.POSITION]] = place + values[row[layout.VALUE]]
            overflows |= spoiled[row[layout.VALUE]]
        row += layout.POINTER_FIELDS
    return overflows


@inline
def _list_steps(tables: Ints, values: Ints, places: Ints) -> None:
    row, step, turn = _rows(tables, layout.STEPS), values + tables[layout.STEPS_AT], 0
    for number in range(tables[layout.STEPS + 1]):
        items, laps = values[row[layout.STEP_ITEMS]], values[row[layout.STEP_LAPS]]
        if items > 0 and laps > 0:
            step[layout.STEP_KERNEL] = places[row[layout.STEP_KERNEL]]
            step[layout.STEP_PARAMETERS] = row[layout.STEP_PARAMETERS]
            step[layout.STEP_ITEMS], step[layout.STEP_LAPS] = items, laps
            step[layout.STEP_LAYER] = row[layout.STEP_LAYER]
            step[layout.STEP_JOINS] = values[row[layout.STEP_JOINS]]
            step[layout.STEP_TURN], step[layout.STEP_NUMBER] = turn, number
            step, turn = step + layout.STEP_WORDS, turn + laps
        row += layout.STEP_FIELDS
    step[layout.STEP_LAPS] = 0
