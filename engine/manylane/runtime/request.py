"""A request: one run of a network, as a job for the pool."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import copy_context
from functools import partial
from time import monotonic_ns
from typing import TYPE_CHECKING

import numpy as np

from manylane.errors import DeadlineError, InputError, OverloadedError, UsageError
from manylane.faults import classify
from manylane.graph import Array, Value
from manylane.profiling.records import RunRecord, Status
from manylane.runtime.accounts import Lease
from manylane.runtime.memory import NoRoomYet
from manylane.runtime.options import Priority
from manylane.runtime.outputs import Outputs
from manylane_workers import Cancelled, Job, Progress, Queue, QueueFull, Slot, TimedOut

if TYPE_CHECKING:
    from manylane.runtime.core import Core
    from manylane.runtime.handles import WorkingMemory
    from manylane.runtime.ports import Ports
    from manylane.runtime.version import TenantState, Version
    from manylane.vm import Run


class Execution(Job):
    """Runs a version's program on some values, within the memory budgets."""

    __slots__ = ("core", "lease", "out", "outputs", "run", "targets", "tenant", "values", "version")

    def __init__(
        self, core: Core, version: Version, tenant: TenantState, queue: Queue, timeout: float | None
    ) -> None:
        Job.__init__(self, queue, timeout)
        self.core = core
        self.version = version
        self.tenant = tenant
        self.lease = Lease(version.occupant, tenant.account)
        self.values: list[Value] = []
        self.out: dict[int, Array] | None = None
        """The caller's arrays, by output position."""
        self.targets: dict[int, Array] | None = None
        """What the run writes: those same arrays, or stand-ins for the ones it cannot."""
        self.run: Run | None = None
        self.outputs: list[Value] = self.values

    def advance(self, slot: Slot, until_ns: int) -> str:
        run = self.run
        if run is None:
            if not self.core.memory.acquire(self.lease):
                return self._wait_for_memory()
            program = self.version.model.program
            run = self.run = program.start(self.values, self.targets, self.slices is not None)
            run.prepare()
        helped_ns = run.assisted_ns
        try:
            if run.parallel:
                self.core.pool.recruit(self)
            if not run.advance(slot.lane, self, until_ns):  # type: ignore[arg-type]
                return Progress.PAUSED
        except NoRoomYet:
            # Waiting with half a run's memory could deadlock. Runs are repeatable, so begin again.
            self.run = None
            return self._wait_for_memory()
        finally:
            self.helped_ns += run.assisted_ns - helped_ns
        self.outputs = run.outputs
        if self.out and self.targets:
            for position, array in self.out.items():
                if not np.may_share_memory(array, self.targets[position]):
                    np.copyto(array, self.targets[position])
                self.outputs[position] = array
        return Progress.FINISHED

    def require(self, nbytes: int) -> int:
        """The run's arena."""
        return self.core.memory.require(self.lease, nbytes)

    def _wait_for_memory(self) -> str:
        self.core.memory.wait(self.lease, partial(self.core.pool.resume, self))
        return Progress.BLOCKED


