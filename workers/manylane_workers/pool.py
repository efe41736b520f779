"""The pool: a fixed number of slots, on which workers and callers advance jobs.

Guarantees:

- At most one thread works on a slot, and at most one advances a job. A caller may work on one
  more, the spare, for less than a millisecond, in place of interrupting a worker.
- A job that was accepted ends exactly once, is then finished, and is then over. `run` and
  `run_blocking` never return or raise before that.
- No slot sleeps while a job is ready, except that a short backlog of brief jobs has one worker.
- An idle pool uses no CPU.

The rules run as machine code, under a mutex of their own, so a worker takes the GIL only for a job
that needs Python. Jobs that have ended wait in one list. Whoever wakes for one of them finishes
them all, with `lock`, which guards all that Python keeps.

Ctrl-C can surface in a caller's thread after any call. So what must change together changes with no
call in between, and everything else can safely be done twice. On those threads a loop is never
directly inside `with lock`, whose exit Python 3.13.0 can skip if Ctrl-C comes at the loop's end.
"""

from __future__ import annotations

import asyncio
import ctypes
import os
import sys
import threading
from collections.abc import Callable, Sequence
from ctypes import addressof
from time import thread_time_ns
from typing import Any

from manylane_workers.bells import LockBell, PipeBell, new_lock
from manylane_workers.jobs import Job, Tenant
from manylane_workers.mailboxes import AsyncioMailbox, Mailbox, TrioMailbox
from manylane_workers.rules import orders, state
from manylane_workers.rules.orders import BORROW, BORROW_NATIVELY, COLLECT, JUMP, SUBMIT, WORK
from manylane_workers.rules.policy import SLICE_NS
from manylane_workers.rules.scheduler import LONG_SLICE_NS
from manylane_workers.rules.slots import BRIEF_NS
from manylane_workers.rules.state import (
    BROKEN,
    ENDED,
    FAILED,
    NEW,
    PAUSED,
    PROVIDED,
    STOPPED,
    TIMED_OUT,
)
from manylane_workers.waiting import Latch, checkpoint, through_cancellation, trio_token

_SERVE = [ctypes.c_int64] * 5


class Deadlock(Exception):
    """Every slot would be waiting for a job that needs one."""


def _unpowered(order: int, board: int, subject: int, value: int) -> int:
    return 0


def _finish_again(job: Job, error: Exception) -> Exception | None:
    """An error that recurs is the job's. Any other was a signal handler's, and is given back."""
    try:
        job.finish()
    except Exception:
        job.error = error
        return None
    return error


