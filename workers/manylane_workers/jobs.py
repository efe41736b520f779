"""What the pool runs: work that one thread at a time advances, and that can be paused."""

from __future__ import annotations

import time
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Final

from manylane_workers.waiting import Latch

if TYPE_CHECKING:
    from manylane_workers.policy import Queue
    from manylane_workers.slots import Slot

NEVER = (1 << 63) - 1
"""A deadline, in `time.monotonic_ns()`, that does not come."""


class QueueFull(Exception):
    """The tenant already has `max_pending` jobs."""


class TimedOut(Exception):
    """The job's deadline passed before it had finished."""


class Cancelled(Exception):
    """Whoever waited for the job has stopped waiting."""


class Progress:
    """Why `Job.advance` returned. Not an Enum, whose members are slow to look up."""

    FINISHED: Final = "finished"
    PAUSED: Final = "paused"
    BLOCKED: Final = "blocked"
    """It lacks something, and gives up its slot until `Pool.resume`."""


class State:
    NEW: Final = "new"
    QUEUED: Final = "queued"
    RUNNING: Final = "running"
    BLOCKED: Final = "blocked"
    MERGED: Final = "merged"
    ENDED: Final = "ended"


class Job(Latch):
    """Subclasses say how to `advance` and `finish`. The latch opens once `finish` has returned.

    A subclass may set, before submitting:

    - `expected_ns`: the CPU time that jobs like this one have taken. Others may be kept waiting on
      the strength of it, so it is only for a job that pauses promptly when it takes longer.
    - `merge_key`, `merge_limit`: that many queued jobs with equal keys may run as one `merge`.
    - `slices`: a list, to which (slot, start, end) is added for each stretch of running.

    The pool keeps `error`, which is None for a job that succeeded, and the times.
    """

    __slots__ = (
        "active_ns",
        "cpu_ns",
        "deadline_ns",
        "ended_by",
        "error",
        "expected_ns",
        "group",
        "helped_ns",
        "members",
        "merge_key",
        "merge_limit",
        "parallel",
        "queue",
        "resumed",
        "slices",
        "started_ns",
        "state",
        "submitted_ns",
    )
    merge_limit: int
    ended_by: int

    def __init__(self, queue: Queue, timeout: float | None = None) -> None:
        self.is_open = False
        self._wakers = []
        self.queue = queue
        self.submitted_ns = now = time.monotonic_ns()
        self.deadline_ns = NEVER if timeout is None else int(min(now + timeout * 1e9, NEVER - 1024))
        self.state: str = State.NEW
        self.error: BaseException | None = None
        self.expected_ns = NEVER
        self.started_ns = self.active_ns = self.cpu_ns = self.helped_ns = 0
        self.parallel = self.resumed = False
        self.slices: list[tuple[int, int, int]] | None = None
        self.merge_key: Hashable = None
        self.group: Job | None = None
        self.members: Sequence[Job] = ()

    def advance(self, slot: Slot, until_ns: int) -> str:
        """Works until it has finished, `slot.pause` is raised, or `until_ns`; gives a `Progress`.

        It adds to `helped_ns` the CPU time that other slots gave it. What it raises ends the job.
        """
        raise NotImplementedError

    def finish(self) -> None:
        """Called when the job has ended in any way, with no lock held and nobody advancing it.

        It must not raise. If Ctrl-C interrupts it, it is called again.
        """

    def merge(self, members: Sequence[Job]) -> Job:
        """Makes, quickly, a job that does the work of all `members`. This job is the first."""
        raise NotImplementedError

    def seconds_left(self) -> float | None:
        if self.deadline_ns == NEVER:
            return None
        return (self.deadline_ns - time.monotonic_ns()) / 1e9

    def is_waiting_to_start(self) -> bool:
        return not self.started_ns and self.state in (State.QUEUED, State.BLOCKED)
