"""The pool: a fixed number of slots, on which workers and blocking callers advance jobs.

Guarantees:

- At most one thread works on a slot, and at most one advances a job.
- A job that was accepted ends exactly once. Its latch opens after its `finish`, and from then on
  the pool does not touch it. `run` and `run_blocking` never return or raise before that.
- No slot sleeps while a job is ready, except that brief jobs of one queue share one worker.
- An idle pool uses no CPU.

One lock guards all state. It is never held while a job advances or finishes, or anyone waits.

Ctrl-C can surface in a blocking caller after any call, in the middle of this bookkeeping. So what
must change together changes with no call in between, everything else can safely be done twice, and
`_abandon` completes whatever was left half done.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from time import monotonic_ns, thread_time_ns

from manylane_workers.jobs import Cancelled, Job, Progress, QueueFull, State, TimedOut
from manylane_workers.policy import SLICE_NS, FairPolicy, Queue
from manylane_workers.slots import SHORT_NS, Lane, Slot, deserves_help, end_long_slices, make_way

LONG_SLICE_NS = 100_000_000
"""The slice of a job without rivals. Each end of a slice waits for the GIL, but notices Ctrl-C."""
BRIEF_NS = 40_000
"""Shorter jobs are mostly Python, so that a second worker would only fight for the GIL."""
NAP_SECONDS = 0.001

_this_thread = threading.local()


class Pool:
    """Some thread must call `work` for each of `slots`."""

    def __init__(self, lanes: Sequence[Lane]) -> None:
        self.slots = [Slot(index, lane) for index, lane in enumerate(lanes)]
        self._policy = FairPolicy(len(lanes))
        self._lock = threading.Lock()
        self._asleep = self.slots[::-1]
        self._choosing = 0
        """Workers that are about to look for a job. Each passes the call on if it leaves any."""
        self._brief: Queue | None = None
        """The queue of the brief job that a worker is on."""
        self._recruitments = 0
        self._closed = False

    async def run(self, job: Job) -> None:
        """Has a worker run the job. If cancelled, it stops the job and waits until it has."""
        with self._lock:
            self._accept(job)
            self._enqueue(job)
        try:
            if await job.wait(job.seconds_left()):
                return
            self.cancel(job, TimedOut())
        except GeneratorExit:  # The task is being destroyed, and may not wait.
            self.cancel(job, Cancelled())
            raise
        except BaseException:
            self.cancel(job, Cancelled())
            await job.wait_through_cancellation()
            raise
        await job.wait_through_cancellation()

    def run_blocking(self, job: Job) -> None:
        """Runs the job on this thread while a slot is to spare, and else waits for a worker."""
        try:
            slot = None
            with self._lock:
                self._accept(job)
                policy = self._policy
                if self._asleep and not policy.ready and len(job.queue.started) < policy.slots:
                    slot = self._asleep[-1]
                    del self._asleep[-1]
                    slot.job, slot.borrowed = job, True
                    policy.start(job)
                    self._begin_slice(slot, job)
                else:
                    self._enqueue(job)
            while slot is not None and slot.job is job:
                if self._advance(slot, job):
                    job.open()
            if not job.is_open and not job.wait_blocking(job.seconds_left()):
                self.cancel(job, TimedOut())
                job.wait_blocking()
        except QueueFull:
            raise
        except BaseException:
            self._abandon(job)
            raise

    def cancel(self, job: Job, error: BaseException) -> None:
        """Ends a job with `error`: at once, or at its next pause if it is running."""
        with self._lock:
            ended = self._stop(job, error)
            self._dispatch()
        _finish(ended)

    def resume(self, job: Job) -> None:
        """Lets a blocked job try again. The call may come before its `advance` has returned."""
        with self._lock:
            if job.state is State.BLOCKED:
                self._put_back(job)
                self._dispatch()
            elif job.state is State.RUNNING:
                job.resumed = True

    def recruit(self, job: Job) -> None:
        """Called from `advance` by a job that other slots could speed up."""
        with self._lock:
            job.parallel = True
            self._recruitments += 1
            while self._asleep:
                self._call_worker()
            for slot in self.slots:
                other = slot.job
                if (
                    other
                    and other is not job
                    and deserves_help(self.slots, self._policy, other.queue)
                ):
                    slot.pause.value = 1

    def close(self) -> None:
        """Makes `work` return. All jobs must have ended."""
        with self._lock:
            self._closed = True
            while self._asleep:
                self._call_worker()

    def work(self, slot: Slot) -> None:
        """The life of a slot's resident worker."""
        slot.wake.acquire()
        may_assist = True
        while True:
            with self._lock:
                if self._closed:
                    break
                self._choose(slot, may_assist)
                job, recruitments = slot.job, self._recruitments
                nap = not may_assist and self._wants_help()
            if slot.finished and not slot.may_hold_back(job):
                slot.announce(job)
            if job is not None:
                slot.finished += self._advance(slot, job)
                job, may_assist = None, True  # A sleeping worker must not keep its last job alive.
            elif slot.assisting:
                may_assist = self._assist(slot, recruitments)
            else:
                self._sleep(slot, NAP_SECONDS if nap else -1)
                may_assist = True
        slot.announce()

    def _assist(self, slot: Slot, recruitments: int) -> bool:
        """False if it found nothing to do: any job is then in a stretch that cannot be shared."""
        slot.lane.assist()
        with self._lock:
            slot.assisting = False
            self._choosing += 1
            return bool(slot.pause.value) or recruitments != self._recruitments

    def _sleep(self, slot: Slot, seconds: float) -> None:
        if not slot.wake.acquire(timeout=seconds):
            with self._lock:
                if slot in self._asleep:
                    self._asleep.remove(slot)
                    self._choosing += 1
                    return
            slot.wake.acquire()  # It has just been called, or its slot has been borrowed.

    def _advance(self, slot: Slot, job: Job) -> Sequence[Job]:
        """Runs one slice and settles what becomes of the job. Gives the jobs that finished."""
        # Reading the CPU clock is a system call, and two are a sixth of a brief job. A caller that
        # has no rival takes nothing from anyone, so the wall clock will do.
        by_wall = slot.borrowed and job.expected_ns < BRIEF_NS and not slot.contested
        start, helped_ns = monotonic_ns(), job.helped_ns
        cpu_start = 0 if by_wall else thread_time_ns()
        until_ns, deadline_ns = start + slot.slice_ns, job.deadline_ns
        progress: str = Progress.BLOCKED
        failure = None
        if start < deadline_ns and job.error is None:
            try:
                progress = job.advance(slot, until_ns if until_ns < deadline_ns else deadline_ns)
            except BaseException as error:
                progress, failure = Progress.PAUSED, error
        end = monotonic_ns()
        cpu_ns = _cpu_time_within(end - start) if by_wall else thread_time_ns() - cpu_start
        cpu_ns += job.helped_ns - helped_ns
        job.cpu_ns += cpu_ns
        if progress is not Progress.BLOCKED:
            job.started_ns = job.started_ns or start
            job.active_ns += end - start
            if job.slices is not None:
                job.slices.append((slot.index, start, end))
        with self._lock:
            self._policy.charge(job.queue, cpu_ns, contested=slot.contested)
            if job.error is None:
                job.error = TimedOut() if failure is None and end >= deadline_ns else failure
            ended = self._end_slice(slot, job, progress)
        for each in ended:
            each.finish()
        return ended

    def _abandon(self, job: Job) -> None:
        """Ends a blocking caller's job, wherever an interruption has left it."""
        with self._lock:
            for slot in self.slots:
                if slot.job is job and slot.borrowed:
                    self._vacate(slot)
            if job.state is State.NEW:
                job.state = State.QUEUED
            ended = self._stop(job, Cancelled())
            if job.state is State.ENDED and job.ended_by == threading.get_ident():
                ended = [] if job.is_open else self._end(job)
            self._dispatch()
        _finish(ended)
        job.wait_blocking()

    # Everything below is called with the lock held.

    def _accept(self, job: Job) -> None:
        tenant = job.queue.tenant
        if len(tenant.pending) >= tenant.max_pending:
            raise QueueFull
        tenant.pending.add(job)

    def _enqueue(self, job: Job) -> None:
        job.state = State.QUEUED
        self._policy.add(job)
        self._dispatch()

    def _put_back(self, job: Job) -> None:
        job.state = State.QUEUED
        self._policy.put_back(job)

    def _dispatch(self) -> None:
        """Sees to it that some slot turns to the next ready job, if one should."""
        ready = self._policy.ready
        if self._choosing or not ready:
            return
        if not self._asleep:
            queue = self._policy.next_queue()
            assert queue is not None
            make_way(self.slots, self._policy, queue)
        elif len(ready) > 1 or self._brief not in ready:
            self._call_worker()

    def _call_worker(self) -> None:
        slot = self._asleep[-1]
        del self._asleep[-1]
        self._choosing += 1
        slot.wake.release()

    def _choose(self, slot: Slot, may_assist: bool) -> None:
        """Gives a worker a job, or else marks its slot as assisting or asleep."""
        self._choosing -= 1
        queue = self._policy.next_queue()
        if queue is None or (may_assist and deserves_help(self.slots, self._policy, queue)):
            if may_assist and self._wants_help():
                slot.assisting, slot.pause.value = True, 0
            else:
                self._asleep.append(slot)
        else:
            slot.job = job = self._policy.take(queue)
            for member in job.members:
                if member.state is State.QUEUED:
                    member.state, member.group = State.MERGED, job
            self._begin_slice(slot, job)
            if job.expected_ns < BRIEF_NS:
                self._brief = queue
        self._dispatch()

    def _wants_help(self) -> bool:
        return any(slot.job is not None and slot.job.parallel for slot in self.slots)

    def _begin_slice(self, slot: Slot, job: Job) -> None:
        job.state, job.resumed, slot.pause.value = State.RUNNING, False, 0
        queue, ready = job.queue, self._policy.ready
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

    def _end_slice(self, slot: Slot, job: Job, progress: str) -> Sequence[Job]:
        """Gives the jobs that have ended."""
        ended: Sequence[Job] = ()
        if progress is Progress.FINISHED or job.error is not None:
            ended = self._end(job)
        elif progress is Progress.BLOCKED and not job.resumed:
            job.state = State.BLOCKED
        else:
            job.expected_ns = max(job.expected_ns, job.cpu_ns, SHORT_NS)
            if slot.borrowed and not self._policy.ready and not slot.pause.value:
                self._policy.start(job)
                self._begin_slice(slot, job)
                return ()
            self._put_back(job)
        self._vacate(slot)
        if self._policy.ready:
            self._dispatch()
        return ended

    def _vacate(self, slot: Slot) -> None:
        slot.job = None
        if slot.borrowed:
            slot.borrowed = False
            self._asleep.append(slot)
        else:
            self._choosing += 1
            self._brief = None

    def _stop(self, job: Job, error: BaseException) -> Sequence[Job]:
        """Gives the jobs that have ended."""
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
            return [*ended, *self._stop(group, error)]
        return ended

    def _end(self, job: Job) -> Sequence[Job]:
        """Gives the jobs that have ended: this one, and those that it was merged from."""
        job.ended_by = threading.get_ident()
        job.state, job.group = State.ENDED, None
        job.queue.tenant.pending.discard(job)
        self._policy.remove(job)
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
            self._policy.put_first(member)
        return (job,)


def _cpu_time_within(wall_ns: int) -> int:
    """Estimates this thread's CPU time in a stretch that has just ended, and was not measured."""
    if wall_ns < SHORT_NS:
        return wall_ns
    # It may have waited for the GIL. It cannot have used more than since the last time that it did.
    before, _this_thread.cpu_ns = getattr(_this_thread, "cpu_ns", 0), thread_time_ns()
    return min(wall_ns, _this_thread.cpu_ns - before)


def _finish(jobs: Sequence[Job]) -> None:
    for job in jobs:
        job.finish()
        job.open()
