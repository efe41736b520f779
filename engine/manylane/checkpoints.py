"""How work deep in a load lets whoever watches over it stop it, slow it and count its memory.

Both functions may wait or raise, so they are for places that hold no lock.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import Protocol

LAYER_BYTES = 32 << 10
"""What to `spend` for each layer: about the most that its objects take while it is compiled."""


class Watcher(Protocol):
    def checkpoint(self) -> None: ...

    def spend(self, nbytes: int) -> None: ...


WATCHER: ContextVar[Watcher | None] = ContextVar("manylane watcher", default=None)


def checkpoint() -> None:
    if watcher := WATCHER.get():
        watcher.checkpoint()


def spend(nbytes: int) -> None:
    """To be called before taking memory that is not NumPy's, and is kept to the end of the work."""
    if watcher := WATCHER.get():
        watcher.spend(nbytes)
