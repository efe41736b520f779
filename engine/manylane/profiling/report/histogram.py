"""A distribution of times in bounded memory."""

from __future__ import annotations

import math
from collections import Counter

_BUCKETS_PER_DECADE = 128


class Histogram:
    """Buckets grow by under 2% each, so a percentile is within 1% of the true one."""

    def __init__(self) -> None:
        self.count = 0
        self.total = 0.0
        self.min = math.inf
        self.max = 0.0
        self._buckets: Counter[int] = Counter()

    def add(self, value: float) -> None:
        self.count += 1
        self.total += value
        self.min = min(self.min, value)
        self.max = max(self.max, value)
        self._buckets[round(math.log10(max(value, 1e-3)) * _BUCKETS_PER_DECADE)] += 1

    def buckets(self) -> list[tuple[float, int]]:
        """(typical value, count), ascending."""
        return [
            (min(max(10 ** (index / _BUCKETS_PER_DECADE), self.min), self.max), count)
            for index, count in sorted(self._buckets.items())
        ]

    def percentile(self, percent: float) -> float:
        """The least value that at least `percent` of all values do not exceed."""
        seen = 0
        for value, count in self.buckets():
            seen += count
            if seen * 100 >= percent * self.count:
                return value
        raise ValueError("an empty histogram has no percentiles")

    def figures(self) -> dict[str, float] | None:
        """For times in microseconds: the mean, the extremes and the usual percentiles."""
        if not self.count:
            return None
        percentiles = {f"p{percent}_us": self.percentile(percent) for percent in (50, 90, 99)}
        mean = self.total / self.count
        return {"mean_us": mean, "min_us": self.min, **percentiles, "max_us": self.max}
