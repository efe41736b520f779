"""The server's own events, which go through the runtime's log. `docs/logs.md` describes them."""

from __future__ import annotations

import logging
import time
from typing import Any

from manylane import Runtime
from manylane.profiling.delivery import Level

REFUSALS_PER_SECOND = 20
"""For each tenant and status. A flood of refusals must cost little, and hide no other."""


class Journal(logging.Handler):
    """It never waits for the log. As a handler, it takes over other libraries' complaints."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(logging.WARNING)
        self._core = runtime._core
        self._recent: dict[object, tuple[int, int, int]] = {}
        """By kind of event: a second, how many were logged in it, and how many since were not."""
        self._ignored: dict[str, str] = {}

    def note(self, name: str, level: Level = "info", **fields: Any) -> None:
        if self._core.events.wants(level):
            self._core.start_logging()
            self._core.events.server(name, level, fields, name in ("access", "refused"))

    def note_some(self, kind: object, name: str, **fields: Any) -> None:
        second, logged, suppressed = self._recent.get(kind, (0, 0, 0))
        logged = logged if second == (now := int(time.monotonic())) else 0
        if logged < REFUSALS_PER_SECOND:
            self.note(name, "warning", **fields, suppressed=suppressed)
        self._recent[kind] = now, logged + 1, (suppressed + 1) * (logged >= REFUSALS_PER_SECOND)

    def note_ignored(self, reasons: dict[str, str]) -> None:
        """Each file once."""
        for file, reason in reasons.items() - self._ignored.items():
            self.note("file_ignored", "warning", file=file, reason=reason)
        self._ignored |= reasons

    def emit(self, record: logging.LogRecord) -> None:
        self.note_some(record.name, "error", source=record.name, error=self.format(record))
