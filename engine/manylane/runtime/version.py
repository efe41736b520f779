"""Tenants and versions: what a request needs to know of who sent it and of what it runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from manylane.profiling.profiler import Profiler
from manylane.profiling.records import NetworkLabel
from manylane.runtime.accounts import Account, Occupant, State
from manylane.runtime.library import Model
from manylane.runtime.statistics import Tally
from manylane_workers import Job, Latch, Tenant

MAX_PENDING = 16_384


class TenantState(Tenant):
    """A tenant of the pool, with its memory and its counts."""

    __slots__ = ("account", "batches", "max_pending", "tally", "versions")

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.account, self.tally = Account(f"tenant {name!r}"), Tally()
        self.max_pending = MAX_PENDING
        self.batches: dict[Job, None] = {}
        """Jobs that run for its requests, and can outlast them."""
        self.versions = 0
        """How many of its loads have not been freed."""


class Identity:
    """What all versions of one network share."""

    __slots__ = ("label", "owner", "profiler", "tally", "versions")

    def __init__(self, label: NetworkLabel, owner: TenantState, profiler: Profiler) -> None:
        self.label, self.owner, self.profiler, self.tally = label, owner, profiler, Tally()
        self.versions: dict[Version, None] = {}
        """Those that have not been freed."""


class Version:
    """One model of one network: from its load or `replace`, until its last request has ended.

    The pool's lock guards it.
    """

    __slots__ = (
        "batches",
        "drained",
        "gone",
        "identity",
        "model",
        "occupant",
        "phases",
        "requests",
        "states",
    )

    def __init__(
        self, identity: Identity, model: Model, occupant: Occupant, phases: dict[str, float]
    ) -> None:
        self.identity, self.model, self.occupant, self.phases = identity, model, occupant, phases
        self.requests: dict[Job, None] = {}
        self.states: dict[State, None] = {}
        self.batches: dict[object, Any] = {}
        """Those that requests may still join, by what their members have in common."""
        self.drained: Callable[[], object] | None = None
        """Once it is retired: what to call when no request is left. It bears a second call."""
        self.gone = Latch()
        """Opens once its memory has been given back."""

    def leave(self, request: Job) -> None:
        self.requests.pop(request, None)
        if self.drained and not self.requests:
            self.drained()
