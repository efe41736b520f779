"""What the server counts of its own requests. Buckets are fixed, so replicas' figures add up."""

from __future__ import annotations

import bisect
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from manylane.runtime.outputs import Timing

BOUNDS = (*[float(f"{step}e{power}") for power in range(-4, 2) for step in (1, 2.5, 5)], 100.0)
"""Seconds."""


@dataclass
class Durations:
    count: int = 0
    seconds: float = 0
    buckets: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS) + 1))

    def add(self, seconds: float) -> None:
        self.count += 1
        self.seconds += seconds
        self.buckets[bisect.bisect_left(BOUNDS, seconds)] += 1


@dataclass
class ModelTally:
    """`request`, `queue` and `run` are of the requests that succeeded."""

    request: Durations = field(default_factory=Durations)
    queue: Durations = field(default_factory=Durations)
    run: Durations = field(default_factory=Durations)
    failure: Durations = field(default_factory=Durations)
    last_time: float = 0

    def add(self, succeeded: bool, seconds: float, timing: Timing | None) -> None:
        (self.request if succeeded else self.failure).add(seconds)
        self.last_time = time.time()
        if succeeded and timing:
            self.queue.add(timing.queue_us / 1e6)
            self.run.add(timing.run_us / 1e6)


class Tally:
    def __init__(self) -> None:
        self.responses: Counter[tuple[str, str, int]] = Counter()
        """By transport, tenant and HTTP status."""
        self.models: defaultdict[tuple[str, str, str], ModelTally] = defaultdict(ModelTally)
        """By tenant, model and version."""
