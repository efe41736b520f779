"""Which slots to wake or to disturb, and which should help another."""

from __future__ import annotations

from manylane_workers.rules.policy import comes_before, next_queue, outranks
from manylane_workers.rules.state import ASSISTING, CALLED, NO_SLOT, Bell, Board, Job, Queue

BRIEF_NS = 40_000
"""A shorter job takes about as long as waking a thread does."""
BRIEF_BACKLOG_NS = 400_000
"""How much may wait for a worker that is on brief jobs. Another would take their callers' core."""
JUMP_NS = 600_000
"""An event loop can be kept so long without its timers being late by a millisecond."""
WORTH_HELP_NS = 1_000_000
"""A shorter job gets help from idle slots only: it would end before a switch had paid off."""


def dispatch(board: Board) -> None:
    """Sees to it that some slot turns to the next ready job, if one should."""
    if board.called or not board.policy.ready_queues:
        return
    slot, assisting, brief = board.slots, NO_SLOT, 0
    while slot:
        if slot.state == ASSISTING:
            assisting = slot
        elif slot.job and slot.job.expected_ns < BRIEF_NS and not slot.borrower:
            brief += 1
        slot = slot.next
    if board.policy.backlog_ns < brief * BRIEF_BACKLOG_NS:
        return
    queue = next_queue(board.policy)
    if assisting and not deserves_help(board, queue):
        assisting.state, assisting.lane.pause = CALLED, 1
        board.called += 1
    elif board.asleep:
        _call_sleeper(board)
    else:
        _make_way(board, queue)


def recruit(board: Board, job: Job) -> None:
    """Gets help for a job that is running."""
    board.recruitments += 1
    call_all(board)
    slot = board.slots
    while slot:
        if slot.job and slot.job is not job and deserves_help(board, slot.job.queue):
            slot.lane.pause = 1
        slot = slot.next


def call_all(board: Board) -> None:
    while board.asleep:
        _call_sleeper(board)


def deserves_help(board: Board, rival: Queue) -> bool:
    """Whether a running job has a better claim than `rival` to one more slot.

    This is how a tenant with a single request in flight can have a share of more than one core.
    """
    slot = board.slots
    while slot:
        job = slot.job
        if (
            job
            and job.parallel
            and slot.contested  # Otherwise its tenant has used time that is not charged yet.
            and job.expected_ns >= WORTH_HELP_NS
            and job.queue.tenant is not rival.tenant
            and outranks(job.queue, rival)
        ):
            return True
        slot = slot.next
    return False


def may_jump(board: Board, job: Job) -> bool:
    """Whether a job would be the very next to interrupt machine code, and is soon done.

    Its caller has a core at this moment, so it is quicker to run it there than to hand it over.
    """
    queue, rival = job.queue, next_queue(board.policy)
    if job.expected_ns >= JUMP_NS or job.stretches or queue.is_ready or queue.started:
        return False
    if board.asleep or board.spare.borrower or (rival and not comes_before(queue, rival)):
        return False
    slot, interrupts = board.slots, False
    while slot:
        if slot.job and not slot.is_native:
            return False
        interrupts |= bool(slot.job) and outranks(queue, slot.job.queue)
        slot = slot.next
    return interrupts


def is_sharing(board: Board, natively: bool) -> bool:
    """Whether a job that others can join is running."""
    slot = board.slots
    while slot and not (slot.job and slot.job.parallel and (slot.is_native or not natively)):
        slot = slot.next
    return bool(slot)


def is_contested(board: Board, queue: Queue) -> bool:
    slot = board.slots
    while slot and not (slot.job and slot.job.queue is not queue):
        slot = slot.next
    return bool(slot) or board.policy.ready_queues > queue.is_ready


def end_long_slices(board: Board, rival: Queue) -> None:
    """Makes jobs that believe they have no rival report their time and ask the policy again."""
    slot = board.slots
    while slot:
        if slot.job and not slot.contested and slot.job.queue is not rival:
            slot.lane.pause = 1
        slot = slot.next


def give_way(board: Board, times: int) -> None:
    """With all cores busy, Linux may leave a woken thread waiting for milliseconds, on any."""
    slot = board.slots
    while slot:
        slot.lane.give_way = times
        slot = slot.next


def ring(board: Board, bell: Bell) -> None:
    if not bell.rung:
        bell.rung, bell.next, board.ringing = True, board.ringing, bell


def _call_sleeper(board: Board) -> None:
    slot = board.asleep
    slot.state, board.asleep = CALLED, slot.next_asleep
    board.called += 1
    ring(board, slot.bell)


def _make_way(board: Board, queue: Queue) -> None:
    """Pauses two slots, because one may be in a stretch that cannot pause."""
    slot, last, second_last = board.slots, NO_SLOT, NO_SLOT
    while slot:
        if slot.job and outranks(queue, slot.job.queue):
            if not last or comes_before(last.job.queue, slot.job.queue):
                last, second_last = slot, last
            elif not second_last or comes_before(second_last.job.queue, slot.job.queue):
                second_last = slot
        slot = slot.next
    if last:
        last.lane.pause = 1
    else:
        end_long_slices(board, queue)
    if second_last:
        second_last.lane.pause = 1
