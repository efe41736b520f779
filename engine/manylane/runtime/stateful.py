"""A request to a network that has state.

Its run reads the committed arrays and never changes them: it writes new ones, or past the end of a
cache. They are committed when the caller is given the answer, and not before.
"""

from __future__ import annotations

import numpy as np

from manylane.errors import InputError, UsageError
from manylane.graph import Array
from manylane.runtime.conversion import check_array
from manylane.runtime.handles import WorkingMemory
from manylane.runtime.outputs import Outputs
from manylane.runtime.request import Request
from manylane.runtime.state_values import first_values, new_rooms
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
    _rooms: list[Array | None] | None = None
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
        rooms = self._rooms_that_serve(plan) or ()
        kept = [x.nbytes for x, room in zip(self._before, rooms, strict=False) if room is not None]
        return super().extra_for(plan) - sum(kept)

    def begin(self, run: Run, body: LinkedSegment, plan: Plan, empty: Empty = np.empty) -> int:
        kinds, extends = plan.outputs[-len(self._before) :], self._extends(plan)
        if not (self.carried and any(extends)):
            return run.begin(body, plan, empty)
        self._rooms = rooms = self._rooms_that_serve(plan) or new_rooms(
            [kind if grows else None for kind, grows in zip(kinds, extends, strict=True)]
        )
        last = [np.ndarray(*kind, room) for kind, room in zip(kinds, rooms, strict=True)]
        return run.begin(body, plan, empty, last)

    def advance(self, lane: Lane, until_ns: int, borrowed: bool) -> int:
        with self.core.pool.lock:
            pass  # `unpin_state` may be under way.
        if self.run and self.run.needs_own_outputs:
            self.run, self._may_extend = None, False
        return super().advance(lane, until_ns, borrowed)

    def let_go(self) -> None:
        del self.values[len(self.model.ports.inputs) :]
        self.step = self.task = 0
        self._before, self._rooms, self.pins_state = [], None, False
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
            count = len(self.model.ports.outputs)
            self.outputs, after = self.outputs[:count], self.outputs[count:]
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
        return [position == at for at, position in enumerate(extended, first)]

    def _rooms_that_serve(self, plan: Plan) -> list[Array | None] | None:
        """The state's own, if each cache can grow where it is."""
        rooms = self.carried.rooms if self.carried and self._may_extend else []
        if [room is not None for room in rooms] != self._extends(plan):
            return None
        pairs = zip(rooms, plan.output_sizes[-len(rooms) :], strict=True)
        return rooms if all(room is None or size <= len(room) for room, size in pairs) else None

    def _commit(self, after: list[Array]) -> None:
        core, state, slots = self.core, self.carried, self.model.program.executable.state
        assert state is not None and self.handle is not None
        rooms = self._rooms or [None] * len(after)
        for at in [at for at, room in enumerate(rooms) if room is None]:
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
