"""The pool in machine code: the rules of `manylane_workers`, with a mutex, a clock and bells.

A worker stays in here from one job to the next, and sleeps in here. Nobody holds the mutex while a
job runs, while a bell sounds, or while waiting for the GIL.
"""

import inspect
import sys

import numpy as np

from manylane.backends.cpu.vectors import address, inline, local, typed
from manylane.backends.cpu.vectors.entry import call_routine, routine
from manylane.backends.cpu.vectors.records import address_of, at
from manylane.backends.cpu.vectors.system import (
    acquire_lock,
    clock_ns,
    read_pipe,
    release_lock,
    spin,
    thread_clock_ns,
    write_pipe,
)
from manylane.executable.layout import (
    ARENA_START,
    ASSISTED_NS,
    ENDING,
    FAILED_RUN,
    FINISHED_RUN,
    FOLLOWER,
    OVERLAPPING_RUN,
)
from manylane_workers.rules.convoys import bill
from manylane_workers.rules.ledger import lend, mark, retire, take_back
from manylane_workers.rules.links import lead
from manylane_workers.rules.orders import (
    AWAKEN,
    CHARGE,
    CLOSE,
    COLLECT,
    EVICT,
    LEND,
    MARK,
    RECALL,
    RECRUIT,
    RESTORE,
    RETIRE,
    REWEIGH,
    RING,
    STOP,
    SUBMIT,
    TAKE_BACK,
    WATCH,
    WORK,
)
from manylane_workers.rules.policy import SLICE_NS, charge, reweigh
from manylane_workers.rules.scheduler import (
    SHORT_NS,
    borrow,
    choose,
    collect,
    end_slice,
    stop,
    submit,
)
from manylane_workers.rules.slots import BRIEF_NS, call_all, dispatch, recruit, ring
from manylane_workers.rules.state import (
    ASLEEP,
    ASSISTING,
    BLOCKED,
    BROKEN,
    ENDED,
    FINISHED,
    HISTORY_SLICES,
    MAX_STRETCHES,
    NO_ACCOUNT,
    NO_ARENA,
    NO_BELL,
    NO_BOARD,
    NO_JOB,
    NO_RESIDENCE,
    NO_SLOT,
    NO_TENANT,
    PAUSED,
    PROVIDED,
    QUEUED,
    Bell,
    Board,
    Slot,
    Tenant,
)

SPINS_BEFORE_SLEEPING = 100

for _rules in ("links", "policy", "ledger", "slots", "convoys", "scheduler"):
    for _, _rule in inspect.getmembers(sys.modules[f"manylane_workers.rules.{_rules}"]):
        if inspect.isfunction(_rule):
            inline(_rule)


@routine
def serve(order: int, board_address: int, subject: int, value: int) -> int:
    """`manylane_workers.rules.orders` says what each order does."""
    board = at(board_address, NO_BOARD)
    if order != WORK:
        if order == COLLECT and subject and not _hear(at(subject, NO_BELL)):
            subject = 0
        _lock(board)
        subject = _obey(board, order, subject, value)
        _unlock(board)
        if order >= SUBMIT or not subject or not at(subject, NO_SLOT).is_native:
            return subject
    return _work(board, at(subject, NO_SLOT), order != WORK or value == PROVIDED, value)


@inline
def _work(board: Board, slot: Slot, has_task: bool, progress: int) -> int:
    sleeps = not has_task and progress == AWAKEN
    if not (has_task or sleeps):
        slot.job.progress = progress
    while True:
        if has_task:
            _run_tasks(slot)
        elif sleeps and slot.bell.lock:
            acquire_lock(slot.bell.lock, 1)
        _lock(board)
        now, borrowed = _now(board), slot.borrower != 0
        if sleeps:
            slot.bell.rung = False
        if slot.job:
            _note_stretch(board, slot, now)
            end_slice(board, slot, now)
        leaves = borrowed or board.closed
        if not leaves:
            choose(board, slot, now)
        # Read now, since a slot that is asleep may be borrowed at once.
        job, state, has_task = slot.job, slot.state, bool(slot.job) and slot.is_native
        _unlock(board)
        sleeps = state == ASLEEP
        if leaves or (job and not has_task) or (sleeps and not slot.bell.lock):
            return address_of(job)
        if state == ASSISTING:
            call_routine(board.assist, address_of(slot.lane))


