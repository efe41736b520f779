"""uvicorn's protocol for HTTP, with the bounds in bytes and in time that it lacks.

The application bounds a body that it reads, and an answer as a whole.
"""

from __future__ import annotations

import asyncio
import json
from http import HTTPStatus
from typing import Any, ClassVar

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from manylane.serving import answers
from manylane.serving.journal import Journal

HEAD_SECONDS = 25
"""From a connection's start, or the end of an answer, to the end of the next request's head."""
HEAD_BYTES, MOST_HEADERS, MOST_PIPELINED = 64 << 10, 128, 64
_DISCARDED_BYTES_PER_SECOND = 32 << 20


class Connection(HttpToolsProtocol):
    """A subclass gives the three settings."""

    journal: ClassVar[Journal]
    most_connections: ClassVar[int]
    waiting: ClassVar[dict[Connection, None]]
    """Those that have no request under way, longest first."""

    _timer: asyncio.TimerHandle | None = None
    _write_timer: asyncio.TimerHandle | None = None
    _framing = _head_bytes = 0
    """The first counts the bytes of the reads since one that ended a head or had some of a body."""
    _has_sent = _is_in_body = False
    _breach: tuple[HTTPStatus, str] | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(1, 0)  # So that any unread answer pauses writing.
        self._await_head()
        if len(self.connections) > self.most_connections:
            next(iter(self.waiting))._drop("the server has all the connections that it can take")

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_waiting()
        self.resume_writing()

    def data_received(self, data: bytes) -> None:
        self._framing, self._has_sent = self._framing + len(data), True
        is_discarded = self.cycle is not None and self.cycle.response_complete and self._is_in_body
        super().data_received(data)
        if self._framing > HEAD_BYTES and not self.transport.is_closing():
            self._refuse(HTTPStatus(431), f"the head is past the limit of {HEAD_BYTES:,} bytes")
        elif is_discarded:
            self._rest(len(data) / _DISCARDED_BYTES_PER_SECOND)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_bytes += len(name) + len(value)
        if len(self.headers) >= MOST_HEADERS or self._head_bytes + len(self.url) > HEAD_BYTES:
            limits = f"{MOST_HEADERS} headers or {HEAD_BYTES:,} bytes"
            self._stop_parsing(HTTPStatus(431), f"the head is past the limit of {limits}")
        super().on_header(name, value)

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        if len(self.pipeline) >= MOST_PIPELINED:
            why = f"more than {MOST_PIPELINED} requests were sent ahead of their answers"
            self._stop_parsing(HTTPStatus.TOO_MANY_REQUESTS, why)
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._framing, self._is_in_body = 0, True
        self._stop_waiting()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._framing = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_in_body = False
        super().on_message_complete()

    def on_response_complete(self) -> None:
        is_last = not self.pipeline
        super().on_response_complete()
        if is_last and self in self.connections:
            self._await_head()

    def pause_writing(self) -> None:
        super().pause_writing()
        why = "the answer was not read in time"
        self._write_timer = self.loop.call_later(answers.STALL_SECONDS, self._drop, why)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()

    def send_400_response(self, msg: str) -> None:
        self._refuse(*self._breach or (HTTPStatus.BAD_REQUEST, "the request is not valid HTTP"))

    def _await_head(self) -> None:
        self._stop_waiting()
        self.waiting[self], self._has_sent = None, False
        self._timer = self.loop.call_later(HEAD_SECONDS, self._end_of_patience)

    def _stop_waiting(self) -> None:
        self.waiting.pop(self, None)
        if self._timer:
            self._timer.cancel()

    def _end_of_patience(self) -> None:
        if self._has_sent and not self._is_in_body:
            why = f"the head did not arrive within {HEAD_SECONDS} s"
            self._refuse(HTTPStatus.REQUEST_TIMEOUT, why)
        self.transport.close()

    def _rest(self, seconds: float) -> None:
        """Closing at once could lose the refusal that the client has yet to read."""
        self.flow.pause_reading()
        self.loop.call_later(seconds, self._go_on)

    def _go_on(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def _stop_parsing(self, status: HTTPStatus, why: str) -> None:
        self._breach = status, why
        raise ValueError(why)  # which the parser reports to uvicorn, as it does its own errors

    def _refuse(self, status: HTTPStatus, why: str) -> None:
        self._note(status, why)
        if self.cycle is None or self.cycle.response_complete or not self.cycle.response_started:
            body = json.dumps({"error": why}).encode()
            head = f"HTTP/1.1 {status} {status.phrase}\r\ncontent-length: {len(body)}\r\n"
            head += "content-type: application/json\r\nconnection: close\r\n\r\n"
            self.transport.write(head.encode() + body)
        self.transport.close()

    def _drop(self, why: str) -> None:
        self._note(HTTPStatus.REQUEST_TIMEOUT, why)
        self._stop_waiting()
        self.transport.abort()

    def _note(self, status: HTTPStatus, why: str) -> None:
        about: dict[str, Any] = {"transport": "http", "client": (self.client or ("",))[0]}
        about |= dict.fromkeys(("path", "tenant", "model")) | {"status": int(status), "error": why}
        self.journal.note_some(("", int(status)), "refused", **about)
