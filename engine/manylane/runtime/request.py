"""A request: one caller's run of a network, from its acceptance to its answer."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from contextvars import Context, copy_context
from time import monotonic_ns, thread_time_ns
from typing import Any

import numpy as np

from manylane.errors import DeadlineError, InputError, ManylaneError, OverloadedError, UsageError
from manylane.executable.layout import UNPOOLED_BYTES
from manylane.faults import classify
from manylane.profiling.records import RunRecord, Status
from manylane.runtime.arenas import arena_size
from manylane.runtime.conversion import obstacle
from manylane.runtime.copies import SHARED_BYTES
from manylane.runtime.core import Core
from manylane.runtime.execution import Execution
from manylane.runtime.handles import WorkingMemory
from manylane.runtime.options import Priority
from manylane.runtime.outputs import Outputs
from manylane.runtime.version import TenantState, Version
from manylane.vm import Run
from manylane.vm.plan import Plan
from manylane.vm.segment import LinkedSegment
from manylane_workers.pool import Deadlock
from manylane_workers.rules import state
from manylane_workers.rules.convoys import MOST_MEMBERS
from manylane_workers.rules.records import fields_of
from manylane_workers.rules.state import FAILED, MAX_STRETCHES, NEVER, NEW, RUNNING, TIMED_OUT

MOST_PLAN_BYTES = 2 << 20
"""A plan takes about a millisecond for each megabyte. A larger one is left to a worker."""
MOST_PLANS_AHEAD_BYTES = 32 << 20
MOST_OUTPUTS_AHEAD_BYTES = 1 << 30
"""What a tenant's waiting requests may hold. Outputs take no pages until they are written."""
SMALL_OUTPUT_BYTES = 1 << 10
"""No more than the request itself takes, and quick to turn into Python's values."""

_ORIGIN, _ORIGIN_AT = fields_of(state.Job, "queue", "expected_ns")
_WORK, _WORK_AT = fields_of(state.Job, "expected_ns", "parallel")
_ENDING, _ENDING_AT = fields_of(state.Job, "verdict", "cpu_ns")


