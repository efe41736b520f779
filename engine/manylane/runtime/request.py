"""A request: one caller's run of a network, from its acceptance to its answer."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from contextvars import Context
from time import thread_time_ns
from typing import Any

import numpy as np

from manylane.errors import DeadlineError, InputError, ManylaneError, OverloadedError, UsageError
from manylane.faults import classify
from manylane.profiling.records import RunRecord, Status
from manylane.runtime.conversion import obstacle
from manylane.runtime.copies import SHARED_BYTES
from manylane.runtime.execution import Execution
from manylane.runtime.handles import WorkingMemory
from manylane.runtime.options import Priority
from manylane.runtime.outputs import Outputs
from manylane.vm.segment import LinkedSegment
from manylane_workers.pool import Deadlock
from manylane_workers.rules.state import FAILED, NEVER, NEW, RUNNING, TIMED_OUT

MOST_PLAN_BYTES = 2 << 20
"""A plan takes about a millisecond for each megabyte. A larger one is left to a worker."""
MOST_PLANS_AHEAD_BYTES = 32 << 20
MOST_OUTPUTS_AHEAD_BYTES = 1 << 30
"""What a tenant's waiting requests may hold. Outputs take no pages until they are written."""
MOST_WRAPPED_BYTES = 1 << 10


class Request(Execution):
    """It is in `version.requests`, and uses its handle, from its acceptance until its `finish`."""

    context: Context
    priority: Priority
    handle: WorkingMemory | None = None
    line: OrderedDict[Request, None] | None = None
    """The requests of a network that runs one at a time. The first has its turn."""
    group: Any = None
    """The batch that it is in."""
    batch = 1
    ahead_ns = planning_ns = 0
    """Time spent on planning: before it was submitted, and in all."""
    status: Status | None = None

    def prepare(self, detach: bool, is_alone: bool) -> None:
        """Refuses what will not fit, takes the inputs, and if it can makes itself all machine code.

        With `detach`, the caller may change its arrays afterwards.
        """
        body, plan, budget = self.model.program.body, None, self.budget()
        if type(body) is LinkedSegment and body.plan_bytes <= MOST_PLAN_BYTES:
            run = self.new_run()
            self.size_for(plan := run.plan_for(body, self.values))
            self.unbilled_ns = self.ahead_ns = run.planning_ns
            self.expected_ns = plan.expected_ns
        if budget != NEVER or self.occupant.owner.given_budget:
            self.core.memory.spare_bytes(self)
            self.may_borrow = self.occupant.resident and (plan is not None or budget == NEVER)
        self._take_inputs(detach)
        if plan is None or not is_alone or type(body) is not LinkedSegment:
            return
        ahead = len(self.pending) - 1
        if (
            ahead * plan.output_bytes <= min(MOST_OUTPUTS_AHEAD_BYTES, budget // 8)
            and not (
                run.planning_ns
                and ahead * body.plan_bytes > min(MOST_PLANS_AHEAD_BYTES, budget // 16)
            )
            and (plan.output_bytes <= MOST_WRAPPED_BYTES or not self.model.program.wrappers)
            and not (self.out and any(map(obstacle, self.out.values())))
        ):
            self.run, self.task, self.step = run, run.begin(body, plan), body.step
            self.parallel = plan.parallel and self.core.threads > 1

    def is_waiting_to_start(self) -> bool:
        return not self.started_ns and self.state != RUNNING

    def finish(self) -> None:
        core, version, occupant = self.core, self.version, self.occupant
        if core.lobby.accounts:
            core.lobby.leave(self)
        if occupant.resident:
            occupant.owner.residents.move_to_end(occupant)
            core.memory.total.residents.move_to_end(occupant)
        if self.handle or self.line or self.group or self._meter:
            self._leave_others()
        version.leave(self)
        if self.status is None:
            self._count()
        self.run = None
        self.values = []

    def result(self) -> Outputs:
        if self.error is not None:
            try:
                raise self.error
            finally:
                self.error = None  # The traceback refers to this request; leave no cycle.
        outputs, ahead_ns = self.outputs, self.ahead_ns
        assert outputs is not None
        if self.out:
            for position, array in self.out.items():
                outputs[position] = array
        queue_ns = self.started_ns - self.submitted_ns - ahead_ns
        times_ns = queue_ns, self.active_ns - self.planning_ns + ahead_ns, self.cpu_ns
        return Outputs(self.model.ports.positions, outputs, times_ns)

    def _take_inputs(self, detach: bool) -> None:
        values, reserve = self.values, self._reserve if self.payer.strict else None
        for index, value in enumerate(values):
            if type(value) is np.ndarray and (dtype := value.dtype).isnative:  # Two short cuts.
                if not detach and (flags := value.flags).c_contiguous and flags.aligned:
                    continue
                if value.nbytes < SHARED_BYTES and not (dtype.hasobject or reserve):
                    values[index] = np.ndarray(value.shape, dtype, value.tobytes())
                    continue
            start_ns = thread_time_ns()
            values[index] = self.core.copies.usable(value, detach, reserve)
            self.unbilled_ns += thread_time_ns() - start_ns

    def _reserve(self, nbytes: int) -> object:
        """A copy cannot wait for room, since its original may change. It is counted or refused."""
        payer, token = self.payer, _Reservation()
        with self.core.pool.lock:
            room = self.core.memory.spare_bytes(self)
            if nbytes > room:
                raise OverloadedError(
                    f"network {self.occupant.name!r}: a copy of an input needs {nbytes:,} bytes, "
                    f"but the memory_budget of {payer.owner} is {payer.budget:,} bytes, "
                    f"which leaves {room:,}"
                )
            weakref.finalize(token, _release, payer, nbytes).atexit = False
            payer.aside += nbytes
            if payer.weights + payer.arenas + payer.aside > payer.budget:
                self.core.lobby.watch(payer)
        return token

    def _leave_others(self) -> None:
        self.put_meter_back()
        if self.handle:
            self.handle._leave(self)
        if self.group:
            self.group.leave(self)
        if self.line:
            self.line.pop(self, None)
            if (first := next(iter(self.line), None)) and first.is_held and first.state == NEW:
                self.core.pool.submit(first)

    def _count(self) -> None:
        run, identity, tally = self.run, self.version.identity, self.tenant.tally
        self.planning_ns = self.ahead_ns
        if run is not None:
            self.planning_ns = run.planning_ns + (0 if self.step else self.ahead_ns)
            if self.outputs is None and not self.verdict:
                self.outputs = run.outputs
                try:
                    run.conclude()
                except ManylaneError as error:
                    self.error = error
        status: Status = "ok"
        if self.verdict or self.error:
            status = self._explain()
        self.status = status
        tally.counts[status] += 1
        identity.tally.counts[status] += 1
        identity.tally.cpu_ns += self.cpu_ns
        if status == "ok":
            latency_ns = self.ended_ns - self.submitted_ns
            tally.latencies_ns.append(latency_ns)
            identity.tally.latencies_ns.append(latency_ns)
            if run and (plan := run.plan):
                # One run that was interrupted, or found the caches cold, says little of the next.
                plan.expected_ns = min(
                    self.cpu_ns - self.ahead_ns, plan.expected_ns * 5 // 4 + 1000
                )
        if self.stretch_rows is not None or status != "ok":
            self._log(status)

    def _explain(self) -> Status:
        """Makes `error` one of Manylane's, and gives the request's status."""
        name, error = f"network {self.occupant.name!r}", self.error
        if error is None and self.verdict == FAILED:
            assert self.run is not None
            error = self.run.fault()
        if error is None:
            return self._explain_stop(name)
        if not isinstance(error, Exception):
            return "cancelled"
        if isinstance(error, Deadlock):
            error = UsageError(
                f"{name}: run was called inside another run, and no thread is left for it: "
                "call it outside the callback or signal handler"
            )
        elif (
            isinstance(error, InputError)
            and self.values
            and (conflict := self.model.ports.label_conflict(self.values))
        ):
            error = InputError(f"{error} (dimension {conflict})")
        self.error = classify(name, error)
        return "refused" if isinstance(self.error, OverloadedError) else "failed"

    def _explain_stop(self, name: str) -> Status:
        if not self.occupant.resident:
            self.core.lobby.bring_back(self.occupant)  # Or impatient callers never get it.
        if self.verdict == TIMED_OUT:
            seconds = (self.deadline_ns - self.submitted_ns) / 1e9
            stage = "running" if self.started_ns else "waiting to start"
            self.error = DeadlineError(f"{name}: the timeout of {seconds:g} s passed while {stage}")
            return "timeout"
        cut_short = "the runtime was closed during the request"
        reason = cut_short if self.core.is_cut_short else "the request was cancelled"
        self.error = UsageError(f"{name}: {reason}")
        return "cancelled"

    def _log(self, status: Status) -> None:
        identity, run, rows = self.version.identity, self.run, self.stretch_rows
        started_ns = self.started_ns or self.ended_ns
        inputs = zip(self.model.ports.inputs, self.values, strict=False)
        record = RunRecord(
            status,
            self.tenant.name,
            self.priority.name,
            self.submitted_ns,
            self.context,
            {info.name: getattr(value, "shape", None) for info, value in inputs},
            queue_ns=max(0, started_ns - self.submitted_ns - self.ahead_ns),
            planning_ns=self.planning_ns,
            run_ns=max(0, self.active_ns - self.planning_ns + self.ahead_ns),
            preempted_ns=max(0, self.ended_ns - started_ns - self.active_ns),
            cpu_ns=self.cpu_ns,
            slices=() if rows is None else rows[: self.slices].tolist(),
            batch=self.batch,
            layers=self.model.program.layers,
        )
        profiler = None if rows is None else identity.profiler
        if profiler is not None and run is not None:
            record.layer_ns, record.layer_costs = run.layer_ns, run.layer_costs
        error = None if status == "cancelled" else self.error
        self.core.events.inference_ended(identity.label, record, profiler, error)


class _Reservation:
    """Its bytes are set aside for as long as it lives."""


def _release(payer: Any, nbytes: int) -> None:
    payer.aside -= nbytes
