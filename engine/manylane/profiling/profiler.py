"""The profiler of one load."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Profiler:
    def __init__(self) -> None:
        self.enabled = False
        self.phases: dict[str, float] = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Times one stage of a load, in microseconds. Repeats of a name add up."""
        start = time.perf_counter_ns()
        try:
            yield
        finally:
            self.phases[name] = self.phases.get(name, 0) + (time.perf_counter_ns() - start) / 1e3
