"""Triton's sequences, each of which is a working memory handle that the server keeps."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TypeAlias

from manylane import Network, WorkingMemory
from manylane.errors import InputError, OverloadedError
from manylane.limits import MAX_SEQUENCES
from manylane.serving.protocol import SequenceStep
from manylane.serving.refusals import quote

_Key: TypeAlias = tuple[str, int | str]


class _Sequence:
    def __init__(self, handle: WorkingMemory) -> None:
        self.handle, self.turn, self.users = handle, asyncio.Lock(), 0
        self.is_open = False
        self.expiry: asyncio.TimerHandle | None = None


class Sequences:
    """An id belongs to one tenant's load of a model. Its requests run in their order of arrival."""

    def __init__(self, idle_seconds: float) -> None:
        self.idle_seconds = idle_seconds
        self._by_tenant: defaultdict[str, dict[_Key, _Sequence]] = defaultdict(dict)

    @asynccontextmanager
    async def turn(self, network: Network, step: SequenceStep) -> AsyncIterator[WorkingMemory]:
        """A request that fails neither moves its sequence on nor ends it."""
        known, key = self._by_tenant[network.properties.tenant], (network.id, step.id)
        sequence = known.get(key) or known.setdefault(key, self._make(network, step, len(known)))
        sequence.users += 1
        if sequence.expiry:
            sequence.expiry.cancel()
        try:
            async with sequence.turn:
                if step.starts:
                    sequence.handle.reset()
                elif not sequence.is_open:
                    raise self._not_open(step)
                sequence.is_open = True
                yield sequence.handle
                sequence.is_open = not step.ends
        finally:
            sequence.users -= 1
            if not sequence.users and sequence.is_open:
                loop = asyncio.get_running_loop()
                sequence.expiry = loop.call_later(self.idle_seconds, _close, known, key)
            elif not sequence.users:
                _close(known, key)

    def _make(self, network: Network, step: SequenceStep, count: int) -> _Sequence:
        if not network.properties.state:
            raise InputError(
                f"model {network.name!r} has no state, so it takes no sequence_id: "
                "serve it with the load option `state`"
            )
        if not step.starts:
            raise self._not_open(step)
        if count >= MAX_SEQUENCES:
            tenant = network.properties.tenant
            raise OverloadedError(f"tenant {tenant!r} already has {count:,} open sequences")
        return _Sequence(network.create_working_memory())

    def _not_open(self, step: SequenceStep) -> InputError:
        return InputError(
            f"sequence {quote(str(step.id))} is not open, so it needs sequence_start. One ends "
            f"with sequence_end, after {self.idle_seconds:g} s idle, or as its model is reloaded"
        )


def _close(known: dict[_Key, _Sequence], key: _Key) -> None:
    known.pop(key).handle.close()