class Request(Execution):
    """It is in `version.requests`, and uses its handle, from its making until its `finish`."""

    __slots__ = ("batch", "context", "handle", "planning_ns", "ports", "shapes")
    ports: Ports
    shapes: int

    def __init__(
        self, core: Core, version: Version, tenant: TenantState, queue: Queue, timeout: float | None
    ) -> None:
        Execution.__init__(self, core, version, tenant, queue, timeout)
        self.context = copy_context()
        self.handle: WorkingMemory | None = None
        self.batch = 1
        self.planning_ns = 0
        if version.profiler.enabled and version.profiler.samples_next():
            self.slices = []

    def bind(self, inputs: object, in_place: bool, detach: bool) -> None:
        version = self.version
        ports = self.ports = version.model.ports
        self.values = ports.bind(inputs, in_place, detach)
        self.shapes = ports.shape_changes
        if self.shapes == version.expected_for:
            self.expected_ns = version.expected_ns

    def allow_merging(self, limit: int) -> None:
        self.merge_key = (self.version, *(value.shape for value in self.values))
        self.merge_limit = limit

    def merge(self, members: Sequence[Job]) -> Job:
        return Batch(members)  # type: ignore[arg-type]

    def finish(self) -> None:
        version, tally = self.version, self.tenant.tally
        self.core.memory.release(self.lease)
        if self.handle is not None:
            self.handle._leave(self)
        if self.run is not None:
            self.planning_ns = self.run.planning_ns
        status: Status = "ok"
        if self.error is None:
            latency_ns = monotonic_ns() - self.submitted_ns
            tally.latencies_ns.append(latency_ns)
            version.tally.latencies_ns.append(latency_ns)
            if version.is_native:
                version.note_run(self.cpu_ns, self.shapes)
                version.is_parallel = self.parallel and self.core.threads > 1
        else:
            status = self._explain(self.error)
        tally.counts[status] += 1
        version.tally.counts[status] += 1
        version.tally.cpu_ns += self.cpu_ns
        if self.slices is not None or status != "ok":
            self._log(status)
        self.run = None
        version.leave(self)

    def result(self) -> Outputs:
        if self.error is not None:
            try:
                raise self.error
            finally:
                self.error = None  # The traceback refers to this request; leave no cycle.
        times_ns = (
            self.started_ns - self.submitted_ns,
            self.active_ns - self.planning_ns,
            self.cpu_ns,
        )
        return Outputs(self.ports.positions, self.outputs, times_ns)

    def reject(self, error: BaseException) -> None:
        """Ends a request that the pool has not accepted, or has not been shown."""
        self.error = error
        self.finish()
        self.open()

    def _explain(self, error: BaseException) -> Status:
        """Turns the pool's errors into Manylane's, and gives the request's status."""
        version = self.version
        name = f"network {version.label.name!r}"
        if isinstance(error, TimedOut | Cancelled) and not version.occupant.resident:
            self.core.memory.bring_back(version.occupant)  # Or impatient callers never get it.
        if isinstance(error, TimedOut):
            seconds = (self.deadline_ns - self.submitted_ns) / 1e9
            stage = "running" if self.started_ns else "waiting to start"
            self.error = DeadlineError(f"{name}: the timeout of {seconds:g} s passed while {stage}")
            return "timeout"
        if isinstance(error, Cancelled) or not isinstance(error, Exception):
            if isinstance(error, Cancelled):
                self.error = UsageError(f"{name}: {str(error) or 'the request was cancelled'}")
            return "cancelled"
        if isinstance(error, QueueFull):
            self.error = OverloadedError(
                f"{name}: tenant {self.tenant.name!r} already has "
                f"its max_pending of {self.tenant.max_pending:,} requests"
            )
        elif (
            isinstance(error, InputError)
            and self.values
            and (conflict := self.ports.label_conflict(self.values))
        ):
            self.error = InputError(f"{error} (dimension {conflict})")
        else:
            self.error = classify(name, error)
        return "refused" if isinstance(self.error, OverloadedError) else "failed"

    def _log(self, status: Status) -> None:
        version, run, ended_ns = self.version, self.run, monotonic_ns()
        started_ns = self.started_ns or ended_ns
        if self.slices and status == "ok":
            ended_ns = self.slices[-1][2]
        inputs = zip(version.model.ports.inputs, self.values, strict=False)
        record = RunRecord(
            status,
            self.tenant.name,
            Priority(self.queue.priority).name,
            self.submitted_ns,
            self.context,
            {info.name: getattr(value, "shape", None) for info, value in inputs},
            queue_ns=started_ns - self.submitted_ns,
            planning_ns=self.planning_ns,
            run_ns=max(0, self.active_ns - self.planning_ns),
            preempted_ns=max(0, ended_ns - started_ns - self.active_ns),
            cpu_ns=self.cpu_ns,
            slices=self.slices or (),
            batch=self.batch,
            layers=version.model.program.layers,
        )
        profiler = None if self.slices is None else version.profiler
        if profiler is not None and run is not None:
            record.layer_ns, record.layer_costs = run.layer_ns, run.layer_costs()
        error = None if status == "cancelled" else self.error
        self.core.events.inference_ended(version.label, record, profiler, error)


class Batch(Execution):
    """Requests of equal shapes, joined along their first axis.

    Their inputs are private copies, and their outputs are handed over only at the end, so any one
    of them can be cancelled at once without the others noticing.
    """

    __slots__ = ("requests", "shares")

    def __init__(self, requests: Sequence[Request]) -> None:
        first = requests[0]
        super().__init__(first.core, first.version, first.tenant, first.queue, None)
        self.requests = requests
        self.shares: list[list[Array]] = []
        if any(request.slices is not None for request in requests):
            self.slices = []
        # Its members keep the version alive only for as long as one of them is left.
        self.version.requests.add(self)

    def advance(self, slot: Slot, until_ns: int) -> str:
        if not self.values:
            columns = zip(*(request.values for request in self.requests), strict=True)
            self.values = [np.concatenate(column) for column in columns]
        progress = super().advance(slot, until_ns)
        if progress is Progress.FINISHED:
            parts = [np.split(output, len(self.requests)) for output in self.outputs]
            self.shares = [[part.copy() for part in row] for row in zip(*parts, strict=True)]
        return progress

    def finish(self) -> None:
        self.core.memory.release(self.lease)
        for request, share in zip(self.requests, self.shares, strict=False):
            if self.error is None and request.error is None:
                request.outputs, request.run, request.batch = share, self.run, len(self.requests)
                request.started_ns, request.active_ns = self.started_ns, self.active_ns
                request.cpu_ns = self.cpu_ns // len(self.requests)
                if request.slices is not None:
                    request.slices = self.slices
        self.error = self.run = None
        self.version.leave(self)
