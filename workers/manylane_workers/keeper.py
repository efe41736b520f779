"""The keeper: one thread for chores that must keep neither a worker nor a caller waiting."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable
from time import monotonic

from manylane_workers.waiting import Latch

TICK_SECONDS = 0.05
IDLE_TICKS = 2
"""It ticks on for so long without need, or each of a series of requests would have to wake it."""


class Keeper:
    """Does chores in order. It takes no lock, so anyone may give it one, even a signal handler."""

    def __init__(self) -> None:
        self.is_ticking = False
        self._chores: deque[Callable[[], object]] = deque()
        self._news, self._is_closed = Latch(), False

    def submit(self, chore: Callable[[], object]) -> None:
        self._chores.append(chore)
        self._news.open()

    def start_ticking(self) -> None:
        self.submit(self._wind)

    def close(self) -> None:
        """Makes `work` return once the chores submitted so far are done."""
        self._is_closed = True
        self._news.open()

    def work(self, tick: Callable[[], bool]) -> None:
        """`tick` says whether it is still needed."""
        due, idle = 0.0, 0
        while self._chores or not self._is_closed:
            news = self._news = Latch()  # First, so that what is not seen below opens this one.
            if self.is_ticking and monotonic() >= due:
                # Whoever finds it false winds it again, and `tick` sees the work of all others.
                self.is_ticking = idle < IDLE_TICKS
                idle = 0 if _survive(tick) else idle + 1
                self.is_ticking = idle <= IDLE_TICKS
                due, idle = monotonic() + TICK_SECONDS, idle * self.is_ticking
            if self._chores:
                _survive(self._chores.popleft())
            elif not self._is_closed:
                news.wait_blocking(max(due - monotonic(), 0) if self.is_ticking else None)

    def _wind(self) -> None:
        self.is_ticking = True


def _survive(chore: Callable[[], object]) -> object:
    """Too much waits for this thread to let one chore end it, say for want of memory."""
    try:
        return chore()
    except Exception:
        logging.getLogger("manylane").exception("the keeper could not do a chore")
        return True