@inline
def _run_tasks(slot: Slot) -> None:
    """The thread's own clock takes a system call to read, which a brief job would notice."""
    job, lane, is_brief = slot.job, address_of(slot.lane), slot.job.expected_ns < BRIEF_NS
    while job:
        task = typed(job.task, np.int64)
        task[ARENA_START] = job.arena.start if job.arena else 0
        task[FOLLOWER] = job.follower.task if job.follower else 0
        job = job.follower
    job, start = slot.job, clock_ns() if is_brief else thread_clock_ns()
    call_routine(job.step, job.task, lane, slot.until_ns)
    spent = min(clock_ns() - start, SHORT_NS) if is_brief else thread_clock_ns() - start
    bill(slot, spent + typed(lane, np.int64)[ASSISTED_NS])
    while job:
        ending = typed(job.task, np.int64)[ENDING]
        if ending == OVERLAPPING_RUN:
            job.step = 0  # Python sees to it.
        job.progress = (
            FINISHED if ending == FINISHED_RUN else BROKEN if ending == FAILED_RUN else PAUSED
        )
        job = job.follower


@inline
def _note_stretch(board: Board, slot: Slot, now: int) -> None:
    job = slot.job
    if board.history:
        row = typed(board.history, np.int64) + 3 * (board.slices % HISTORY_SLICES)
        row[0], row[1], row[2] = address_of(job.queue.tenant), slot.began_ns, now
        board.slices += 1
    while job:
        if job.stretches and job.slices < MAX_STRETCHES and job.progress != BLOCKED:
            row = typed(job.stretches, np.int64) + 3 * job.slices
            row[0], row[1], row[2] = slot.index, slot.began_ns, now
            job.slices += 1
        job = job.follower


@inline
def _obey(board: Board, order: int, subject: int, value: int) -> int:
    job, now = at(subject, NO_JOB), _now(board)
    if order <= SUBMIT:
        slot = NO_SLOT
        if order != SUBMIT:
            slot = borrow(board, job, value, order, now)
        if not slot:
            submit(board, job)
        return address_of(slot)
    if order == COLLECT:
        if subject:
            at(subject, NO_BELL).rung = False
        return address_of(collect(board))
    if order == STOP:
        stop(board, job, value, now)
    elif order == RECRUIT:
        recruit(board, job)
    elif order == WATCH:
        job.bell = at(value, NO_BELL)
        return int(job.state == ENDED)
    elif order == RING:
        ring(board, at(subject, NO_BELL))
    elif order == CHARGE:
        return int(_charge(board, at(subject, NO_TENANT), value))
    elif order == REWEIGH:
        reweigh(board.policy, at(subject, NO_TENANT), at(value, NO_TENANT).stride)
    elif order == LEND and job.state != ENDED:
        return address_of(lend(board.ledger, job, at(value, NO_ARENA), now))
    elif order == TAKE_BACK:
        take_back(board.ledger, job, now)
    elif order == RETIRE:
        return int(retire(board.ledger, at(subject, NO_ARENA)))
    elif order == MARK:
        mark(at(subject, NO_ACCOUNT), now)
    elif order == EVICT and not at(subject, NO_RESIDENCE).pins:
        at(subject, NO_RESIDENCE).resident = False
        return 1
    elif order == RESTORE:
        at(subject, NO_RESIDENCE).resident = True
    elif order == RECALL and job.state == QUEUED and not job.is_started:
        job.step = 0
        return 1
    elif order == CLOSE:
        board.closed = True
        call_all(board)
    return 0


@inline
def _charge(board: Board, tenant: Tenant, cpu_ns: int) -> bool:
    contested = board.policy.ready_queues > tenant.ready_queues
    charge(board.policy, tenant, cpu_ns, contested)
    return contested and lead(tenant, board.policy.first) > -SLICE_NS * tenant.stride


@inline
def _now(board: Board) -> int:
    """The ledger tells events apart by their times, and Arm's clock may tick only every 40 ns."""
    board.latest_ns = max(clock_ns(), board.latest_ns + 1)
    return board.latest_ns


@inline
def _lock(board: Board) -> None:
    spins = 0
    while not acquire_lock(board.mutex, int(spins >= SPINS_BEFORE_SLEEPING)):
        spin()
        spins += 1


@inline
def _unlock(board: Board) -> None:
    dispatch(board)
    bell, board.ringing = board.ringing, NO_BELL
    release_lock(board.mutex)
    while bell:
        following = bell.next  # Once it has sounded, it may be heard and rung again.
        if bell.lock:
            release_lock(bell.lock)
        else:
            write_pipe(bell.write_end, address_of(bell), 1)
        bell = following


@inline
def _hear(bell: Bell) -> bool:
    return bell.lock != 0 or read_pipe(bell.read_end, address(local(0, 1)), 1) > 0