class Pool:
    """Some thread must call `work` for each slot. They begin when `power` has been called."""

    def __init__(self, slots: int, total: state.Account) -> None:
        self.lock: Any = threading.RLock()
        self.jobs: dict[int, Job] = {}
        """Those that were accepted and are not over, by address."""
        self.powered = Latch()
        self.board = board = state.Board(slice_ns=SLICE_NS, long_slice_ns=LONG_SLICE_NS)
        board.policy, board.ledger = state.Policy(slots), state.Ledger()
        board.policy.floor, board.ledger.total = state.Tenant(), total
        self._board = addressof(board)
        self._slots = [state.Slot(index) for index in range(slots)]
        self._lanes: Sequence[Any] = ()
        self._quickly: Callable[[int, int, int, int], int] = _unpowered
        self._slowly = self._quickly
        """The same, but it lets go of the GIL."""
        self._unsent: dict[Job, int] = {}
        """Jobs that are not yet left to the workers, and the threads that are about to do it."""
        self._advancing: list[int | None] = [None] * slots
        """For each slot, the thread that is in its job's `advance`."""
        self._nested: set[Job] = set()
        self._mailboxes: dict[int, Mailbox] = {}
        # A bell may sound after its job is over, so none is dropped while there are workers.
        self._bell_kind: type[LockBell | PipeBell] = LockBell
        self._bells: list[LockBell | PipeBell] = []
        self._spare_bells: list[LockBell | PipeBell] = []
        self._spare_pipes: list[PipeBell] = []

    def power(self, serve: int, assist: int, lanes: Sequence[Any], is_green: bool) -> None:
        """Gives it its machine code, and objects with the `address` of a `Lane`.

        There is one for each slot, and one more that the others do not assist.
        """
        board = self.board
        self._lanes, self._bell_kind = lanes, PipeBell if is_green else LockBell
        board.mutex, board.assist, board.slots = new_lock(), assist, state.NO_SLOT
        board.spare = state.Slot()
        board.spare.lane = state.Lane.from_address(lanes[-1].address)
        for slot, lane in zip(self._slots[::-1], lanes[-2::-1], strict=True):
            slot.lane, slot.bell = state.Lane.from_address(lane.address), self._bell_kind()
            slot.next = slot.next_asleep = board.slots
            board.slots = board.asleep = slot
        self._slowly = ctypes.CFUNCTYPE(*_SERVE)(serve)
        self._quickly = ctypes.PYFUNCTYPE(*_SERVE)(serve)
        self.powered.open()

    def order(self, order: int, subject: ctypes.Structure, value: int = 0) -> int:
        """Gives the machine code one of the `orders` that take no time."""
        return self._quickly(order, self._board, addressof(subject), value)

    def accept(self, job: Job, pending: dict[Job, None]) -> None:
        """With `lock`. The caller must then `run` the job, `submit` it, or `give_up` on it."""
        address, thread = addressof(job), threading.get_ident()
        job.address, job.pending, job.is_over = address, pending, False
        job.outbox = job.waiter = None
        self.jobs[address], self._unsent[job], pending[job] = job, thread, None

    async def run(self, job: Job) -> None:
        """Has the job run. If cancelled, it stops the job and waits until it has stopped."""
        home = ("trio" in sys.modules and trio_token()) or asyncio.get_running_loop()
        mailbox = self._mailboxes.get(id(home))
        if mailbox is None or mailbox.home() is not home:
            mailbox = self._open_mailbox(home)
        try:
            job.bell_address, job.outbox = mailbox.bell_address, mailbox.over
            if job.is_held:
                job.watched()
            elif len(self.jobs) > 1 or mailbox.over:
                job.crowded = True
                order = SUBMIT if mailbox.over or mailbox.has_run else JUMP
                self._quickly(order, self._board, job.address, -1)
            else:  # The loop would spend as long on handing a lone brief job over as on doing it.
                order = BORROW_NATIVELY if job.expected_ns < BRIEF_NS else SUBMIT
                self._quickly(order, self._board, job.address, -1)
            self._unsent.pop(job, None)
            if job.state == ENDED:
                mailbox.has_run = True
                await checkpoint()
                mailbox.deliver()
            else:
                await mailbox.wait(job, job.seconds_left())
            if job.is_over:
                return
            self.order(orders.STOP, job, TIMED_OUT)
        except BaseException as error:
            self.order(orders.STOP, job, STOPPED)
            if not isinstance(error, GeneratorExit):  # A task that is destroyed may not wait.
                await self._wait_until_over(job, mailbox)
            raise
        await self._wait_until_over(job, mailbox)

    def run_blocking(self, job: Job) -> None:
        """Runs a slice of the job on this thread if a slot is to spare, and waits for the rest."""
        thread = threading.get_ident()
        try:
            if thread in self._advancing or (len(self._unsent) > 1 and self._borrows(thread)):
                job.is_nested = True
            if not job.is_held:
                serve = self._quickly if job.expected_ns < BRIEF_NS else self._slowly
                order = BORROW if job.may_borrow else SUBMIT
                if serve(order, self._board, job.address, job.address):
                    self._return_slot(job, advance=True)
            self._unsent.pop(job, None)
            if job.state == ENDED:
                self.collect()
            elif not self._wait_blocking(job, job.seconds_left):
                self.order(orders.STOP, job, TIMED_OUT)
                self._wait_blocking(job, lambda: None)
        except BaseException:
            self.order(orders.STOP, job, STOPPED)
            self._return_slot(job, advance=False)
            self._wait_blocking(job, lambda: None)
            raise

    def submit(self, job: Job) -> None:
        """For a job that nobody runs, that was held, or that waits for memory."""
        self.order(SUBMIT, job)
        self._unsent.pop(job, None)

    def stop(self, job: Job, error: BaseException | None, verdict: int = FAILED) -> None:
        """Ends a job: at once, or at its next pause if it is running."""
        with self.lock:
            if job.state != ENDED:
                job.error = job.error or error
                self.order(orders.STOP, job, verdict)

    def give_up(self, job: Job, error: BaseException) -> bool:
        """Ends a job whose caller has met `error`. True if that came before it was sent."""
        if addressof(job) not in self.jobs:
            return False
        if job not in self._unsent or job.state != NEW:
            self.order(orders.STOP, job, STOPPED)
            return False
        self.stop(job, error)
        self.collect()
        return True

    def collect(self, heard_bell: int = 0) -> None:
        """Finishes the jobs that have ended."""
        with self.lock:
            interruption = self._finish_from(self._quickly(COLLECT, self._board, heard_bell, 0))
        if interruption:
            raise interruption

    def is_interrupting(self) -> bool:
        """Whether the caller is a signal handler or a callback, inside work that others await."""
        thread = threading.get_ident()
        return (
            self.lock._is_owned()
            or thread in self._advancing
            or self._borrows(thread)
            or any(job.state == NEW for job, by in self._unsent.copy().items() if by == thread)
        )

    def under_way(self) -> list[tuple[int, int]]:
        """The tenant's address and the start of each slice that is running. With `lock`."""
        jobs = [(self.jobs.get(slot.job_address), slot.began_ns) for slot in self._slots]
        queues = [(state.Queue.from_address(job.queue_address), at) for job, at in jobs if job]
        return [(queue.tenant_address, began_ns) for queue, began_ns in queues]

    def charge(self, tenant: Tenant, cpu_ns: int) -> bool:
        """Counts time spent outside the slots. True if the tenant is ahead of one that waits."""
        if not self.powered.is_open:
            tenant.cpu_ns += cpu_ns
        return bool(self.order(orders.CHARGE, tenant, cpu_ns))

    def set_weight(self, tenant: Tenant, weight: float) -> None:
        """With `lock`."""
        like = state.Tenant(stride=1 / weight)
        self.order(orders.REWEIGH, tenant, addressof(like))
        tenant.weight, tenant.stride = weight, like.stride

    def work(self, index: int) -> None:
        """The life of a slot's resident worker."""
        self.powered.wait_blocking()
        slot, progress = self._slots[index], orders.AWAKEN
        while self._lanes and (progress != orders.AWAKEN or not self.board.closed):
            if progress == orders.AWAKEN and isinstance(slot.bell, PipeBell):
                slot.bell.wait(None)
                os.read(slot.bell.read_end, 1)
            if address := self._slowly(WORK, self._board, addressof(slot), progress):
                progress = self._advance(slot, self.jobs[address])
            else:
                progress = orders.AWAKEN

    def close(self) -> None:
        """Makes `work` return. All jobs must be over."""
        self.order(orders.CLOSE, self.board)
        self.powered.open()

    def release(self) -> None:
        """Lets go of the event loops and the pipes, once `work` has returned everywhere."""
        with self.lock:
            for mailbox in self._mailboxes.values():
                mailbox.is_closing = True
                self.order(orders.RING, mailbox.bell)
            self._mailboxes, self._spare_pipes, self._spare_bells, self._bells = {}, [], [], []

    def disown(self) -> None:
        """In a forked child, where the threads that may have held its locks do not exist."""
        self._quickly = self._slowly = _unpowered
        self.lock = threading.RLock()

    def _finish_from(self, address: int) -> Exception | None:
        board, jobs, interruption = self.board, self.jobs, None
        while address:
            job = jobs[address]
            try:
                job.finish()
            except Exception as error:
                interruption = _finish_again(job, error)
            if job in self._unsent:
                del self._unsent[job]
            del jobs[address], job.pending[job]
            board.collected_address = address = job.next_address
            job.is_over = True
            if job.outbox is not None:
                job.outbox.append(job)
        return interruption

    def _advance(self, slot: state.Slot, job: Job) -> int:
        start_ns = thread_time_ns()
        try:
            self._advancing[slot.index] = threading.get_ident()
            return job.advance(self._lanes[slot.index], slot.until_ns, slot.borrower != 0)
        except BaseException as error:
            job.error = error
            return BROKEN
        finally:
            self._advancing[slot.index] = None
            spent_ns = thread_time_ns() - start_ns
            job.unbilled_ns += spent_ns

    def _borrows(self, thread: int) -> bool:
        jobs = [self.jobs.get(slot.borrower) for slot in self._slots]
        return any(self._unsent.get(job) == thread for job in jobs if job)

    def _return_slot(self, job: Job, advance: bool) -> None:
        for slot in [slot for slot in self._slots if slot.borrower == job.address]:
            progress = self._advance(slot, job) if advance else PAUSED
            serve = self._slowly if progress == PROVIDED else self._quickly
            serve(WORK, self._board, addressof(slot), progress)

    def _wait_blocking(self, job: Job, seconds_left: Callable[[], float | None]) -> bool:
        """Says whether the job is over. If it is interrupted, its bell is never used again."""
        with self.lock:
            bell = self._spare_bells.pop() if self._spare_bells else self._new_bell()
        try:
            if job.is_nested:
                self._nested.add(job)
                if len(self._nested) >= len(self._slots):
                    self.stop(job, Deadlock())
            if self.order(orders.WATCH, job, bell.address):
                self.collect()
            elif job.is_held:
                job.watched()
            while not job.is_over and ((seconds := seconds_left()) is None or seconds > 0):
                if bell.wait(seconds):
                    self.collect(bell.address)
        finally:
            self._nested.discard(job)
        self._spare_bells.append(bell)
        return job.is_over

    def _new_bell(self) -> LockBell | PipeBell:
        self._bells.append(self._bell_kind())
        return self._bells[-1]

    async def _wait_until_over(self, job: Job, mailbox: Mailbox) -> None:
        mailbox.deliver()
        if not job.is_over:
            await through_cancellation(lambda: job.is_over, lambda: mailbox.wait(job, None))

    def _open_mailbox(self, home: object) -> Mailbox:
        with self.lock:
            self._drop_abandoned_mailboxes()
            bell = self._spare_pipes.pop() if self._spare_pipes else PipeBell()
            kind = TrioMailbox if trio_token() else AsyncioMailbox
            mailbox = self._mailboxes[id(home)] = kind(home, bell, self.collect)
            return mailbox

    def _drop_abandoned_mailboxes(self) -> None:
        for key, old in [*self._mailboxes.items()]:
            if old.is_abandoned():
                self._spare_pipes.append(self._mailboxes.pop(key).bell)
