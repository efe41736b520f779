"""Taking a request in over HTTP: reading its body, and noticing that its client has left."""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import AsyncIterator, Coroutine
from http import HTTPStatus
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from manylane.errors import InputError
from manylane.serving.calls import Call
from manylane.serving.refusals import Refusal, quote

T = TypeVar("T")

UPLOAD_SECONDS = 60
_MOST_EXCESS_BYTES = 1 << 20
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


async def read_body(request: Request, call: Call) -> memoryview:
    """Admits the call first."""
    permit = call.admit()
    length = request.headers.get("content-length", "")
    permit.check_size(declared := int(length) if length.isdecimal() else 0)
    # Its pages cost nothing until they are written, and growing a buffer would copy it again.
    body, size = call.buffer(declared), 0
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for chunk in _chunks(request):
                permit.hold_body(len(chunk))
                if (end := size + len(chunk)) > len(body):
                    body, before = call.buffer(2 * end), body
                    body[:size] = before[:size]
                await call.store(chunk, body[size:end])
                size = end
    except TimeoutError:
        message = f"the body did not arrive within {UPLOAD_SECONDS} s"
        raise Refusal(HTTPStatus.REQUEST_TIMEOUT, message) from None
    return body[:size].data


def _chunks(request: Request) -> AsyncIterator[bytes]:
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding == "identity":
        return request.stream()
    if encoding in ("gzip", "deflate"):
        return _inflate(request.stream())
    message = f"Content-Encoding must be gzip or deflate, not {quote(encoding)}"
    raise Refusal(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, message)


async def _inflate(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """A piece at a time, so that the limits apply before a small body has become a huge one."""
    inflater, excess = zlib.decompressobj(_GZIP_OR_ZLIB), 0
    try:
        async for chunk in chunks:
            excess += len(chunk)
            while piece := inflater.decompress(chunk, 1 << 16):
                yield piece
                excess -= 2 * len(piece)
                chunk = inflater.unconsumed_tail
                await asyncio.sleep(0)
            if excess > _MOST_EXCESS_BYTES:
                raise InputError("the compressed body is far larger than what it holds")
            if inflater.unused_data:
                raise InputError("bytes follow the end of the compressed body")
    except zlib.error as error:
        raise InputError(f"the body cannot be decompressed: {error}") from None
    if not inflater.eof:
        raise InputError("the compressed body is cut short")


async def while_connected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Cancels `work` if the client leaves. The body must have been read."""
    task = asyncio.current_task()
    assert task is not None

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        task.cancel()

    watcher = asyncio.create_task(watch())
    try:
        return await work
    except asyncio.CancelledError:
        if watcher.done() and not task.uncancel():
            raise ClientDisconnect from None
        raise
    finally:
        watcher.cancel()
