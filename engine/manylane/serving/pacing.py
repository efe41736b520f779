"""Long work on the event loop, done in slices so that it keeps nobody waiting.

Threads would not help: parsing and writing JSON hold the GIL.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Generator
from typing import TypeAlias, TypeVar

T = TypeVar("T")

Steps: TypeAlias = Generator[None, None, T]
"""Work that yields after each slice of some hundreds of microseconds, and not if it is short."""

SLICE_ELEMENTS = 2048
_REST_SECONDS, _RECENT_SECONDS = 0.001, 0.1


class Pacer:
    """A request takes several rounds of the loop, and would wait for a slice in each of them. So
    while short requests are about, long work rests between its slices.
    """

    def __init__(self) -> None:
        self._short_request_at = -math.inf

    def note_short_request(self) -> None:
        self._short_request_at = time.monotonic()

    def has_company(self) -> bool:
        return time.monotonic() < self._short_request_at + _RECENT_SECONDS

    async def rest(self, slices: int = 1) -> None:
        await asyncio.sleep(slices * _REST_SECONDS * self.has_company())

    async def finish(self, steps: Steps[T]) -> T:
        while True:
            await self.rest()
            try:
                next(steps)
            except StopIteration as end:
                return end.value
