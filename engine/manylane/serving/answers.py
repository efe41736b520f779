"""Answers over HTTP, which are sent no faster than the client reads them, and not for ever."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json
from starlette.types import Send

STALL_SECONDS = 30
"""How long a client may take over one piece."""
SEND_SECONDS, SLOWEST_BYTES_PER_SECOND = 60, 1 << 20
PIECE_BYTES = 256 << 10
JSON = {"content-type": "application/json"}


class Body:
    """`hold` is told of each piece's size before it is kept, and may refuse it."""

    def __init__(self, hold: Callable[[int], None] = lambda _: None) -> None:
        self._hold, self.nbytes = hold, 0
        self._parts: list[bytes | memoryview] = []

    def write(self, part: bytes | memoryview) -> None:
        self._hold(len(part))
        self._parts.append(part)
        self.nbytes += len(part)

    def pieces(self) -> Iterator[bytes]:
        """Of about `PIECE_BYTES`, and at least one."""
        gathered, size = list[memoryview](), 0
        for part in self._parts:
            for start in range(0, len(part), PIECE_BYTES):
                if size >= PIECE_BYTES:
                    yield b"".join(gathered)
                    gathered, size = [], 0
                gathered.append(memoryview(part)[start : start + PIECE_BYTES])
                size += len(gathered[-1])
        yield b"".join(gathered)


@dataclass
class Answer:
    body: Body | AsyncIterator[bytes]
    headers: Mapping[str, str] = field(default_factory=lambda: JSON)
    status: int = 200

    @classmethod
    def of_bytes(cls, data: bytes, headers: Mapping[str, str], status: int = 200) -> Answer:
        (body := Body()).write(data)
        return cls(body, headers, status)

    @classmethod
    def of(cls, value: Any, status: int = 200, headers: Mapping[str, str] = {}) -> Answer:
        return cls.of_bytes(to_json(value, inf_nan_mode="null"), {**JSON, **headers}, status)

    async def send(self, send: Send) -> None:
        """Raises `TimeoutError` if the client is too slow. A server's `send` waits for the client
        to take what went before, so the last piece of a long answer is an empty one.
        """
        body, headers = self.body, [(k.encode(), v.encode()) for k, v in self.headers.items()]
        if isinstance(body, Body):
            headers.append((b"content-length", b"%d" % body.nbytes))
        async with asyncio.timeout(STALL_SECONDS):
            await send({"type": "http.response.start", "status": self.status, "headers": headers})
            if isinstance(body, Body) and body.nbytes <= PIECE_BYTES // 4:
                await send({"type": "http.response.body", "body": next(body.pieces())})
                return
        if isinstance(body, Body):
            async with asyncio.timeout(SEND_SECONDS + body.nbytes / SLOWEST_BYTES_PER_SECOND):
                for piece in body.pieces():
                    await _send_piece(send, piece)
                    await asyncio.sleep(0)
        else:
            async for piece in body:
                await _send_piece(send, piece)
        await _send_piece(send, b"")


async def _send_piece(send: Send, piece: bytes) -> None:
    async with asyncio.timeout(STALL_SECONDS):
        await send({"type": "http.response.body", "body": piece, "more_body": bool(piece)})
