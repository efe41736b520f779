"""A request to a network that has state.

Its run reads the committed arrays and never changes them: it writes new ones, or past the end of a
cache. They are committed when the caller is given the answer, and not before.
"""

from __future__ import annotations

import operator
from itertools import compress, count

import numpy as np

from manylane.errors import InputError, UsageError
from manylane.graph import Array
from manylane.runtime.conversion import check_array
from manylane.runtime.handles import WorkingMemory
from manylane.runtime.outputs import Outputs
from manylane.runtime.request import Request
from manylane.runtime.rooms import Rooms, bytes_of, new_rooms
from manylane.runtime.state_values import first_values
from manylane.vm import Lane, Run
from manylane.vm.plan import Plan
from manylane.vm.run import Empty
from manylane.vm.segment import LinkedSegment
from manylane_workers.rules import orders


class StatefulRequest(Request):
    """Its `values` end with the state, unless that is evicted or the request waits for room."""

    has_state = True
    _turn = 0
    _before: list[Array]
    _serving: Rooms | None = None
    """What `extra_for` has found of the state's own rooms, for `begin`."""
    _rooms: Rooms | None = None
    """Where its outputs of state are, if any of them can grow there."""
    _may_extend = True

    def take(self, handle: WorkingMemory) -> None:
        super().take(handle)
        state = handle._state
        assert state is not None
        with self.core.pool.lock:
            handle._check_fresh(self.version)
            if self.is_over:
                return
            if state.owner is not self.payer:
                self.core.memory.states.hand_to(state, self.payer)
            self._turn = state.turn = state.turn + 1
            self.carried, self.pins_state = state, state.resident
            state.claim, state.is_parked = self, False

    def prepare(self, detach: bool, is_alone: bool) -> None:
        if self.carried and not self.pins_state:
            self._leave_to_a_worker(detach)
        else:
            self._take_state()
            super().prepare(detach, is_alone)

    def extra_for(self, plan: Plan) -> int:
        self._serving = rooms = self._rooms_that_serve(plan)
        kept = compress(self._before, rooms.grows) if rooms else ()
        return super().extra_for(plan) - sum(map(bytes_of, kept))

    def begin(self, run: Run, body: LinkedSegment, plan: Plan, empty: Empty = np.empty) -> int:
        shapes, dtypes = plan.shapes[-len(self._before) :], plan.dtypes[-len(self._before) :]
        rooms = self._serving
        if not rooms:
            if not (self.carried and any(extends := self._extends(plan))):
                return run.begin(body, plan, empty)
            rooms = new_rooms(plan.output_sizes[-len(shapes) :], extends)
        self._rooms = rooms
        return run.begin(body, plan, empty, rooms.arrays(shapes, dtypes))

    def advance(self, lane: Lane, until_ns: int, borrowed: bool) -> int:
        with self.core.pool.lock:
            pass  # `unpin_state` may be under way.
        if self.run and self.run.needs_own_outputs:
            self.run, self._may_extend = None, False
        return super().advance(lane, until_ns, borrowed)

    def let_go(self) -> None:
        del self.values[len(self.model.ports.inputs) :]
        self.step = self.task = 0
        self._before, self._rooms, self._serving, self.pins_state = [], None, None, False
        super().let_go()

    def unpin_state(self) -> bool:
        if is_recalled := bool(self.core.pool.order(orders.RECALL, self)):
            self.let_go()
        return is_recalled

    def finish(self) -> None:
        super().finish()
        if (state := self.carried) and state.claim is self:
            if self.handle and self.handle._is_closed:
                self.core.memory.states.clear(state)
            state.claim = None

    def result(self) -> Outputs:
        if self.error is None and self.outputs is not None:
            shown = len(self.model.ports.outputs)
            self.outputs, after = self.outputs[:shown], self.outputs[shown:]
            if self.carried:
                self._commit(after)
        return super().result()

    def _advance(self, run: Run, lane: Lane, until_ns: int) -> bool:
        if len(self.values) == len(self.model.ports.inputs):
            self._lease()
            self._take_state()
        return super()._advance(run, lane, until_ns)

    def _take_state(self) -> None:
        slots = self.model.program.executable.state
        self._before = (self.carried and self.carried.values) or first_values(slots, self.values)
        self.values += self._before

    def _extends(self, plan: Plan) -> list[bool]:
        first, extended = len(self.model.ports.inputs), plan.extended[-len(self._before) :]
        return [*map(operator.eq, extended, count(first))]

    def _rooms_that_serve(self, plan: Plan) -> Rooms | None:
        """The state's own, if each cache can grow where it is."""
        rooms = self.carried.rooms if self.carried and self._may_extend else None
        if not rooms or rooms.grows != self._extends(plan):
            return None
        sizes = plan.output_sizes[-len(rooms.sizes) :]
        return rooms if all(map(operator.le, sizes, rooms.sizes)) else None

    def _commit(self, after: list[Array]) -> None:
        core, state, slots = self.core, self.carried, self.model.program.executable.state
        assert state is not None and self.handle is not None
        rooms = self._rooms
        for at in rooms.others if rooms else range(len(after)):
            if slots[at].may_be_omitted and not after[at].size:
                after[at] = self._before[at]
            elif after[at].shape != self._before[at].shape and not slots[at].is_turned:
                try:
                    check_array(slots[at].info, after[at])
                except InputError as error:
                    raise InputError(f"the new state does not fit: {error}") from None
        with core.pool.lock:
            if state.turn != self._turn:
                if not self.handle._is_closed:
                    raise UsageError("the handle was used again before this request had returned")
            elif self.version.drained:
                core.memory.states.clear(state)
                state.home = self.version.states
            elif not state.owner.is_forgotten:
                core.memory.states.put(state, self.version.states, after, rooms)
                core.lobby.watch_if_over(state.owner, core.total)
