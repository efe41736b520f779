"""Walking a tape: claiming work items, sharing them with idle lanes, and stopping between them.

A run has one owner, which calls `advance`, and any number of guests, which call `assist`. When
`advance` returns, every item that was claimed is complete and every guest has left, so the whole
state of a paused run is one word.

Each lap of each step is a *turn*, and whoever completes the last item of one opens the next. Even
lanes take items from the front of a step and odd lanes from the back, so that with two threads
each tends to read the rows that it wrote in the step before.

The tasks of a convoy have a seat each. A thread always serves the seat that is furthest behind, so
it does the same item for one after another while that item's weights are in its cache. A step that
joins goes further: one call does the item for all seats that have come to it. Either way a run's
arithmetic is what it would be alone.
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
    ARENA_START,
    ARRAY_COUNT,
    ARRAY_DATA_WORD,
    ARRAYS,
    ASSISTED_NS,
    BACKWARDS,
    BASES,
    CLAIM,
    CONTROL_BYTES,
    CREW_SIZE,
    ENDING,
    FAILED_RUN,
    FAILED_STATUS,
    FAILED_STEP,
    FINISHED,
    FINISHED_RUN,
    FIRST_ARRAY_BASE,
    FIRST_STEP,
    FOLLOWER,
    GIVE_WAY,
    GUESTS,
    INDEX,
    ITEM_BITS,
    KEEPER,
    LANE_BYTES,
    LAYER_TIMES,
    MARK_NS,
    MAX_ITEMS,
    MEMBERS,
    OPEN,
    OVERLAPPING_RUN,
    OVERLAPS,
    PARTY_BYTES,
    PARTY_SIZE,
    PAUSE,
    PAUSED_RUN,
    RESUME,
    SEAT_COUNT,
    SEAT_WORDS,
    SEATS,
    SHARED,
    STATUS,
    STEP,
    STEP_ITEMS,
    STEP_JOINS,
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
    WALKING,
)

TURN_SHIFT = 2 * ITEM_BITS
SPINS_BEFORE_YIELDING = 500  # some 10 to 20 microseconds
LINGER_NS = 200_000
ITEMS_PER_CLOCK_READ = 4
FAR_AHEAD = (1 << 63) - 1


@routine
def advance(task: Ints, lane: Ints, until_ns: int) -> int:
    """Takes up a task and its followers where they were left. Gives the first one's `ENDING`."""
    _open(task, lane)
    _party(lane)[KEEPER] = 0
    done = waits = 0
    while atomic_read(lane + WALKING) and not atomic_read(lane + PAUSE):
        _give_way(lane)
        if _run_one_item(lane, lane, 1):
            done, waits = done + 1, 0
            if done % ITEMS_PER_CLOCK_READ == 1 and clock_ns() > until_ns:
                break
        else:
            waits = _wait(waits)
    _close(task, lane)
    return task[ENDING]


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
def _seat(lane: Ints, number: int) -> Ints:
    return lane + (SEATS + number * SEAT_WORDS)


@inline
def _party(lane: Ints) -> Ints:
    return lane + (CONTROL_BYTES - PARTY_BYTES) // 8


@inline
def _open(first: Ints, lane: Ints) -> None:
    task, count, walking = first, 0, 0
    while address(task):
        _take_seat(task, _seat(lane, count))
        walking += _step(_seat(lane, count))[STEP_LAPS] > 0
        task, count = typed(task[FOLLOWER], np.int64), count + 1
    lane[SEAT_COUNT], lane[WALKING], lane[ASSISTED_NS] = count, walking, 0
    atomic_write(lane + OPEN, first[SHARED])


@inline
def _close(first: Ints, lane: Ints) -> None:
    # A guest signs in and then reads OPEN; the owner clears OPEN and then reads the guest count.
    # So either the guest sees the run closed, or the owner sees the guest.
    atomic_add(lane + OPEN, -first[SHARED])
    task, waits = first, 0
    while atomic_read(lane + GUESTS):
        waits = _wait(waits)
    for number in range(lane[SEAT_COUNT]):
        task[ENDING] = _leave_seat(task, _seat(lane, number))
        task = typed(task[FOLLOWER], np.int64)


@inline
def _take_seat(task: Ints, seat: Ints) -> None:
    bases, position = seat + BASES, task[RESUME]
    bases[TAPE_BASE], bases[ARENA_BASE] = task[TAPE], task[ARENA_START]
    for slot in range(task[ARRAY_COUNT]):
        bases[FIRST_ARRAY_BASE + slot] = _data(task[ARRAYS + slot])
    step = typed(task[FIRST_STEP], np.int64)
    while step[STEP_LAPS] and step[STEP_TURN] + step[STEP_LAPS] <= position >> TURN_SHIFT:
        step += STEP_WORDS
    seat[CLAIM], seat[STEP] = position, address(step)
    seat[FINISHED] = (position >> ITEM_BITS & MAX_ITEMS) + (position & MAX_ITEMS)
    seat[STATUS] = seat[LAYER_TIMES] = 0
    if task[TIMES]:
        seat[LAYER_TIMES], seat[MARK_NS] = _data(task[TIMES]), clock_ns()


@inline
def _leave_seat(task: Ints, seat: Ints) -> int:
    step = _step(seat)
    if not step[STEP_LAPS]:
        return FINISHED_RUN
    _charge(seat, step)
    task[RESUME] = seat[CLAIM]
    task[FAILED_STEP], task[FAILED_STATUS] = step[STEP_NUMBER], seat[STATUS]
    if seat[STATUS] == OVERLAPS:
        return OVERLAPPING_RUN
    return FAILED_RUN if seat[STATUS] else PAUSED_RUN


