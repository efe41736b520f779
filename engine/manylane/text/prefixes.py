"""The caches of finished generations, kept for the prompts that go on from them.

Guarantees:

- A cache serves only the tenant whose generation left it, so no tenant can tell from its timing
  what another has asked.
- A handle is on the shelf or with one caller, never both. The lock guards the shelf alone.
- What is on the shelf is parked: the runtime may drop its state at any time.
"""

from __future__ import annotations

import threading
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate

from manylane.errors import OverloadedError
from manylane.graph import Array
from manylane.runtime.handles import WorkingMemory
from manylane.runtime.network import Network

LONG_PER_TENANT = 4
"""A tenant's latest so many are kept, however long."""
MOST_PER_TENANT, MOST_TOKENS_PER_TENANT = 16, 8192
"""Older ones are kept within these. Conversations that take turns get nothing unless all fit."""
MOST_IN_ALL = 64
FEW_TOKENS = 64
"""Fewer are not worth a copy of a cache, whether to gain them or to keep them."""


@dataclass(frozen=True, eq=False, slots=True)
class _Parked:
    tenant: str
    ids: Array
    handle: WorkingMemory


class Prefixes:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._lock = threading.Lock()
        self._shelf: list[_Parked] = []
        """Oldest first."""

    def handle_for(self, tenant: str, prompt: Array) -> tuple[WorkingMemory, int]:
        """A handle, and how many of the prompt's tokens it holds. It may copy a whole cache."""
        # The last token is always run, since its logits are needed.
        while best := self._take(tenant, prompt[:-1]):
            parked, shared = best
            handle = parked.handle if _may_cut(parked, shared) else self._copy(parked)
            if handle is None:
                break
            if handle._resume(shared):
                return handle, shared
            handle.close()
            if handle is not parked.handle:
                break  # The original is back on the shelf, and would be chosen again.
        return self._network.create_working_memory(), 0

    def park(self, tenant: str, ids: Array, handle: WorkingMemory) -> None:
        """`ids` are the tokens that the handle has run."""
        handle._park()
        with self._lock:
            self._shelf.append(_Parked(tenant, ids, handle))
            surplus = self._surplus(tenant)
            for each in surplus:
                self._shelf.remove(each)
        for each in surplus:
            each.handle.close()

    def _surplus(self, tenant: str) -> list[_Parked]:
        """What has to go, now that the tenant has parked one more."""
        own = [each for each in reversed(self._shelf) if each.tenant == tenant]
        totals = accumulate(len(each.ids) for each in own[:MOST_PER_TENANT])
        kept = max(LONG_PER_TENANT, sum(total <= MOST_TOKENS_PER_TENANT for total in totals))
        if len(own) > kept or len(self._shelf) <= MOST_IN_ALL:
            return own[kept:]
        counts = Counter(each.tenant for each in self._shelf)
        return [max(self._shelf, key=lambda each: counts[each.tenant])]

    def _take(self, tenant: str, ids: Array) -> tuple[_Parked, int] | None:
        with self._lock:
            matches = [(x, _shared(x.ids, ids)) for x in self._shelf if x.tenant == tenant]
            useful = [(x, n) for x, n in matches if n >= FEW_TOKENS or _may_cut(x, n)]
            best = max(useful, key=lambda match: (match[1], -len(match[0].ids)), default=None)
            if best:
                self._shelf.remove(best[0])
            return best

    def _copy(self, parked: _Parked) -> WorkingMemory | None:
        """For a conversation that only begins like this one, as with the same system prompt."""
        if not parked.handle._resume(len(parked.ids)):
            parked.handle.close()
            return None
        try:
            return parked.handle.fork()
        except OverloadedError:
            return None
        finally:
            self.park(parked.tenant, parked.ids, parked.handle)


def _may_cut(parked: _Parked, shared: int) -> bool:
    """Whether little is lost, and no more than is gained."""
    return len(parked.ids) - shared <= min(shared, FEW_TOKENS)


def _shared(first: Array, second: Array) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length
