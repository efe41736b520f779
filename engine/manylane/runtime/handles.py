"""Working memory handles."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

from manylane.errors import OverloadedError, UsageError
from manylane.graph import Array
from manylane.runtime import state_values
from manylane.runtime.accounts import State
from manylane.runtime.core import Core
from manylane.runtime.version import Version


class WorkingMemory:
    """The right to one run at a time, and the state that its runs carry from one to the next.

    It comes from `Network.create_working_memory`, and follows its network through replacements.
    Its runs borrow their other memory as all runs do, so between them it holds only its state.
    """

    __slots__ = ("__weakref__", "_core", "_current", "_is_closed", "_network_id", "_state", "_user")

    def __init__(self, core: Core, current: Callable[[], Version]) -> None:
        """`current` gives the version that serves, or raises if there is none."""
        self._state: State | None = None
        self._core, self._current, identity = core, current, (version := current()).identity
        self._network_id, self._is_closed = identity.label.id, False
        self._user: dict[None, object] = {}
        if version.model.program.executable.state:
            self._state = State(identity.owner.account)

    def reset(self) -> None:
        """Goes back to the state in which it started."""
        with self._held() as state, self._core.pool.lock:
            if state:
                self._clear(state)

    def fork(self) -> WorkingMemory:
        """A new handle with a copy of this one's state."""
        with self._held() as state:
            twin = WorkingMemory(self._core, self._current)
            if state and twin._state and (values := self._values(state)):
                twin._state.owner = state.owner
                twin._put(twin._state, [value.copy() for value in values], state.home)
            return twin

    def close(self) -> None:
        """Gives its memory back. A run that is in flight finishes, and commits nothing."""
        self._is_closed = True
        if self._state and not self._core.is_disowned:
            self._core.check_may_enter("close")
            with self._core.pool.lock:
                self._state.turn += 1
                if self._state.claim is None:
                    self._clear(self._state)

    def get_state(self) -> dict[str, Array]:
        """Copies, by input name. Before the first run, an open length such as the batch is one."""
        with self._held() as state:
            slots = self._current().model.program.executable.state
            values = self._values(state) if state else []
            return state_values.shown(slots, values or state_values.first_values(slots, None))

    def set_state(self, arrays: Mapping[str, Any]) -> None:
        """Takes copies of arrays such as `get_state` gives. If it raises, nothing has changed."""
        with self._held() as state:
            version = self._current()
            values = state_values.taken(version.model.program.executable.state, arrays)
            if state:
                self._put(state, values, version.states)

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if self._state:
            self._core.memory.states.discard(self._state)

    def _park(self) -> None:
        """Lets eviction lose its state, and be the first to."""
        with self._held() as state, self._core.pool.lock:
            if state and state.home:
                state.is_parked = True
                for account in (state.owner, self._core.total) if state.resident else ():
                    account.residents.move_to_end(state, last=False)

    def _resume(self, length: int) -> bool:
        """Cuts its caches back to `length` positions, or else resets it and gives False."""
        with self._held() as state, self._core.pool.lock:
            if not state:
                return False
            version, values = self._current(), None
            if state.home is version.states and state.values:
                slots = version.model.program.executable.state
                values = state_values.cut(slots, state.values, length)
            if not values:
                self._clear(state)
            elif 2 * length < len(state.values[0]):  # or its rooms would hide much memory
                self._core.memory.states.put(state, version.states, [x.copy() for x in values])
            else:
                self._core.memory.states.put(state, version.states, values, state.rooms)
            return bool(values)

    def _enter(self, user: object) -> None:
        """One atomic step both tests that it is free, and takes it."""
        if self._is_closed:
            self._check_open()
        if self._user.setdefault(None, user) is not user:
            raise UsageError("the handle is in use: each request in flight needs its own")

    def _leave(self, user: object) -> None:
        if self._user.get(None) is user:
            del self._user[None]

    def _check_fresh(self, version: Version) -> None:
        if self._state and (home := self._state.home) is not None and home is not version.states:
            raise UsageError(
                f"the handle's state is from before network {version.occupant.name!r} was "
                "replaced: call its reset() or set_state()"
            )

    def _check_open(self) -> None:
        if self._is_closed:
            raise UsageError("the handle is closed")

    @contextmanager
    def _held(self) -> Iterator[State | None]:
        self._core.check_may_enter("a handle's method")
        self._current()
        token = object()
        try:
            self._enter(token)
            if self._state:
                self._state.turn += 1
            yield self._state
        finally:
            self._leave(token)

    def _values(self, state: State) -> list[Array]:
        values = self._core.memory.states.read(state)
        self._check_fresh(self._current())
        return values

    def _clear(self, state: State) -> None:
        self._core.memory.states.clear(state)
        self._core.lobby.freed(state.owner)

    def _put(self, state: State, values: list[Array], home: dict[State, None] | None) -> None:
        core, nbytes = self._core, sum(value.nbytes for value in values)
        with core.pool.lock:
            version = self._current()
            if state.owner.is_forgotten:
                state.owner = version.identity.owner.account
            for account in (state.owner, core.total):
                if nbytes > account.budget:
                    raise OverloadedError(
                        f"the state needs {nbytes:,} bytes, but the memory_budget of "
                        f"{account.owner} is {account.budget:,} bytes"
                    )
            if home is version.states:
                core.memory.states.put(state, version.states, values)
                core.lobby.watch_if_over(state.owner, core.total)
            else:  # The network has been replaced meanwhile.
                core.memory.states.clear(state)
                state.home = home