class Request(Execution):
    """It is in `version.requests`, and uses its handle, from its acceptance until its `finish`."""

    __slots__ = ("ahead_ns", "context", "priority", "times_ns")
    context: Context
    priority: Priority
    ahead_ns: int
    """Time spent on planning before it was submitted."""
    times_ns: tuple[int, int, int] | None
    """Those of its `Timing`, once it has been counted."""
    handle: WorkingMemory | None = None
    line: OrderedDict[Request, None] | None = None
    """The requests of a network that runs one at a time. The first has its turn."""
    group: Any = None
    """The batch that it is in."""
    batch = 1
    record: RunRecord | None = None
    """What was logged of it."""
    has_state = False
    is_run = True
    """False for one that only stands for others."""
    is_part = False
    """Whether another request stands for it in its tenant's `max_pending`."""

    def open(
        self,
        core: Core,
        version: Version,
        tenant: TenantState,
        priority: Priority,
        timeout: float | None,
    ) -> None:
        """With the pool's lock. From here on the request counts, and its version waits for it."""
        self.core, self.version, self.model = core, version, version.model
        self.tenant, self.priority, self.context = tenant, priority, copy_context()
        self.payer, self.occupant = payer, occupant = tenant.account, version.occupant
        self.run = self.outputs = self.times_ns = None
        self.values, self.ahead_ns, now = [], 0, monotonic_ns()
        deadline_ns = NEVER if timeout is None else now + int(timeout * 1e9)
        queue = tenant.queue_addresses[priority]
        _ORIGIN.pack_into(
            self, _ORIGIN_AT, queue, payer.address, occupant.address, now, deadline_ns, NEVER
        )
        core.pool.accept(self, tenant.batches if self.is_part else tenant.pending)
        version.requests[self] = None
        if (
            (profiler := version.identity.profiler).enabled
            and self.is_run
            and profiler.samples_next()
        ):
            self.be_timed()
        if len(tenant.pending) > tenant.max_pending and not self.is_part:
            raise OverloadedError(
                f"network {occupant.name!r}: tenant {tenant.name!r} already has "
                f"its max_pending of {tenant.max_pending:,} requests"
            )

    def prepare(self, detach: bool, is_alone: bool) -> None:
        """Refuses what will not fit, takes the inputs, and if it can makes itself all machine code.

        With `detach`, the caller may change its arrays afterwards.
        """
        program, core = self.model.program, self.core
        body, budget = program.body, self.payer.given_budget or core.total.given_budget
        if type(body) is not LinkedSegment or body.plan_bytes > MOST_PLAN_BYTES:
            self._leave_to_a_worker(detach)
            return
        run = self.new_run()
        plan = run.plan_for(body, self.values)
        arena_bytes = arena_size(plan.arena_bytes)
        has_own_outputs = self.out or self.has_state
        extra_bytes = self.extra_for(plan) if has_own_outputs else plan.output_bytes
        if run.planning_ns:
            self.unbilled_ns = self.ahead_ns = run.planning_ns
        if budget:
            self.arena_bytes, self.extra_bytes = arena_bytes, extra_bytes
            core.memory.spare_bytes(self)
        if (budget or self.occupant.owner.given_budget) and not self.occupant.resident:
            self.may_borrow = False
        self._take_inputs(detach)
        step = task = 0
        is_plain = not (self.out or self.ahead_ns or extra_bytes > SMALL_OUTPUT_BYTES)
        if is_alone and (is_plain or self._may_begin(body, extra_bytes, budget or NEVER)):
            self.run, step, task = run, body.step, self.begin(run, body, plan)
        is_parallel = plan.parallel and core.threads > 1
        _WORK.pack_into(
            self, _WORK_AT, plan.expected_ns, arena_bytes, extra_bytes, step, task, is_parallel
        )
        if step and plan.burden_ns:
            self._join_route(plan)

    def take(self, handle: WorkingMemory) -> None:
        self.handle = handle
        handle._enter(self)

    def is_waiting_to_start(self) -> bool:
        return not self.started_ns and self.state != RUNNING

    def finish(self) -> None:
        core, version, occupant = self.core, self.version, self.occupant
        if core.lobby.accounts or self.leased_ns:
            core.lobby.leave(self)
        if occupant.resident:
            occupant.owner.residents.move_to_end(occupant)
            core.total.residents.move_to_end(occupant)
        if self.handle or self.line or self.group or self._meter:
            self._leave_others()
        version.leave(self)
        if self.times_ns is None:
            self._count()
        self.run, self.values = None, []

    def result(self) -> Outputs:
        if self.error is not None:
            try:
                raise self.error
            finally:
                self.error = None  # The traceback refers to this request; leave no cycle.
        outputs = self.outputs
        assert outputs is not None and self.times_ns is not None
        if self.out:
            for position, array in self.out.items():
                outputs[position] = array
        return Outputs(self.model.ports.positions, outputs, self.times_ns)

    def _leave_to_a_worker(self, detach: bool) -> None:
        if self.payer.given_budget or self.core.total.given_budget:
            self.core.memory.spare_bytes(self)
            self.may_borrow = False  # It may be metered.
        self._take_inputs(detach)

    def _join_route(self, plan: Plan) -> None:
        """A convoy forms in machine code, which can lend arenas and cannot make them."""
        self.route, self.burden_ns = plan.route, plan.burden_ns
        if (waiting := len(self.version.requests)) > 1:
            self.core.memory.stock(self, min(waiting, MOST_MEMBERS))

    def _may_begin(self, body: LinkedSegment, output_bytes: int, budget: int) -> bool:
        """Whether it may hold its plan and outputs while it waits, and needs nothing afterwards."""
        ahead = len(self.pending) - 1
        plan_bytes = body.plan_bytes if self.ahead_ns else 0
        return (
            ahead * output_bytes <= min(MOST_OUTPUTS_AHEAD_BYTES, budget // 8)
            and ahead * plan_bytes <= min(MOST_PLANS_AHEAD_BYTES, budget // 16)
            and (output_bytes <= SMALL_OUTPUT_BYTES or not self.model.program.wrappers)
            and not (self.payer.strict and output_bytes >= UNPOOLED_BYTES)
            and not (self.out and any(map(obstacle, self.out.values())))
        )

    def _take_inputs(self, detach: bool) -> None:
        values, payer = self.values, self.payer
        reserve = self._reserve if payer.given_budget and payer.strict else None
        for index in range(len(self.model.ports.inputs)):
            value = values[index]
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
        verdict, started_ns, ended_ns, active_ns, cpu_ns = _ENDING.unpack_from(self, _ENDING_AT)
        run, identity, tally = self.run, self.version.identity, self.tenant.tally
        submitted_ns, ahead_ns, planning_ns = self.submitted_ns, self.ahead_ns, 0
        if self.outputs is None and run and not verdict:  # Machine code has done it all.
            self.outputs = run.outputs
            if self.model.program.wrappers:
                self._conclude(run)
        elif run and not self.step:
            planning_ns = run.planning_ns
        status = self._explain() if verdict or self.error else "ok"
        queue_ns = (started_ns or ended_ns) - submitted_ns - ahead_ns
        self.times_ns = queue_ns, active_ns - planning_ns, cpu_ns
        tally.counts[status] += 1
        identity.tally.counts[status] += 1
        identity.tally.cpu_ns += cpu_ns
        if status == "ok":
            tally.latencies_ns.append(ended_ns - submitted_ns)
            identity.tally.latencies_ns.append(ended_ns - submitted_ns)
            if run and (plan := run.plan) and not (self.has_needed_python and self.step):
                # One run that was interrupted, or found the caches cold, says little of the next.
                most_ns = plan.expected_ns * 5 // 4 + 1000
                plan.expected_ns = cpu_ns - ahead_ns if cpu_ns < most_ns else most_ns
        if self.stretch_rows is not None or status != "ok":
            self._log(status, self.times_ns, ahead_ns + planning_ns)

    def _conclude(self, run: Run) -> None:
        try:
            run.conclude()
        except ManylaneError as error:
            self.error = error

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

    def _log(self, status: Status, times_ns: tuple[int, int, int], planning_ns: int) -> None:
        identity, run, rows = self.version.identity, self.run, self.stretch_rows
        started_ns = self.started_ns or self.ended_ns
        inputs = zip(self.model.ports.inputs, self.values, strict=False)
        record = self.record = RunRecord(
            status,
            self.tenant.name,
            self.priority.name,
            self.submitted_ns,
            self.context,
            {info.name: getattr(value, "shape", None) for info, value in inputs},
            queue_ns=max(0, times_ns[0]),
            planning_ns=planning_ns,
            run_ns=max(0, times_ns[1]),
            preempted_ns=max(0, self.ended_ns - started_ns - self.active_ns),
            cpu_ns=self.cpu_ns,
            slices=() if rows is None else rows[: self.slices].tolist(),
            batch=self.batch,
            convoy=max(self.company, 1),
            layers=self.model.program.layers,
        )
        profiler = None if rows is None else identity.profiler
        if profiler is not None:
            # Past the last slice that was noted, nothing tells when it ran and when it waited.
            end_ns = self.ended_ns if self.slices < MAX_STRETCHES else record.slices[-1][2]
            record.delays = self.core.history.delays(self.submitted_ns, end_ns, record.slices)
        if profiler is not None and run is not None:
            record.layer_ns, record.layer_costs = run.layer_ns, run.layer_costs
        error = None if status == "cancelled" else self.error
        self.core.events.inference_ended(identity.label, record, profiler, error)


class _Reservation:
    """Its bytes are set aside for as long as it lives."""


def _release(payer: Any, nbytes: int) -> None:
    payer.aside -= nbytes
