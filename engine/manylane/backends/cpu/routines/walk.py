"""Walking a tape: claiming work items, sharing them with idle lanes, and stopping between them.

A run has one owner, which calls `advance`, and any number of guests, which call `assist`. When
`advance` returns, every item that was claimed is complete and every guest has left, so the whole
state of a paused run is one word.

Each lap of each step is a *turn*, and whoever completes the last item of one opens the next. Even
lanes take items from the front of a step and odd lanes from the back, so that with two threads
each tends to read the rows that it wrote in the step before.
"""

import numpy as np

from manylane.backends.cpu.vectors import Ints, address, inline, typed
from manylane.backends.cpu.vectors.entry import call_routine, routine
from manylane.backends.cpu.vectors.system import (
    atomic_add,
    atomic_read,
    atomic_write,
    clock_ns,
    compare_and_swap,
    spin,
    yield_core,
)
from manylane.executable.layout import (
    ARENA_BASE,
    ARRAY_COUNT,
    ARRAY_DATA_WORD,
    ARRAYS,
    ASSISTED_NS,
    BASES,
    CLAIM,
    CONTROL_BYTES,
    CREW_SIZE,
    FAILED_RUN,
    FAILED_STATUS,
    FAILED_STEP,
    FINISHED,
    FINISHED_RUN,
    FIRST_ARRAY_BASE,
    FIRST_STEP,
    GIVE_WAY,
    GUESTS,
    INDEX,
    ITEM_BITS,
    LANE_BYTES,
    LAYER_TIMES,
    MARK_NS,
    MAX_ITEMS,
    OPEN,
    OVERLAPPING_RUN,
    OVERLAPS,
    PAUSE,
    PAUSED_RUN,
    RESUME,
    SHARED,
    STATUS,
    STEP,
    STEP_ITEMS,
    STEP_KERNEL,
    STEP_LAPS,
    STEP_LAYER,
    STEP_NUMBER,
    STEP_PARAMETERS,
    STEP_TURN,
    STEP_WORDS,
    TAPE,
    TAPE_BASE,
    TIMES,
)

TURN_SHIFT = 2 * ITEM_BITS
SPINS_BEFORE_YIELDING = 500  # some 10 to 20 microseconds
LINGER_NS = 200_000
ITEMS_PER_CLOCK_READ = 4


@routine
def advance(task: Ints, lane: Ints, arena: int, until_ns: int) -> int:
    """Takes up a task where it was left, and says how this stretch of it ended."""
    _begin(task, lane, arena)
    done = waits = 0
    while _step(lane)[STEP_LAPS]:
        if atomic_read(lane + STATUS) or atomic_read(lane + PAUSE):
            break
        _give_way(lane)
        if _run_one_item(lane, lane, 1):
            done, waits = done + 1, 0
            if done % ITEMS_PER_CLOCK_READ == 1 and clock_ns() > until_ns:
                break
        else:
            waits = _wait(waits)
    return _end(task, lane)


