"""The pool: a fixed number of slots, on which workers and callers advance jobs.

Guarantees:

- At most one thread works on a slot, and at most one advances a job.
- A job that was accepted ends exactly once. Its latch opens after its `finish`, and from then on
  the pool does not touch it. `run` and `run_blocking` never return or raise before that.
- No slot sleeps while a job is ready, except that brief jobs of one queue share one worker.
- An idle pool uses no CPU.

One lock guards the `Scheduler`. It is not held while a job advances or finishes, or anyone waits.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from time import monotonic_ns, thread_time_ns

from manylane_workers.jobs import Job, Progress, QueueFull, TimedOut
from manylane_workers.policy import Tenant
from manylane_workers.scheduler import Scheduler
from manylane_workers.slots import Lane, Slot

NAP_SECONDS = 0.001


class Pool:
    """Some thread must call `work` for each of `slots`."""

    def __init__(self, lanes: Sequence[Lane]) -> None:
        self.slots = [Slot(index, lane) for index, lane in enumerate(lanes)]
        self._scheduler = Scheduler(self.slots)
        self.lock = threading.Lock()
        self._closed = False

    async def run(self, job: Job) -> None:
        """Has the job run. If cancelled, it stops the job and waits until it has stopped."""
        try:
            with self.lock:
                self._scheduler.accept(job)
                self._scheduler.enqueue(job)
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
            with self.lock:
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
        with self.lock:
            ended = self._scheduler.stop(job, error)
            self._scheduler.dispatch()
        _finish(ended)

    def resume(self, job: Job) -> None:
        """Lets a blocked job try again. The call may come before its `advance` has returned."""
        with self.lock:
            self._scheduler.resume(job)

    def recruit(self, job: Job) -> None:
        """Called from `advance` by a job that other slots could speed up."""
        with self.lock:
            self._scheduler.recruit(job)

    def idle_lane(self, tenant: Tenant) -> Lane | None:
        """If nothing runs or waits: a lane that the caller may use until it releases `lock`."""
        if self._scheduler.is_idle() and tenant.has_room():
            return self.slots[0].lane
        return None

    def charge(self, tenant: Tenant, cpu_ns: int) -> None:
        """Counts time spent on `idle_lane`, before `lock` is released."""
        self._scheduler.policy.charge(tenant.queues[0], cpu_ns, contested=False)

    def close(self) -> None:
        """Makes `work` return. All jobs must have ended."""
        with self.lock:
            self._closed = True
            self._scheduler.call_all()

    def work(self, slot: Slot) -> None:
        """The life of a slot's resident worker."""
        scheduler = self._scheduler
        slot.wake.acquire()
        may_assist = True
        while True:
            with self.lock:
                if self._closed:
                    break
                scheduler.choose(slot, may_assist)
                job, recruitments = slot.job, scheduler.recruitments
                nap = not may_assist and scheduler.wants_help()
            if slot.finished and not slot.may_hold_back(job) and slot.announce(job):
                # With every core busy, Linux may leave a woken thread waiting for milliseconds,
                # on any core, and again each time that it has had to wait for the GIL.
                for each in self.slots:
                    each.lane.give_way()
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
        with self.lock:
            self._scheduler.end_assist(slot)
            return bool(slot.pause.value) or recruitments != self._scheduler.recruitments

    def _sleep(self, slot: Slot, seconds: float) -> None:
        if not slot.wake.acquire(timeout=seconds):
            with self.lock:
                if self._scheduler.end_nap(slot):
                    return
            slot.wake.acquire()

    def _advance(self, slot: Slot, job: Job) -> Sequence[Job]:
        """Runs one slice and settles what becomes of the job. Gives the jobs that finished."""
        start, helped_ns = monotonic_ns(), job.helped_ns
        cpu_start = thread_time_ns()
        until_ns, deadline_ns = start + slot.slice_ns, job.deadline_ns
        progress: str = Progress.BLOCKED
        failure = None
        if start < deadline_ns and job.error is None:
            try:
                progress = job.advance(slot, until_ns if until_ns < deadline_ns else deadline_ns)
            except BaseException as error:
                progress, failure = Progress.PAUSED, error
        end = monotonic_ns()
        cpu_ns = thread_time_ns() - cpu_start + job.helped_ns - helped_ns
        job.cpu_ns += cpu_ns
        if progress is not Progress.BLOCKED:
            job.started_ns = job.started_ns or start
            job.active_ns += end - start
            if job.slices is not None:
                job.slices.append((slot.index, start, end))
        with self.lock:
            self._scheduler.policy.charge(job.queue, cpu_ns, contested=slot.contested)
            if job.error is None:
                job.error = TimedOut() if failure is None and end >= deadline_ns else failure
            ended = self._scheduler.end_slice(slot, job, progress)
        for each in ended:
            each.finish()
        return ended

    def _abandon(self, job: Job) -> None:
        if job.is_open:  # The collector may destroy its task while this thread holds the lock.
            return
        with self.lock:
            ended = self._scheduler.abandon(job)
            self._scheduler.dispatch()
        _finish(ended)


def _finish(jobs: Sequence[Job]) -> None:
    for job in jobs:
        job.finish()
        job.open()
