"""Which tenants had the cores while a run waited."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from manylane.vm.plan import data_address
from manylane_workers import Pool
from manylane_workers.rules.state import HISTORY_SLICES, NEVER

MOST_TENANTS = 8
_SHORTEST_WAIT_NS = 50_000
"""Waking a worker takes about as long."""


class History:
    """The latest slices of all slots, which machine code notes as they end."""

    def __init__(self, pool: Pool) -> None:
        self.names: dict[int, str] = {}
        """Of the tenants, by address."""
        self._pool, self._ring = pool, np.zeros((HISTORY_SLICES, 3), np.int64)
        pool.board.history = data_address(self._ring)

    def delays(
        self, submitted_ns: int, ended_ns: int, own: Sequence[Sequence[int]]
    ) -> list[tuple[str, int]]:
        """The wait between a run's `own` slices, shared out by the cores that each tenant held."""
        edges = [submitted_ns, *[at for _, *span in own for at in span], ended_ns]
        lengths = [max(end - start, 0) for start, end in zip(edges[::2], edges[1::2], strict=True)]
        if (waited_ns := sum(lengths)) < _SHORTEST_WAIT_NS:
            return []
        running = np.array([(*each, NEVER) for each in self._pool.under_way()], np.int64)
        rows = np.concatenate([self._ring[self._ring[:, 2] > submitted_ns], running.reshape(-1, 3)])
        # The time waited so far, which stands still during the run's own slices.
        so_far = np.repeat(np.cumsum([0, *lengths]), 2)[1:-1]
        starts, ends = np.interp(rows[:, 1:].T, edges, so_far)
        tenants, which = np.unique(rows[:, 0], return_inverse=True)
        held_ns = np.bincount(which, np.maximum(ends - starts, 0), len(tenants))
        shares = held_ns * (waited_ns / max(held_ns.sum(), waited_ns))
        return [
            (self.names.get(int(tenants[at]), "(removed)"), int(shares[at]))
            for at in np.argsort(-shares)[:MOST_TENANTS]
            if shares[at] >= 1000
        ]
