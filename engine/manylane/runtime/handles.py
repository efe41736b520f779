"""Working memory handles."""

from __future__ import annotations

from manylane.runtime.pages import Arena


class WorkingMemory:
    """The intermediate tensors of one run at a time, from `Network.create_working_memory`.

    It grows to what its runs need, and follows its network through replacements.
    """

    __slots__ = ("_arena", "_network_id", "_user")

    def __init__(self, network_id: str, arena: Arena) -> None:
        self._network_id = network_id
        self._arena = arena
        self._user: dict[None, object] = {}

    def _enter(self, request: object) -> bool:
        """Says whether the handle was free. One atomic step both tests and takes it."""
        return self._user.setdefault(None, request) is request

    def _leave(self, request: object) -> None:
        if self._user.get(None) is request:
            del self._user[None]
