"""Working memory handles."""

from __future__ import annotations


class WorkingMemory:
    """The right to one run at a time, from `Network.create_working_memory`.

    Its runs borrow their memory as others do, so between them it holds none. It follows its network
    through replacements.
    """

    __slots__ = ("_network_id", "_user")

    def __init__(self, network_id: str) -> None:
        self._network_id = network_id
        self._user: dict[None, object] = {}

    def _enter(self, request: object) -> bool:
        """Says whether the handle was free. One atomic step both tests and takes it."""
        return self._user.setdefault(None, request) is request

    def _leave(self, request: object) -> None:
        if self._user.get(None) is request:
            del self._user[None]
