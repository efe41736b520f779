"""A run of a network as a job, and how Python advances one that machine code cannot."""

from __future__ import annotations

from functools import partial

import numpy as np

from manylane.errors import OverloadedError
from manylane.graph import Array, Value
from manylane.runtime.accounts import Claim
from manylane.runtime.arenas import arena_size
from manylane.runtime.conversion import obstacle
from manylane.runtime.core import Core
from manylane.runtime.library import Model
from manylane.runtime.meter import Meter
from manylane.runtime.pages import unpooled_array
from manylane.runtime.version import TenantState, Version
from manylane.vm import Lane, Run
from manylane.vm.plan import Plan, data_address
from manylane.vm.run import Empty
from manylane.vm.segment import LinkedSegment
from manylane_workers.rules import orders
from manylane_workers.rules.ledger import SMALL_BYTES
from manylane_workers.rules.state import BLOCKED, FINISHED, MAX_STRETCHES, PAUSED, PROVIDED

LEAST_METERED_BYTES = 64 << 10


class NoRoomYet(Exception):
    """The run needs more memory than there is now."""


class Execution(Claim):
    """Runs a version's program on some values, within the memory budgets.

    One whose `step` is set has its plan and outputs already. It comes to `advance` only if the pool
    finds no memory at hand for it.
    """

    __slots__ = ("core", "model", "outputs", "run", "tenant", "values", "version")
    core: Core
    version: Version
    model: Model
    tenant: TenantState
    values: list[Value]
    run: Run | None
    outputs: list[Value] | None
    out: dict[int, Array] | None = None
    """The caller's arrays, by output position."""
    stretch_rows: Array | None = None
    """What `stretches` points to, if the run is timed."""
    copied_bytes = 0
    """Extra memory that is not its outputs."""
    _meter: Meter | None = None
    has_needed_python = _has_waited = _is_borrowed = False

    def be_timed(self) -> None:
        self.stretch_rows = np.empty((MAX_STRETCHES, 3), np.int64)
        self.stretches = data_address(self.stretch_rows)

    def new_run(self) -> Run:
        """An array of `out` that kernels cannot write is filled from one that they can."""
        out = self.out and {at: np.asarray(x) for at, x in self.out.items() if not obstacle(x)}
        return Run(self.model.program, self.values, out, self.stretch_rows is not None)

    def extra_for(self, plan: Plan) -> int:
        written_in_place = [x.nbytes for x in (self.out or {}).values() if not obstacle(x)]
        return plan.output_bytes - sum(written_in_place) + self.copied_bytes

    def advance(self, lane: Lane, until_ns: int, borrowed: bool) -> int:
        self.has_needed_python, self._is_borrowed = True, borrowed
        run = self.run = self.run or self.new_run()
        helped_ns = run.assisted_ns
        try:
            if self.step:
                self._lease()
                self._recruit(run)
                return PROVIDED
            if not self._advance(run, lane, until_ns):
                return PAUSED
        except NoRoomYet:
            # Waiting with half a run's memory could deadlock. Runs are repeatable, so begin again.
            self.let_go()
            if self.is_nested:
                reason = "its memory is held by the run that it was called from, or by others"
                raise OverloadedError(f"network {self.occupant.name!r}: {reason}") from None
            self.core.lobby.wait(self)
            return BLOCKED
        finally:
            self.unbilled_ns += run.assisted_ns - helped_ns
        self.outputs = run.outputs
        for position, array in (self.out or {}).items():
            if obstacle(array):
                run.copy_out(position, array, run.outputs[position])
        return FINISHED

    def require(self, nbytes: int) -> int:
        """The run's arena, for the segment that it is about to walk."""
        if nbytes > self.arena_bytes:
            self.arena_bytes = arena_size(nbytes)
            self._lease()
        self._recruit(self.run)
        return self.core.memory.arenas.start_of(self)

    def begin(self, run: Run, body: LinkedSegment, plan: Plan, empty: Empty = np.empty) -> int:
        return run.begin(body, plan, empty)

    def let_go(self) -> None:
        """Before it waits for room."""
        self.run, self._has_waited = self.run if self.step else None, True
        self.put_meter_back()

    def put_meter_back(self) -> None:
        meter, self._meter = self._meter, None
        if meter:
            meter.put_back()

    def _advance(self, run: Run, lane: Lane, until_ns: int) -> bool:
        if not self.leased_ns:
            self._lease()
        body = self.model.program.body
        if isinstance(body, LinkedSegment):
            if run.plan is None:
                plan = run.plan_for(body, self.values)
                self.arena_bytes, self.extra_bytes = (
                    arena_size(plan.arena_bytes),
                    self.extra_for(plan),
                )
                self._lease()
                self.begin(run, body, plan, unpooled_array if self.payer.strict else np.empty)
            return run.advance(lane, self, until_ns)
        if not self._meter:
            if self._is_borrowed or not (self.payer.given_budget or self.core.total.given_budget):
                return run.advance(lane, self, until_ns)
            self._meter = Meter.take(self.payer.strict)
        self._meter.set_limit(self.extra_lent - self.copied_bytes)
        finished = self._meter.call(partial(run.advance, lane, self, until_ns), self._grow)
        used = self._meter.used
        if not (finished or self._has_waited) and self.extra_bytes > 4 * used + SMALL_BYTES:
            self._want(used, used + LEAST_METERED_BYTES)
            self._lease()
        return finished

    def _recruit(self, run: Run | None) -> None:
        if run and run.plan and run.plan.parallel and self.core.threads > 1:
            self.parallel = True
            self.core.pool.order(orders.RECRUIT, self)

    def _grow(self, array_bytes: int) -> int:
        """Asks for more than is wanted, so as to ask seldom, and seldom to begin again."""
        self._want(array_bytes, max(array_bytes // 8, LEAST_METERED_BYTES))
        try:
            self._lease()
        except NoRoomYet:
            self._want(array_bytes, array_bytes)
            raise
        return self.extra_lent - self.copied_bytes

    def _want(self, array_bytes: int, slack_bytes: int) -> None:
        self.extra_bytes = self.copied_bytes + array_bytes + slack_bytes
        self.slack_bytes = slack_bytes

    def _lease(self) -> None:
        if not self.core.memory.provide_in_haste(self, may_move=not self._is_borrowed):
            raise NoRoomYet
