"""Figures per layer over many runs, in constant memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

RECENT_RUNS = 512


class NamedLayer(Protocol):
    """A loaded network's layer, or one that was read back from a log."""

    @property
    def id(self) -> int: ...
    @property
    def name(self) -> str: ...
    @property
    def op(self) -> str: ...
    @property
    def backend(self) -> str: ...


@dataclass(frozen=True, slots=True)
class LayerSummary:
    """One layer over the profiled runs. Percentiles are those of the latest 512.

    `share` is the layer's fraction of the time of all layers. `operations` and `bytes` are means
    per run, and the two rates are what the layer achieved with them.
    """

    id: int
    name: str
    op: str
    backend: str
    count: int
    mean_us: float
    min_us: float
    max_us: float
    p50_us: float
    p90_us: float
    p99_us: float
    share: float
    operations: float
    bytes: float
    gflops: float
    gigabytes_per_second: float


class LayerTotals:
    """Adding a run takes a few array operations, however many layers there are."""

    def __init__(self, layers: Sequence[NamedLayer]) -> None:
        self.layers = layers
        self._count = 0
        self._total_ns = np.zeros(len(layers))
        self._min_ns = np.full(len(layers), np.inf)
        self._max_ns = np.zeros(len(layers))
        self._costs = np.zeros((len(layers), 2))
        self._recent_ns = np.empty((RECENT_RUNS, len(layers)), np.float32)

    def add(self, layer_ns: NDArray[Any], costs: NDArray[Any] | None) -> None:
        times = layer_ns.astype(np.float64)
        self._recent_ns[self._count % RECENT_RUNS] = times
        self._count += 1
        self._total_ns += times
        np.minimum(self._min_ns, times, out=self._min_ns)
        np.maximum(self._max_ns, times, out=self._max_ns)
        if costs is not None:
            self._costs += costs

    def summarize(self) -> tuple[LayerSummary, ...]:
        if not self.layers:
            return ()
        percentiles = np.percentile(self._recent_ns[: self._count], (50, 90, 99), axis=0)
        times_ns = np.vstack(
            [self._total_ns / self._count, self._min_ns, self._max_ns, percentiles]
        )
        # Operations per nanosecond are GFLOP/s, and bytes per nanosecond are GB/s.
        rates = self._costs / np.where(self._total_ns > 0, self._total_ns, np.inf)[:, None]
        shares = self._total_ns / max(self._total_ns.sum(), 1)
        figures = np.column_stack([times_ns.T / 1e3, shares, self._costs / self._count, rates])
        return tuple(
            LayerSummary(layer.id, layer.name, layer.op, layer.backend, self._count, *row)
            for layer, row in zip(self.layers, figures.tolist(), strict=True)
        )
