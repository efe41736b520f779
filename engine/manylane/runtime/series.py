"""A series: any number of runs for one caller, of which a few are under way at a time.

Guarantees:

- It is one request against `max_pending`, has one timeout, and runs wholly on one version.
- Making inputs and reading outputs are *chores*: jobs of the caller's tenant and priority, which
  workers do. The caller's thread only hears that jobs have ended, and another thread does that if
  it is not looking. So a series goes on, and can be drained, while its event loop is blocked.
- It ends at the first run that fails, and its other runs are then stopped.

The pool's lock guards it. At most one of its chores exists at a time.
"""

from __future__ import annotations

from collections.abc import Mapping
from time import monotonic_ns
from typing import Any, Protocol

from manylane.executable.layout import PAUSE
from manylane.graph import Array
from manylane.runtime.outputs import Outputs
from manylane.runtime.request import Request
from manylane.vm import Lane
from manylane_workers import Job
from manylane_workers.rules.convoys import MOST_MEMBERS
from manylane_workers.rules.state import FINISHED, NEVER, NEW, STOPPED, SUCCEEDED, TIMED_OUT

ROWS_PER_THREAD = 256
"""Short runs are sent until they have so many, which lets them form convoys."""
RUNS_PER_THREAD = 2


class Work(Protocol):
    """Its methods are called on any worker, one at a time."""

    count: int

    def inputs(self, index: int) -> tuple[Mapping[str, Array], int] | None:
        """Those of one run, and how many rows they have. None if it needs no run."""

    def take(self, index: int, outputs: Outputs) -> None: ...


class Series(Request):
    is_held, is_run = True, False
    _chore: _Chore | None = None
    _sent = 0
    _has_failed = False
    """Whether one of its runs has, and has been counted and logged for it."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work = work
        self._running: dict[_Part, int] = {}
        self._ended: dict[_Part, None] = {}

    def watched(self) -> None:
        with self.core.pool.lock:
            self._review()

    def finish(self) -> None:
        verdict = TIMED_OUT if self.verdict == TIMED_OUT else STOPPED
        for job in filter(None, [*self._running, self._chore]):
            if job.state != NEW:  # Or else a chore is still making it, and will see to it.
                self.core.pool.stop(job, None, verdict)
        super().finish()
        self._ended = {}

    def part_ended(self, part: _Part) -> None:
        if part.error is not None and self.state == NEW:
            self._has_failed, is_late = True, part.verdict == TIMED_OUT
            self.core.pool.stop(self, None if is_late else part.error, part.verdict or STOPPED)
        elif self.state == NEW:
            self._ended[part] = None
        self._running.pop(part, None)
        self._review()

    def chore_ended(self, chore: _Chore) -> None:
        if chore.error is not None:
            self.core.pool.stop(self, chore.error)
        if self._chore is chore:
            self._chore = None
        self._review()

    def do_chore(self, lane: Lane, until_ns: int) -> None:
        """Reads what has ended, and sends more until there is enough or others need the core."""
        pool, work = self.core.pool, self._work
        with pool.lock:
            ended, self._ended = self._ended, {}
            self.started_ns = self.started_ns or monotonic_ns()
        for part in ended:
            work.take(part.index, part.result())
        while self._wants_more() and self.state == NEW:
            if made := work.inputs(self._sent):
                self._send(*made)
            self._sent += 1
            if lane.words[PAUSE] or monotonic_ns() > until_ns:
                break
        with pool.lock:
            if self._sent == work.count and not (self._running or self._ended):
                pool.stop(self, None, SUCCEEDED)

    def _wants_more(self) -> bool:
        rows, threads = [*self._running.values()], self.core.threads
        is_light = sum(rows) < ROWS_PER_THREAD * threads and len(rows) < MOST_MEMBERS * threads
        return self._sent < self._work.count and (len(rows) < RUNS_PER_THREAD * threads or is_light)

    def _send(self, inputs: Mapping[str, Array], rows: int) -> None:
        part, pool = _Part(), self.core.pool
        with pool.lock:
            if self.state != NEW:
                return
            part.series, part.index, self._running[part] = self, self._sent, rows
            part.open(self.core, self.version, self.tenant, self.priority, None)
            part.context, part.deadline_ns = self.context, self.deadline_ns
            part.bell_address = self.bell_address
        try:
            part.values = self.model.ports.bind(inputs, False)
            part.prepare(False, True)
        except Exception as error:
            pool.stop(part, error)
        with pool.lock:
            if self.state != NEW:
                pool.stop(part, None, STOPPED)
            pool.submit(part)

    def _review(self) -> None:
        """Has a chore done if there is one to do."""
        pool = self.core.pool
        if self.state == NEW and (self._ended or self._wants_more() or not self._running):
            chore = self._chore = self._chore or _Chore(self)
            if chore.state == NEW:
                pool.accept(chore, self.tenant.batches)
                self.version.requests[chore] = None
                pool.submit(chore)

    def _count(self) -> None:
        """Its runs are what is counted, unless none of them shows how it ended."""
        if self.verdict and not (self._running or self._has_failed):
            super()._count()
            return
        if self.verdict and not (self._has_failed and self.error):
            self._explain()
        started_ns = self.started_ns or self.ended_ns
        self.outputs = []
        self.times_ns = started_ns - self.submitted_ns, self.ended_ns - started_ns, 0


class _Part(Request):
    is_part = True
    series: Series
    index: int

    def finish(self) -> None:
        super().finish()
        self.series.part_ended(self)


class _Chore(Job):
    def __init__(self, series: Series) -> None:
        places = series.queue_address, series.account_address, series.residence_address
        super().__init__(*places, monotonic_ns(), series.deadline_ns, NEVER)
        self.bell_address, self._series = series.bell_address, series

    def advance(self, lane: Any, until_ns: int, borrowed: bool) -> int:
        self._series.do_chore(lane, until_ns)
        return FINISHED

    def finish(self) -> None:
        series = self._series
        if self.verdict == TIMED_OUT:
            series.core.pool.stop(series, None, TIMED_OUT)
        series.chore_ended(self)
        series.version.identity.tally.cpu_ns += self.cpu_ns
        self.cpu_ns = 0
        series.version.leave(self)
