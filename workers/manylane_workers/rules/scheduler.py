"""A job's life: queued, on a slot, paused, waiting for memory, ended.

After any of these, `slots.dispatch` is due, and then the bells in `board.ringing`.
"""

from __future__ import annotations

from manylane_workers.rules.convoys import gather, put_in_front
from manylane_workers.rules.ledger import SMALL_BYTES, needs_no_python, take_back
from manylane_workers.rules.orders import BORROW, JUMP
from manylane_workers.rules.policy import add, charge, next_job, next_queue, remove, reserve, start
from manylane_workers.rules.slots import (
    deserves_help,
    end_long_slices,
    give_way,
    is_contested,
    is_sharing,
    may_jump,
    recruit,
    ring,
)
from manylane_workers.rules.state import (
    ASLEEP,
    ASSISTING,
    BLOCKED,
    BROKEN,
    BUSY,
    CALLED,
    ENDED,
    FAILED,
    FINISHED,
    NEW,
    NO_JOB,
    NO_SLOT,
    RUNNING,
    TIMED_OUT,
    WAITING,
    Board,
    Job,
    Slot,
)

LONG_SLICE_NS = 100_000_000
"""The slice of a job without rivals. A caller that runs its own job notices Ctrl-C after it."""
SHORT_NS = 400_000
TIMES_TO_GIVE_WAY = 4
LATE_NS, BUSY_NS = 100_000, 5_000_000
"""A loop that has not heard its bell for longer than the second has other things to do."""


def submit(board: Board, job: Job) -> None:
    """Queues a new job, or lets one that waits for memory try again. It may be called twice."""
    if job.state == NEW or job.state == WAITING:
        add(board.policy, job)
    elif job.state == RUNNING:  # It may be about to wait for what has just come.
        job.resumed = True


def borrow(board: Board, job: Job, borrower: int, order: int, now_ns: int) -> Slot:
    """Starts a new job on a slot for its caller to run, if that keeps nobody waiting."""
    slot, policy = board.asleep, board.policy
    if job.state != NEW or now_ns >= job.deadline_ns:
        return NO_SLOT
    if may_jump(board, job):
        slot = board.spare
    elif order == JUMP or not slot or policy.ready_queues or job.queue.started >= policy.slots:
        return NO_SLOT
    slot.is_native = needs_no_python(board.ledger, job, now_ns)
    if not slot.is_native and (order != BORROW or slot is board.spare):
        return NO_SLOT
    if slot is not board.spare:
        board.asleep = slot.next_asleep
    slot.borrower = borrower
    put_in_front(slot, job)
    _begin_slice(board, slot, now_ns)
    return slot


def choose(board: Board, slot: Slot, now_ns: int) -> None:
    """Gives a worker's slot a job, or else leaves it assisting or asleep."""
    board.called -= slot.state == CALLED
    found_nothing = slot.state == ASSISTING and slot.recruitments == board.recruitments
    wants_help = is_sharing(board, found_nothing)
    queue = next_queue(board.policy)
    while queue and now_ns >= next_job(queue).deadline_ns:
        stop(board, next_job(queue), TIMED_OUT, now_ns)
        queue = next_queue(board.policy)
    if queue and not (wants_help and deserves_help(board, queue)):
        job = next_job(queue)
        if board.ringing and queue is not slot.last_queue and job.expected_ns >= SHORT_NS:
            give_way(board, TIMES_TO_GIVE_WAY)  # to the caller of the job that went ahead
        slot.is_native = needs_no_python(board.ledger, job, now_ns)
        put_in_front(slot, job)
        if slot.is_native and job.route:
            gather(board, slot, now_ns)
        _begin_slice(board, slot, now_ns)
    elif wants_help or slot.lingers:
        slot.state, slot.recruitments, slot.lane.pause = ASSISTING, board.recruitments, 0
        slot.lingers = False
    else:
        _put_to_sleep(board, slot)


