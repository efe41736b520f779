"""The bounded queue between those who cause events and the logger.

Guarantees: `put` never blocks and never runs the logger's code. Events are delivered in order,
on one thread. What does not fit, or makes the logger raise, is counted and reported in a
`log.dropped` event. What was accepted before `close` is delivered before delivery ends.
"""

from __future__ import annotations

import logging
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextvars import Context
from typing import Any, Literal, NamedTuple, TypeAlias

from manylane.profiling.records import new_id
from manylane.profiling.spans import trace_fields

SCHEMA = 1
CAPACITY = 16_384
"""Events that may wait. One with many layers counts as several."""
LINGER_SECONDS = 0.02
_BUSY_SECONDS = 0.0005

Fields: TypeAlias = dict[str, Any]
Level: TypeAlias = Literal["info", "warning"]

_STANDARD_LOGGER = logging.getLogger("manylane")
_STANDARD_LOGGER.addHandler(logging.NullHandler())
_STANDARD_LEVELS = {"info": logging.INFO, "warning": logging.WARNING}
_RECORD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class Event(NamedTuple):
    """An event that is not built yet: `build` runs on the delivery thread."""

    name: str
    level: Level
    build: Callable[[], Fields]
    context: Context | None
    time_ns: int
    weight: int = 1
    about_run: bool = False


class EventQueue:
    def __init__(self, logger: Any = None, capacity: int = CAPACITY) -> None:
        self.dropped = 0
        """Events that were lost so far, to a full queue or to a logger that raised."""
        self.runtime_id = ""
        self._logger = logger
        self._capacity = capacity
        self._events: deque[Event] = deque()
        self._load = 0
        self._reported = 0
        self._sink_error: str | None = None
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._closed = threading.Event()

    def wants(self, level: Level) -> bool:
        """False if an event of this level would certainly go unheard."""
        return self._logger is not None or _STANDARD_LOGGER.isEnabledFor(_STANDARD_LEVELS[level])

    def put(self, event: Event) -> None:
        # A flood of runs leaves room for the rare events that explain it.
        room = self._capacity if event.about_run else 2 * self._capacity
        with self._lock:
            if self._load < room:
                self._load += event.weight
                self._events.append(event)
            else:
                self.dropped += 1
        if not self._wake.is_set():
            self._wake.set()

    def close(self) -> None:
        """Lets `deliver_blocking` return once the queue is empty. Any thread may call it."""
        self._closed.set()
        self._wake.set()

    def deliver_blocking(self) -> None:
        """Delivers events on the calling thread, which sleeps while idle, until `close`."""
        self.runtime_id = new_id()  # Not sooner: a runtime may be forked before it starts.
        closed = False
        while not closed:
            self._wake.wait()
            # An event arrives just as its caller wakes up and wants the GIL, so keep out of the
            # way. Events that are then rendered together also share one wake-up and a warm cache.
            self._closed.wait(LINGER_SECONDS)
            self._wake.clear()
            closed = self._closed.is_set()
            self._drain()

    def _drain(self) -> None:
        last_report = last_pause = time.monotonic()
        while self._events:
            event = self._events.popleft()
            self._send_or_count(event)
            with self._lock:
                self._load -= event.weight
            now = time.monotonic()
            if now - last_report > 1:
                self._report_drops()
                last_report = now
            if now - last_pause > _BUSY_SECONDS:
                time.sleep(0)  # Otherwise a worker waits 5 ms for the GIL behind a backlog.
                last_pause = time.monotonic()
        self._report_drops()

    def _send_or_count(self, event: Event) -> None:
        try:
            # A copy, since one context cannot be entered twice and its owner may be inside it.
            (Context() if event.context is None else event.context.copy()).run(self._send, event)
        except BaseException as error:  # A sink that calls sys.exit must not end delivery either.
            self._sink_error = f"{type(error).__name__}: {error}"
            with self._lock:
                self.dropped += 1

    def _report_drops(self) -> None:
        total = self.dropped
        if total == self._reported:
            return
        fields = {"dropped": total - self._reported, "total": total, "error": self._sink_error}
        try:
            self._send(Event("log.dropped", "warning", lambda: fields, None, time.time_ns()))
        except BaseException:
            return  # The next report includes these.
        self._reported = total
        self._sink_error = None

    def _send(self, event: Event) -> None:
        fields = {
            **trace_fields(),
            **_bound_variables(),
            "schema": SCHEMA,
            "time_us": event.time_ns // 1000,
            "pid": os.getpid(),
            "runtime_id": self.runtime_id,
            **event.build(),
        }
        fields.pop("event", None)
        if self._logger is not None:
            getattr(self._logger, event.level)(event.name, **fields)
            return
        # `logging` refuses extra fields that are named like a record's own attributes.
        extra = {f"{k}_" if k in _RECORD_ATTRIBUTES else k: v for k, v in fields.items()}
        _STANDARD_LOGGER.log(_STANDARD_LEVELS[event.level], event.name, extra=extra)


def _bound_variables() -> Fields:
    """The caller's structlog variables, for loggers that do not merge them by themselves."""
    # A program that never imported structlog has bound nothing, and the import is slow.
    module = sys.modules.get("structlog.contextvars")
    return module.get_contextvars() if hasattr(module, "get_contextvars") else {}  # type: ignore[union-attr]
