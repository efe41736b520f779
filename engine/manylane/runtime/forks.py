"""A fork waits a little for the loads that are under way.

A load imports modules. A child that was forked meanwhile would have them half made, and locked by a
thread that it does not have. A load that outlasts the wait is past its imports, or is downloading.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

A = TypeVar("A")
T = TypeVar("T")

PATIENCE_SECONDS = 5

_lock = threading.Lock()
_loads: weakref.WeakSet[threading.Event] = weakref.WeakSet()


def ahead_of_forks(load: Callable[[A], T]) -> Callable[[A], T]:
    """Forks wait from now until the result of this has been called, or dropped."""
    ended = threading.Event()
    with _lock:
        _loads.add(ended)

    def call(argument: A) -> T:
        try:
            return load(argument)
        finally:
            ended.set()

    return call


def _wait_for_loads() -> None:
    _lock.acquire()
    deadline = time.monotonic() + PATIENCE_SECONDS
    for ended in [*_loads]:
        ended.wait(deadline - time.monotonic())


def _forget_loads() -> None:
    _loads.clear()
    _lock.release()


os.register_at_fork(
    before=_wait_for_loads, after_in_parent=_lock.release, after_in_child=_forget_loads
)
