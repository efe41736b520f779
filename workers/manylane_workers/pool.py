"""The pool: a fixed number of slots, on which workers and callers advance jobs.

Guarantees:

- At most one thread works on a slot, and at most one advances a job.
- A job that was accepted ends exactly once. Its latch opens after its `finish`, and from then on
  the pool does not touch it. `run` and `run_blocking` never return or raise before that.
- No slot sleeps while a job is ready, except that brief jobs of one queue share one worker.
- An idle pool uses no CPU.

One lock guards the `Scheduler`. It is never held while a job advances or finishes, or anyone waits.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from time import monotonic_ns, thread_time_ns

from manylane_workers.jobs import Job, Progress, QueueFull, TimedOut
from manylane_workers.policy import Queue
from manylane_workers.scheduler import BRIEF_NS, Scheduler
from manylane_workers.slots import SHORT_NS, Lane, Slot
from manylane_workers.waiting import checkpoint

NAP_SECONDS = 0.001
MOST_ON_LOOP = 48
"""How many brief jobs an event loop may run itself in one of its rounds."""
LOOP_RESPITE = 20
"""After a job has held up an event loop, all go to workers for this many times as long."""

_this_thread = threading.local()


class Pool:
    """Some thread must call `work` for each of `slots`."""

    def __init__(self, lanes: Sequence[Lane]) -> None:
        self.slots = [Slot(index, lane) for index, lane in enumerate(lanes)]
        self._scheduler = Scheduler(self.slots)
        self._lock = threading.Lock()
        self._last_queue: Queue | None = None
        self._respite_until_ns = 0
        self._closed = False

    async def run(self, job: Job) -> None:
        """Has the job run. If cancelled, it stops the job and waits until it has stopped."""
        try:
            if self._submit(job):
                # It counts as pending until its caller resumes, which bounds a round of the loop.
                pending = job.queue.tenant.pending
                try:
                    pending.add(job)
                    await checkpoint()
                finally:
                    pending.discard(job)
                return
            if await job.wait(job.seconds_left()):
                return
            self.cancel(job, TimedOut())
        except QueueFull:
            raise
        except BaseException as error:
            self._abandon(job)
            if not isinstance(error, GeneratorExit):  # A task that is destroyed may not wait.
                await job.wait_through_cancellation()
            raise
        await job.wait_through_cancellation()

    def run_blocking(self, job: Job) -> None:
        """Runs the job on this thread while a slot is to spare, and else waits for a worker."""
        scheduler = self._scheduler
        try:
            with self._lock:
                scheduler.accept(job)
                if (slot := scheduler.lend(job)) is None:
                    scheduler.enqueue(job)
            # The slot may have passed to its worker, and this job with it, since the last slice.
            while slot is not None and slot.job is job and slot.borrowed:
                if self._advance(slot, job):
                    job.open()
            if not job.is_open and not job.wait_blocking(job.seconds_left()):
                self.cancel(job, TimedOut())
                job.wait_blocking()
        except QueueFull:
            raise
        except BaseException:
            self._abandon(job)
            job.wait_blocking()
            raise

    def cancel(self, job: Job, error: BaseException) -> None:
        """Ends a job with `error`: at once, or at its next pause if it is running."""
        with self._lock:
            ended = self._scheduler.stop(job, error)
            self._scheduler.dispatch()
        _finish(ended)

    def resume(self, job: Job) -> None:
        """Lets a blocked job try again. The call may come before its `advance` has returned."""
        with self._lock:
            self._scheduler.resume(job)

    def recruit(self, job: Job) -> None:
        """Called from `advance` by a job that other slots could speed up."""
        with self._lock:
            self._scheduler.recruit(job)

    def close(self) -> None:
        """Makes `work` return. All jobs must have ended."""
        with self._lock:
            self._closed = True
            self._scheduler.call_all()

    def work(self, slot: Slot) -> None:
        """The life of a slot's resident worker."""
        scheduler = self._scheduler
        slot.wake.acquire()
        may_assist = True
        while True:
            with self._lock:
                if self._closed:
                    break
                scheduler.choose(slot, may_assist)
                job, recruitments = slot.job, scheduler.recruitments
                nap = not may_assist and scheduler.wants_help()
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

    def _submit(self, job: Job) -> bool:
        """Queues a job for an event loop, or runs it on the spot and then gives True.

        A trip to a worker and back costs a loop more than a brief job does. So it runs such a job
        itself, provided that there is nobody to be fair to.
        """
        scheduler, queue, slot = self._scheduler, job.queue, None
        with self._lock:
            scheduler.accept(job)
            if (
                job.expected_ns < BRIEF_NS
                and queue is self._last_queue
                and job.merge_key is None
                and len(queue.tenant.pending) <= MOST_ON_LOOP
                and job.submitted_ns > self._respite_until_ns
                and scheduler.is_idle()
            ):
                slot = scheduler.lend(job)
            self._last_queue = queue
            if slot is None:
                scheduler.enqueue(job)
                return False
        slot.slice_ns = SHORT_NS
        if self._advance(slot, job):
            job.open()
        else:
            with self._lock:
                if slot.job is job and slot.borrowed:
                    scheduler.hand_over(slot, job)
        if job.active_ns > SHORT_NS:  # Most likely it waited for the GIL behind a busy thread.
            self._respite_until_ns = monotonic_ns() + LOOP_RESPITE * job.active_ns
        return job.is_open

    def _assist(self, slot: Slot, recruitments: int) -> bool:
        """False if it found nothing to do: any job is then in a stretch that cannot be shared."""
        slot.lane.assist()
        with self._lock:
            self._scheduler.end_assist(slot)
            return bool(slot.pause.value) or recruitments != self._scheduler.recruitments

    def _sleep(self, slot: Slot, seconds: float) -> None:
        if not slot.wake.acquire(timeout=seconds):
            with self._lock:
                if self._scheduler.end_nap(slot):
                    return
            slot.wake.acquire()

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
            self._scheduler.policy.charge(job.queue, cpu_ns, contested=slot.contested)
            if job.error is None:
                job.error = TimedOut() if failure is None and end >= deadline_ns else failure
            ended = self._scheduler.end_slice(slot, job, progress)
        for each in ended:
            each.finish()
        return ended

    def _abandon(self, job: Job) -> None:
        with self._lock:
            ended = self._scheduler.abandon(job)
            self._scheduler.dispatch()
        _finish(ended)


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
