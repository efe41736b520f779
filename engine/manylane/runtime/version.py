"""Tenants and versions: what a request needs to know of who sent it and of what it runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from manylane.profiling.records import NetworkLabel
from manylane.runtime.accounts import Account, Occupant
from manylane.runtime.statistics import Tally
from manylane_workers import NEVER, Job, Latch, Tenant

if TYPE_CHECKING:
    from manylane.profiling.profiler import Profiler
    from manylane.runtime.library import Model


class TenantState(Tenant):
    """A tenant of the pool, with its memory and its counts."""

    __slots__ = ("account", "tally")

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.account = Account(f"tenant {name!r}")
        self.tally = Tally()


class Version:
    """One model of one network: from its load or `replace`, until its last request has ended.

    Requests race with `retire`, without a lock. A request joins `requests` and then reads
    `retired`; `retire` writes `retired` and then reads `requests`. So either the request backs out
    or the version waits for it. Both may find it drained, so `drained` must bear a second call.
    """

    __slots__ = (
        "drained",
        "expected_for",
        "expected_ns",
        "gone",
        "is_native",
        "is_parallel",
        "label",
        "model",
        "occupant",
        "profiler",
        "requests",
        "retired",
        "tally",
    )
    drained: Callable[[], object]

    def __init__(
        self,
        model: Model,
        occupant: Occupant,
        label: NetworkLabel,
        profiler: Profiler,
        tally: Tally,
    ) -> None:
        self.model = model
        self.occupant = occupant
        self.label = label
        self.profiler = profiler
        self.tally = tally
        self.is_native = model.is_native
        self.is_parallel = False
        """Whether its last run had any use for more threads."""
        self.expected_ns = NEVER
        """The CPU time of its latest runs, if it is native."""
        self.expected_for = -1
        """The `Ports.shape_changes` of those runs. For other shapes it says nothing."""
        self.requests: set[Job] = set()
        self.retired = False
        self.gone = Latch()
        """Opens once its memory has been given back."""

    def note_run(self, cpu_ns: int, shapes: int) -> None:
        # One run that was interrupted, or found the caches cold, says little about the next.
        if shapes == self.expected_for and cpu_ns > (most := self.expected_ns * 5 // 4 + 1000):
            cpu_ns = most
        self.expected_ns, self.expected_for = cpu_ns, shapes

    def join(self, request: Job) -> bool:
        self.requests.add(request)
        if self.retired:
            self.leave(request)
            return False
        return True

    def leave(self, request: Job) -> None:
        self.requests.discard(request)
        if self.retired and not self.requests:
            self.drained()

    def retire(self, drained: Callable[[], object]) -> None:
        self.drained = drained
        self.retired = True
        if not self.requests:
            drained()
