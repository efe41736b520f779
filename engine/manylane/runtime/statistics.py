"""Counts and usage, as `Runtime.statistics` reports them."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

LATENCY_WINDOW = 1024
"""Percentiles are over this many of the latest successful requests."""


@dataclass(frozen=True, slots=True)
class Usage:
    """What tenants and networks have in common. Counts are of requests, since the start."""

    completed: int
    failed: int
    cancelled: int
    timed_out: int
    refused: int
    pending: int
    """Accepted and not yet ended."""
    queued: int
    """Of those, the ones that have not started."""
    cpu_us: float
    latency_p50_us: float | None
    latency_p90_us: float | None
    latency_p99_us: float | None
    weight_bytes: int


@dataclass(frozen=True, slots=True)
class TenantStatistics(Usage):
    """`weight_bytes`, `working_bytes` and `state_bytes` count against its `memory_budget`."""

    working_bytes: int
    weight: float
    max_pending: int
    memory_budget: int | None
    state_bytes: int = 0


@dataclass(frozen=True, slots=True)
class NetworkStatistics(Usage):
    """`weight_bytes` is its whole size, whether or not it is shared or `resident`."""

    id: str
    name: str
    tenant: str
    resident: bool
    evictions: int


@dataclass(frozen=True, slots=True)
class Statistics:
    threads: int
    memory_budget: int | None
    weight_bytes: int
    """Resident weights, shared ones counted once."""
    working_bytes: int
    """Arenas, in use or pooled."""
    spilled_bytes: int
    dropped_events: int
    tenants: Mapping[str, TenantStatistics]
    networks: tuple[NetworkStatistics, ...]
    """In the order of `Runtime.networks`."""
    state_bytes: int = 0
    """The resident state of all handles."""


class Tally:
    """Running totals. Each update is one bytecode sequence without a call, so the GIL guards it."""

    __slots__ = ("counts", "cpu_ns", "evictions", "latencies_ns")

    def __init__(self) -> None:
        self.counts = {"ok": 0, "failed": 0, "cancelled": 0, "timeout": 0, "refused": 0}
        self.cpu_ns = self.evictions = 0
        self.latencies_ns: deque[int] = deque(maxlen=LATENCY_WINDOW)

    def usage(self, pending: Sequence[Any], cpu_ns: int, weight_bytes: int) -> dict[str, Any]:
        """The fields of `Usage`, given the requests that are `pending`."""
        latencies = sorted(self.latencies_ns)

        def percentile(share: float) -> float | None:
            return latencies[math.ceil(share * len(latencies)) - 1] / 1e3 if latencies else None

        return {
            "completed": self.counts["ok"],
            "failed": self.counts["failed"],
            "cancelled": self.counts["cancelled"],
            "timed_out": self.counts["timeout"],
            "refused": self.counts["refused"],
            "pending": len(pending),
            "queued": sum(job.is_waiting_to_start() for job in pending),
            "cpu_us": cpu_ns / 1e3,
            "latency_p50_us": percentile(0.5),
            "latency_p90_us": percentile(0.9),
            "latency_p99_us": percentile(0.99),
            "weight_bytes": weight_bytes,
        }