@inline
def _visit(host: Ints, lane: Ints) -> None:
    atomic_add(host + GUESTS, 1)
    start, waits, _party(lane)[KEEPER] = clock_ns(), 0, 0
    if atomic_read(host + OPEN):
        # A lone task's step of one item is left to the owner, whose cache holds its input.
        least_items = 2 if host[SEAT_COUNT] == 1 else 1
        while atomic_read(host + OPEN) and not atomic_read(lane + PAUSE):
            _give_way(lane)
            waits = 0 if _run_one_item(host, lane, least_items) else _wait(waits)
        atomic_add(host + ASSISTED_NS, clock_ns() - start)
    atomic_add(host + GUESTS, -1)


@inline
def _run_one_item(host: Ints, lane: Ints, least_items: int) -> bool:
    """False if no item is ready. An item that fails never completes, so no later step starts."""
    party, from_back = _party(lane), lane[INDEX] & 1
    seat = _seat(host, 0) if host[SEAT_COUNT] == 1 else _furthest_behind(host, from_back)
    claim = atomic_read(seat + CLAIM)
    step = _step(seat)
    item = _next_item(seat, claim, step, from_back)
    party[PARTY_SIZE], party[BACKWARDS] = 0, from_back
    if item < 0 or step[STEP_ITEMS] < least_items or not _take(party, seat, claim, step):
        return False
    for number in range(host[SEAT_COUNT] if step[STEP_JOINS] else 0):
        _invite(party, _seat(host, number), step[STEP_NUMBER], item)
    scratch = address(lane) + CONTROL_BYTES
    status = call_routine(step[STEP_KERNEL], party[MEMBERS], party[MEMBERS + 1], scratch, item)
    for number in range(party[PARTY_SIZE]):
        seat = typed(party[MEMBERS + 2 * number + 1] - 8 * BASES, np.int64)
        if not status:
            _complete(host, seat, item >> ITEM_BITS)
        elif compare_and_swap(seat + STATUS, 0, status):
            atomic_add(host + WALKING, -1)
    return True


@inline
def _furthest_behind(host: Ints, from_back: int) -> Ints:
    """Among the seats that have an item ready, and as seen from one end of their steps.

    A step that joins waits for seats that are on their way to it: one of those is given instead.
    """
    best = last = _seat(host, 0)
    least = least_number = FAR_AHEAD
    for number in range(host[SEAT_COUNT]):
        seat = _seat(host, number)
        claim = atomic_read(seat + CLAIM)
        step = _step(seat)
        if step[STEP_LAPS] and step[STEP_NUMBER] < least_number and not atomic_read(seat + STATUS):
            last, least_number = seat, step[STEP_NUMBER]
        item = _next_item(seat, claim, step, from_back)
        if item >= 0:
            taken = claim & MAX_ITEMS if from_back else item & MAX_ITEMS
            place = (step[STEP_NUMBER] << TURN_SHIFT) + (item & ~MAX_ITEMS)
            place += (taken << ITEM_BITS) // step[STEP_ITEMS]
            if place < least:
                best, least = seat, place
    return last if least >> TURN_SHIFT > least_number and _step(best)[STEP_JOINS] else best


@inline
def _next_item(seat: Ints, claim: int, step: Ints, from_back: int) -> int:
    """lap << ITEM_BITS | item, or -1. The claim must have been read before the step.

    STEP moves on before CLAIM does, so a step that is not the claim's own is a later one.
    """
    lap, items = (claim >> TURN_SHIFT) - step[STEP_TURN], step[STEP_ITEMS]
    front, back = claim >> ITEM_BITS & MAX_ITEMS, claim & MAX_ITEMS
    if not 0 <= lap < step[STEP_LAPS] or front + back == items or atomic_read(seat + STATUS):
        return -1
    return lap << ITEM_BITS | (items - 1 - back if from_back else front)


@inline
def _take(party: Ints, seat: Ints, claim: int, step: Ints) -> bool:
    taken = claim + (1 if party[BACKWARDS] else 1 << ITEM_BITS)
    if not compare_and_swap(seat + CLAIM, claim, taken):
        return False
    row = party + (MEMBERS + 2 * party[PARTY_SIZE])
    row[0], row[1] = seat[BASES + TAPE_BASE] + step[STEP_PARAMETERS], address(seat + BASES)
    party[PARTY_SIZE] += 1
    return True


@inline
def _invite(party: Ints, seat: Ints, step_number: int, item: int) -> None:
    while True:  # Another thread may be taking an item from the other end.
        claim = atomic_read(seat + CLAIM)
        step = _step(seat)
        is_there = _next_item(seat, claim, step, party[BACKWARDS]) == item
        is_there = is_there and step[STEP_NUMBER] == step_number and step[STEP_JOINS] != 0
        if not is_there or _take(party, seat, claim, step):
            return


@inline
def _complete(host: Ints, seat: Ints, lap: int) -> None:
    step = _step(seat)
    if atomic_add(seat + FINISHED, 1) == step[STEP_ITEMS] - 1:
        seat[FINISHED] = 0
        _charge(seat, step)
        if lap + 1 == step[STEP_LAPS]:
            atomic_write(seat + STEP, address(step + STEP_WORDS))
            if not step[STEP_WORDS + STEP_LAPS]:
                atomic_add(host + WALKING, -1)
        atomic_write(seat + CLAIM, step[STEP_TURN] + lap + 1 << TURN_SHIFT)


@inline
def _step(seat: Ints) -> Ints:
    return typed(atomic_read(seat + STEP), np.int64)


@inline
def _charge(seat: Ints, step: Ints) -> None:
    if seat[LAYER_TIMES]:
        now = clock_ns()
        typed(seat[LAYER_TIMES], np.int64)[step[STEP_LAYER]] += now - seat[MARK_NS]
        seat[MARK_NS] = now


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
