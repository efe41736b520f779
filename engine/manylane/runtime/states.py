"""The state store: what handles carry, counted in the budgets, in memory or on disk.

The pool's lock guards each `State`. The disk is used under the weight store's lock, which comes
first, and is only ever written or freed on the runtime's own threads.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from manylane.graph import Array
from manylane.runtime.accounts import Account, Spilled, State
from manylane.runtime.rooms import Rooms, bytes_of
from manylane.runtime.weights import WeightStore
from manylane_workers import Keeper, Pool


class StateStore:
    def __init__(self, total: Account, store: WeightStore, pool: Pool, keeper: Keeper) -> None:
        self._total, self._store, self._pool, self._keeper = total, store, pool, keeper

    def put(
        self,
        state: State,
        home: dict[State, None],
        values: list[Array],
        rooms: Rooms | None = None,
    ) -> None:
        """With the pool's lock."""
        nbytes = sum(map(bytes_of, values))
        self.clear(state)
        state.values, state.rooms, state.nbytes = values, rooms, nbytes
        state.home, home[state], state.owner.states[state] = home, None, None
        self.count(state, True)

    def clear(self, state: State) -> None:
        """With the pool's lock. It puts a state back to its start."""
        self.count(state, False)
        if state.spilled:
            self._keeper.submit(partial(self._free, state.spilled))
        state.owner.states.pop(state, None)
        if state.home is not None:
            state.home.pop(state, None)
        state.home, state.values, state.rooms, state.spilled = None, [], None, []
        state.nbytes, state.resident, state.is_parked = 0, True, False

    def discard(self, state: State) -> None:
        """Any thread may call this at any moment, even the garbage collector."""
        if state.home is not None:
            self._keeper.submit(partial(self._clear_unlocked, state))

    def hand_to(self, state: State, owner: Account) -> None:
        """With the pool's lock."""
        if state.home is not None:
            owner.states[state] = state.owner.states.pop(state, None)
            owner.count_state(state, state in state.owner.residents)
            state.owner.count_state(state, False)
        state.owner = owner

    def count(self, state: State, is_resident: bool) -> None:
        """With the pool's lock."""
        state.owner.count_state(state, is_resident)
        self._total.count_state(state, is_resident)

    def read(self, state: State) -> list[Array]:
        """Its values, which the caller must not change, wherever they are."""
        if values := state.values:
            return values
        with self._store.lock:
            return state.values or self._read(state.spilled)

    def evict(self, state: State) -> None:
        """For one that is marked as not resident. If the disk refuses, it is resident again."""
        values, spilled = state.values, list[Spilled]()
        try:
            for value in () if state.resident else values:
                offset = self._store.spill.write(_bytes(value)) if value.size else 0
                spilled.append(Spilled(value.shape, value.dtype, offset, value.nbytes))
        except BaseException:
            with self._pool.lock:
                if state.values is values:
                    state.resident = True
                    self.count(state, True)
            self._free(spilled)
            raise
        with self._pool.lock:
            if state.values is values and not state.resident:  # or it has been set meanwhile
                state.values, state.rooms, state.spilled = [], None, spilled
                return
        self._free(spilled)

    def restore(self, state: State) -> None:
        """For one that is counted again already."""
        spilled = state.spilled
        try:
            values = self._read(spilled)
        except BaseException:
            with self._pool.lock:
                self.count(state, state.resident and state.home is not None)
            raise
        with self._pool.lock:
            if state.spilled is not spilled or state.resident:
                return
            state.values, state.spilled, state.resident = values, [], True
        self._free(spilled)

    def _clear_unlocked(self, state: State) -> None:
        with self._pool.lock:
            self.clear(state)

    def _read(self, spilled: Sequence[Spilled]) -> list[Array]:
        values = [np.empty(each.shape, each.dtype) for each in spilled]
        for value, each in zip(values, spilled, strict=True):
            if each.nbytes:
                self._store.spill.read(each.offset, _bytes(value))
        return values

    def _free(self, spilled: Sequence[Spilled]) -> None:
        with self._store.lock:
            for each in spilled:
                if each.nbytes:
                    self._store.spill.free(each.offset, each.nbytes)


def _bytes(value: Array) -> Array:
    return value.reshape(-1).view(np.uint8)
