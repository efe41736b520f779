"""Which job is on which slot, and which workers sleep. The pool calls it with its lock held.

Ctrl-C can surface in a caller's thread after any call, in the middle of this bookkeeping. So what
must change together changes with no call in between, everything else can safely be done twice, and
`abandon` completes whatever was left half done.

A method that gives jobs gives those that it has ended. Its caller finishes them, without the lock.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from time import monotonic_ns

from manylane_workers.jobs import Cancelled, Job, Progress, QueueFull, State, TimedOut
from manylane_workers.policy import SLICE_NS, FairPolicy, Queue
from manylane_workers.slots import (
    BRIEF_NS,
    SHORT_NS,
    Slot,
    deserves_help,
    end_long_slices,
    make_way,
)

LONG_SLICE_NS = 100_000_000
"""The slice of a job without rivals. Each end of a slice waits for the GIL, but notices Ctrl-C."""


class Scheduler:
    def __init__(self, slots: Sequence[Slot]) -> None:
        self.slots = slots
        self.policy = FairPolicy(len(slots))
        self.recruitments = 0
        self._asleep = list(reversed(slots))
        self._choosing = 0
        """Workers that are about to look for a job. Each passes the call on if it leaves any."""
        self._brief: Queue | None = None
        """The queue of the brief job that a worker is on."""

    def is_idle(self) -> bool:
        return len(self._asleep) == len(self.slots)

    def lend(self, job: Job) -> Slot | None:
        """Starts a job on a sleeping worker's slot, for its caller to run, unless others wait."""
        policy = self.policy
        if not self._asleep or policy.ready or len(job.queue.started) >= policy.slots:
            return None
        slot = self._asleep[-1]
        del self._asleep[-1]
        slot.job, slot.borrowed = job, True
        policy.start(job)
        self._begin_slice(slot, job)
        return slot

    def resume(self, job: Job) -> None:
        if job.state is State.BLOCKED:
            self._put_back(job)
            self.dispatch()
        elif job.state is State.RUNNING:
            job.resumed = True

    def recruit(self, job: Job) -> None:
        job.parallel = True
        self.recruitments += 1
        self.call_all()
        for slot in self.slots:
            other = slot.job
            if other and other is not job and deserves_help(self.slots, self.policy, other.queue):
                slot.pause.value = 1

    def call_all(self) -> None:
        while self._asleep:
            self._call_worker()

    def end_assist(self, slot: Slot) -> None:
        slot.assisting = False
        self._choosing += 1

    def end_nap(self, slot: Slot) -> bool:
        """False if the worker has just been called, or its slot has been borrowed."""
        if slot not in self._asleep:
            return False
        self._asleep.remove(slot)
        self._choosing += 1
        return True

    def abandon(self, job: Job) -> Sequence[Job]:
        """Stops the calling thread's own job, wherever an interruption has left it."""
        for slot in self.slots:
            if slot.job is job and slot.borrowed:
                self._vacate(slot)
        if job.state is State.NEW:
            job.state = State.QUEUED
        if job.state is State.ENDED and job.ended_by == threading.get_ident():
            return () if job.is_open else self._end(job)
        return self.stop(job, Cancelled())

    def accept(self, job: Job) -> None:
        tenant = job.queue.tenant
        if not tenant.has_room():
            raise QueueFull
        tenant.pending.add(job)

    def enqueue(self, job: Job) -> None:
        job.state = State.QUEUED
        self.policy.add(job)
        self.dispatch()

    def _put_back(self, job: Job) -> None:
        job.state = State.QUEUED
        self.policy.put_back(job)

    def dispatch(self) -> None:
        """Sees to it that some slot turns to the next ready job, if one should."""
        ready = self.policy.ready
        if self._choosing or not ready:
            return
        if not self._asleep:
            queue = self.policy.next_queue()
            assert queue is not None
            make_way(self.slots, self.policy, queue)
        elif len(ready) > 1 or self._brief not in ready:
            self._call_worker()

    def _call_worker(self) -> None:
        slot = self._asleep[-1]
        del self._asleep[-1]
        self._choosing += 1
        slot.wake.release()

    def choose(self, slot: Slot, may_assist: bool) -> None:
        """Gives a worker a job, or else marks its slot as assisting or asleep."""
        self._choosing -= 1
        queue = self.policy.next_queue()
        if queue is None or (may_assist and deserves_help(self.slots, self.policy, queue)):
            if may_assist and self.wants_help():
                slot.assisting, slot.pause.value = True, 0
            else:
                self._asleep.append(slot)
        else:
            slot.job = job = self.policy.take(queue)
            for member in job.members:
                if member.state is State.QUEUED:
                    member.state, member.group = State.MERGED, job
            self._begin_slice(slot, job)
            if job.expected_ns < BRIEF_NS:
                self._brief = queue
        self.dispatch()

    def wants_help(self) -> bool:
        return any(slot.job is not None and slot.job.parallel for slot in self.slots)

    def _begin_slice(self, slot: Slot, job: Job) -> None:
        job.state, job.resumed, slot.pause.value = State.RUNNING, False, 0
        queue, ready = job.queue, self.policy.ready
        contested = len(ready) > (queue in ready)
        if not contested and len(self._asleep) + 1 < len(self.slots):
            for other in self.slots:
                if other.job is not None and other.job.queue is not queue:
                    contested = True
        if contested and job.started_ns:  # The rivalry has outlasted a slice.
            end_long_slices(self.slots, queue)
        slot.contested = contested
        # Others count on a short job being short, so find out soon if it is not.
        slot.slice_ns = SLICE_NS if contested or job.expected_ns < SHORT_NS else LONG_SLICE_NS

    def end_slice(self, slot: Slot, job: Job, progress: str) -> Sequence[Job]:
        ended: Sequence[Job] = ()
        if progress is Progress.FINISHED or job.error is not None:
            ended = self._end(job)
        elif progress is Progress.BLOCKED and not job.resumed:
            job.state = State.BLOCKED
        else:
            job.expected_ns = max(job.expected_ns, job.cpu_ns, SHORT_NS)
            if slot.borrowed and not self.policy.ready and not slot.pause.value:
                self.policy.start(job)
                self._begin_slice(slot, job)
                return ()
            self._put_back(job)
        self._vacate(slot)
        if self.policy.ready:
            self.dispatch()
        return ended

    def _vacate(self, slot: Slot) -> None:
        slot.job = None
        if slot.borrowed:
            slot.borrowed = False
            self._asleep.append(slot)
        else:
            self._choosing += 1
            self._brief = None

    def stop(self, job: Job, error: BaseException) -> Sequence[Job]:
        if job.state is State.ENDED:
            return ()
        if job.error is None:
            job.error = error
        if job.state is State.NEW:  # Its caller is about to submit it, and it ends then.
            return ()
        for slot in self.slots:
            if slot.job is job:
                slot.pause.value = 1
                return ()
        group, ended = job.group, self._end(job)
        if group is not None and all(member.state is State.ENDED for member in group.members):
            return [*ended, *self.stop(group, error)]
        return ended

    def _end(self, job: Job) -> Sequence[Job]:
        """Ends a job, and those that it was merged from."""
        job.ended_by = threading.get_ident()
        job.state, job.group = State.ENDED, None
        job.queue.tenant.pending.discard(job)
        self.policy.remove(job)
        if not job.members:
            return (job,)
        members = [member for member in job.members if member.state is State.MERGED]
        if job.error is None:
            for member in members:
                member.error = TimedOut() if monotonic_ns() >= member.deadline_ns else None
                self._end(member)
            return [job, *members]
        # One member may have caused the failure, so each gets a run of its own.
        for member in reversed(members):
            member.state, member.group, member.merge_key = State.QUEUED, None, None
            self.policy.put_first(member)
        return (job,)
