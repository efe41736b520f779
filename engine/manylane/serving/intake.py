"""Taking a request in: bounding what a tenant's requests hold, and noticing that a client has left.

The runtime bounds its own queues, but it meets a request only once the body has been read and the
model loaded. Overload is refused here, before either, so that a refusal costs almost nothing.
"""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from manylane.errors import InputError, OverloadedError
from manylane.serving.access import Tenant
from manylane.serving.refusals import Refusal, quote

T = TypeVar("T")

UPLOAD_SECONDS = 60
LARGEST_BODIES_HELD = 8
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Intake:
    """One tenant's requests, from their first byte until their answer is ready."""

    def __init__(self, tenant: Tenant, max_body_bytes: int) -> None:
        self._tenant = tenant
        self._max_body_bytes = max_body_bytes
        self._requests = 0
        self._bytes = 0

    @asynccontextmanager
    async def admit(self, request: Request) -> AsyncIterator[bytes]:
        """Gives the body, which counts against the tenant until the block ends."""
        if (declared := request.headers.get("content-length", "")).isdecimal():
            self._check_size(int(declared))
        if self._requests >= self._tenant.max_pending:
            raise self._overloaded(f"its max_pending of {self._requests:,} requests")
        self._requests += 1
        chunks, size = [], 0
        try:
            try:
                async with asyncio.timeout(UPLOAD_SECONDS):
                    async for chunk in self._read(request):
                        self._check_size(size + len(chunk))
                        self._hold(len(chunk))
                        size += len(chunk)
                        chunks.append(chunk)
            except TimeoutError:
                message = f"the body did not arrive within {UPLOAD_SECONDS} s"
                raise Refusal(HTTPStatus.REQUEST_TIMEOUT, message) from None
            body = b"".join(chunks)
            chunks.clear()
            yield body
        finally:
            self._requests -= 1
            self._bytes -= size

    def _read(self, request: Request) -> AsyncIterator[bytes]:
        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding == "identity":
            return request.stream()
        if encoding in ("gzip", "deflate"):
            return _inflate(request.stream())
        message = f"Content-Encoding must be gzip or deflate, not {quote(encoding)}"
        raise Refusal(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, message)

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            message = f"the body is past the limit of {self._max_body_bytes:,} bytes"
            raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)

    def _hold(self, size: int) -> None:
        if self._bytes + size > LARGEST_BODIES_HELD * self._max_body_bytes:
            raise self._overloaded(f"{self._bytes:,} bytes of requests")
        self._bytes += size

    def _overloaded(self, what: str) -> OverloadedError:
        return OverloadedError(f"tenant {self._tenant.name!r} already has {what}")


async def _inflate(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """A piece at a time, so that the limits apply before a small body has become a huge one."""
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        async for chunk in chunks:
            while piece := inflater.decompress(chunk, 1 << 18):
                yield piece
                chunk = inflater.unconsumed_tail
                await asyncio.sleep(0)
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