def end_slice(board: Board, slot: Slot, now_ns: int) -> None:
    """Each of the slot's jobs has been given its `progress`."""
    slot.last_queue, slot.lingers = slot.job.queue, slot.job.crowded
    while slot.job:
        job = slot.job
        slot.job, job.follower = job.follower, NO_JOB
        _settle(board, slot, job, now_ns)
    if slot.borrower:
        slot.borrower = 0
        if slot is not board.spare:
            _put_to_sleep(board, slot)


def stop(board: Board, job: Job, verdict: int, now_ns: int) -> None:
    """Ends a job: at once, or at its next pause if it is running. The first verdict stands."""
    if job.state != ENDED:
        job.verdict = job.verdict or verdict
        if job.state == RUNNING:
            job.slot.lane.pause = 1
        else:
            _end(board, job, True, now_ns)


def collect(board: Board) -> Job:
    """Hands the ended jobs to Python, and gives the first that it has not finished."""
    last = board.collected
    while last and last.next:
        last = last.next
    if last:
        last.next = board.ended
    else:
        board.collected = board.ended
    board.ended = NO_JOB
    return board.collected


def _begin_slice(board: Board, slot: Slot, now_ns: int) -> None:
    leader, job, is_mixed = slot.job, slot.job, False
    board.last_route -= 1
    while job:
        start(board.policy, job)
        job.state, job.slot, job.resumed = RUNNING, slot, False
        job.route = job.route and board.last_route  # A newcomer would be at other weights.
        job.company = max(job.company, slot.members)
        is_mixed |= job.queue is not leader.queue
        job = job.follower
    slot.state, slot.began_ns, slot.lane.pause = BUSY, now_ns, 0
    slot.contested = is_mixed or is_contested(board, leader.queue)
    if slot.contested and leader.started_ns:  # The rivalry has outlasted a slice.
        end_long_slices(board, leader.queue)
    # Others count on a short job being short, so find out soon if it is not.
    is_short = slot.contested or leader.expected_ns < SHORT_NS
    length_ns = board.slice_ns if is_short else board.long_slice_ns
    slot.until_ns = min(now_ns + length_ns, slot.until_ns)
    if leader.parallel and slot.is_native:
        recruit(board, leader)


def _settle(board: Board, slot: Slot, job: Job, now_ns: int) -> None:
    cpu_ns, job.unbilled_ns = job.unbilled_ns, 0
    job.cpu_ns += cpu_ns
    charge(board.policy, job.queue.tenant, cpu_ns, slot.contested)
    reserve(job.queue, cpu_ns)
    if job.progress != BLOCKED:
        job.started_ns = job.started_ns or slot.began_ns
        job.active_ns += now_ns - slot.began_ns
    if not job.verdict and job.progress == BROKEN:
        job.verdict = FAILED
    elif not job.verdict and now_ns >= job.deadline_ns:
        job.verdict = TIMED_OUT
    if job.progress == FINISHED or job.verdict:
        _end(board, job, not slot.borrower, now_ns)
    elif job.progress == BLOCKED and not job.resumed:
        job.state = WAITING
    else:
        job.expected_ns = max(job.expected_ns, job.cpu_ns, SHORT_NS)
        add(board.policy, job)


def _put_to_sleep(board: Board, slot: Slot) -> None:
    slot.state, slot.next_asleep, board.asleep = ASLEEP, board.asleep, slot


def _end(board: Board, job: Job, rings: bool, now_ns: int) -> None:
    remove(board.policy, job)
    if job.extra_lent <= SMALL_BYTES or not job.account.strict:
        take_back(board.ledger, job, now_ns)  # Or else its results count until it is finished.
    job.state, job.ended_ns, job.next = ENDED, now_ns, NO_JOB
    if board.ended:
        board.last_ended.next = job
    else:
        board.ended = job
    board.last_ended = job
    if rings and job.bell and not job.bell.rung:
        job.bell.rung_ns = now_ns
        ring(board, job.bell)
    elif rings and job.bell and not board.asleep and LATE_NS < now_ns - job.bell.rung_ns < BUSY_NS:
        give_way(board, 1)  # Its loop may be waiting for a core.
