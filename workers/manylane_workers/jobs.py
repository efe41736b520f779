"""Jobs and tenants as Python has them: the rules' records, and what goes with those."""

from __future__ import annotations

from collections import deque
from ctypes import addressof
from time import monotonic_ns
from typing import Any

from manylane_workers.rules import state
from manylane_workers.rules.policy import PRIORITIES


class Tenant(state.Tenant):
    __slots__ = ("name", "pending", "queue_addresses", "queues", "weight")

    def __init__(self, name: str, weight: float = 1) -> None:
        self.name, self.weight, self.stride = name, weight, 1 / weight
        self.pending: dict[Job, None] = {}
        """Jobs that were accepted and are not over."""
        self.queues = [state.Queue(addressof(self), priority) for priority in range(PRIORITIES)]
        for queue in self.queues:
            queue.lower, self.highest = self.highest, queue
        self.queue_addresses = [*map(addressof, self.queues)]


class Job(state.Job):
    """Its maker sets the record's first fields, and says how to `advance` and `finish`.

    Each request pays for each attribute. So those that all jobs set are slots, and the others are
    defaults of the class, which most jobs never change.
    """

    __slots__ = ("address", "is_over", "outbox", "pending", "waiter")
    address: int
    pending: dict[Job, None]
    """Where it is listed until it is over."""
    is_over: bool
    """It has ended and been finished, and the pool will not touch it again."""
    outbox: deque[Job] | None
    """Where it goes once it is over, if a task waits for it."""
    waiter: Any
    is_held = False
    """Whether it is left to its maker to submit or stop, and its caller only waits."""
    may_borrow = True
    """Whether a blocking caller may advance it on its own thread, where signals can interrupt."""
    is_nested = False
    """Whether its caller is inside another job, which keeps all that it holds meanwhile."""
    error: BaseException | None = None
    """What it has failed with, if Python knows."""

    def advance(self, lane: Any, until_ns: int, borrowed: bool) -> int:
        """Works until it has finished, its lane is paused, or `until_ns`, and says which.

        It adds to `unbilled_ns` what time other slots gave it. What it raises ends the job.
        """
        raise NotImplementedError

    def watched(self) -> None:
        """Called for a job that `is_held`, once it has its caller's bell. It bears repeating."""

    def finish(self) -> None:
        """Called with the pool's lock when the job has ended in any way. It must not wait.

        If Ctrl-C interrupts it, it is called again.
        """

    def seconds_left(self) -> float | None:
        if self.deadline_ns == state.NEVER:
            return None
        return (self.deadline_ns - monotonic_ns()) / 1e9