@routine
def assist(lane: Ints) -> int:
    """Joins the runs of other lanes until this one is paused or finds none for a while."""
    other, waits, idle_since = lane[INDEX], 0, clock_ns()
    while not atomic_read(lane + PAUSE) and clock_ns() < idle_since + LINGER_NS:
        other = (other + 1) % lane[CREW_SIZE]
        host = lane + (other - lane[INDEX]) * (LANE_BYTES // 8)
        if atomic_read(host + OPEN):
            _visit(host, lane)
            waits, idle_since = 0, clock_ns()
        else:
            waits = _wait(waits)
    return 0


@inline
def _data(array: int) -> int:
    return typed(array, np.int64)[ARRAY_DATA_WORD]


@inline
def _begin(task: Ints, lane: Ints, arena: int) -> None:
    bases, position = lane + BASES, task[RESUME]
    bases[TAPE_BASE], bases[ARENA_BASE] = task[TAPE], arena
    for slot in range(task[ARRAY_COUNT]):
        bases[FIRST_ARRAY_BASE + slot] = _data(task[ARRAYS + slot])
    step = typed(task[FIRST_STEP], np.int64)
    while step[STEP_LAPS] and step[STEP_TURN] + step[STEP_LAPS] <= position >> TURN_SHIFT:
        step += STEP_WORDS
    lane[CLAIM], lane[STEP] = position, address(step)
    lane[FINISHED] = (position >> ITEM_BITS & MAX_ITEMS) + (position & MAX_ITEMS)
    lane[STATUS] = lane[ASSISTED_NS] = lane[LAYER_TIMES] = 0
    if task[TIMES]:
        lane[LAYER_TIMES], lane[MARK_NS] = _data(task[TIMES]), clock_ns()
    atomic_write(lane + OPEN, task[SHARED])


@inline
def _end(task: Ints, lane: Ints) -> int:
    # A guest signs in and then reads OPEN; the owner clears OPEN and then reads the guest count.
    # So either the guest sees the run closed, or the owner sees the guest.
    atomic_add(lane + OPEN, -task[SHARED])
    waits = 0
    while atomic_read(lane + GUESTS):
        waits = _wait(waits)
    step = _step(lane)
    if not step[STEP_LAPS]:
        return FINISHED_RUN
    _charge(lane, step)
    task[RESUME] = lane[CLAIM]
    task[FAILED_STEP], task[FAILED_STATUS] = step[STEP_NUMBER], lane[STATUS]
    if lane[STATUS] == OVERLAPS:
        return OVERLAPPING_RUN
    return FAILED_RUN if lane[STATUS] else PAUSED_RUN


@inline
def _visit(host: Ints, lane: Ints) -> None:
    atomic_add(host + GUESTS, 1)
    start, waits = clock_ns(), 0
    if atomic_read(host + OPEN):
        while atomic_read(host + OPEN) and not atomic_read(lane + PAUSE):
            _give_way(lane)
            # A step of one item is left to the owner, whose cache holds its input.
            waits = 0 if _run_one_item(host, lane, 2) else _wait(waits)
        atomic_add(host + ASSISTED_NS, clock_ns() - start)
    atomic_add(host + GUESTS, -1)


@inline
def _run_one_item(host: Ints, lane: Ints, least_items: int) -> bool:
    """False if no item is ready. An item that fails never completes, so no later step starts."""
    claim = atomic_read(host + CLAIM)
    step, turn = _step(host), claim >> TURN_SHIFT
    lap = turn - step[STEP_TURN]
    # STEP moves on before CLAIM does, so a step that is not this turn's is a later one.
    if not 0 <= lap < step[STEP_LAPS]:
        return False
    items, front, back = step[STEP_ITEMS], claim >> ITEM_BITS & MAX_ITEMS, claim & MAX_ITEMS
    if front + back == items or items < least_items:
        return False
    from_back = lane[INDEX] & 1
    if not compare_and_swap(host + CLAIM, claim, claim + (1 if from_back else 1 << ITEM_BITS)):
        return False
    status = call_routine(
        step[STEP_KERNEL],
        host[BASES + TAPE_BASE] + step[STEP_PARAMETERS],
        address(host + BASES),
        address(lane) + CONTROL_BYTES,
        lap << ITEM_BITS | (items - 1 - back if from_back else front),
    )
    if status:
        atomic_write(host + STATUS, status)
    elif atomic_add(host + FINISHED, 1) == items - 1:
        host[FINISHED] = 0
        _charge(host, step)
        if lap + 1 == step[STEP_LAPS]:
            atomic_write(host + STEP, address(step + STEP_WORDS))
        atomic_write(host + CLAIM, turn + 1 << TURN_SHIFT)
    return True


@inline
def _step(host: Ints) -> Ints:
    return typed(atomic_read(host + STEP), np.int64)


@inline
def _charge(host: Ints, step: Ints) -> None:
    if host[LAYER_TIMES]:
        now = clock_ns()
        typed(host[LAYER_TIMES], np.int64)[step[STEP_LAYER]] += now - host[MARK_NS]
        host[MARK_NS] = now


@inline
def _give_way(lane: Ints) -> None:
    times = atomic_read(lane + GIVE_WAY)
    if times > 0:
        atomic_write(lane + GIVE_WAY, times - 1)
        yield_core()


@inline
def _wait(waits: int) -> int:
    """Spins at first, then gives the core away: the thread awaited may be waiting for it."""
    if waits < SPINS_BEFORE_YIELDING:
        spin()
    else:
        yield_core()
    return waits + 1
