"""Iterators over a generation's tokens.

They are not Python's generators, because an event loop finalizes an asynchronous one late, or
never. These give their state back the moment that a loop lets go of them.
"""

from __future__ import annotations

import threading
from typing import Self

import anyio
import anyio.to_thread

from manylane.errors import DeadlineError, UsageError
from manylane.profiling.records import Ending
from manylane.text.generation import Generation, Opening
from manylane.text.transcript import Token


class _Stream:
    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._has_begun = self._is_closed = False
        self._turn = threading.Lock()

    @property
    def reason(self) -> Ending | None:
        """Why the generation ended, once it has."""
        return self._generation.reason

    def close(self) -> None:
        """Ends the generation, for a stream that outlives its loop."""
        self._take_turn()
        try:
            self._give_up(None)
        finally:
            self._turn.release()

    def __del__(self) -> None:
        self._generation.give_up()

    def _take_turn(self) -> None:
        if not self._turn.acquire(blocking=False):
            raise UsageError("the stream is in use: another task or thread is waiting for a token")

    def _needs_a_run(self) -> bool:
        return self._generation.reason is None and not self._generation.transcript.ready

    def _next_token(self) -> Token | None:
        if self._is_closed or not (ready := self._generation.transcript.ready):
            return None
        return ready.popleft()

    def _give_up(self, error: BaseException | None) -> None:
        self._has_begun = self._is_closed = True
        self._generation.give_up(error)
        if isinstance(error, DeadlineError):
            raise self._generation.timed_out() from None


class Stream(_Stream):
    """Nothing runs between two requests for a token, so a slow reader costs only memory."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Token:
        self._take_turn()
        generation = self._generation
        try:
            if not self._has_begun:
                self._has_begun = True
                generation.start()
                generation.begin(await self._prepare())
            while self._needs_a_run():
                outputs = await generation.network.infer(**generation.next_run())
                generation.accept(outputs["logits"])
            token = self._next_token()
        except BaseException as error:
            self._give_up(error)
            raise
        finally:
            self._turn.release()
        if token is None:
            raise StopAsyncIteration
        return token

    async def aclose(self) -> None:
        self.close()

    async def _prepare(self) -> Opening:
        with anyio.move_on_after(self._generation.seconds_left()):
            return await anyio.to_thread.run_sync(self._generation.prepare, abandon_on_cancel=True)
        raise DeadlineError


class BlockingStream(_Stream):
    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Token:
        self._take_turn()
        generation = self._generation
        try:
            if not self._has_begun:
                self._has_begun = True
                generation.start()
                generation.begin(generation.prepare())
            while self._needs_a_run():
                generation.accept(generation.network.run(**generation.next_run())["logits"])
            token = self._next_token()
        except BaseException as error:
            self._give_up(error)
            raise
        finally:
            self._turn.release()
        if token is None:
            raise StopIteration
        return token
