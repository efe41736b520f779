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
    """Adding a run takes a few array operations, however many layers there are.

    One thread may add while others summarize, with no lock: the sums are replaced whole.
    """

    def __init__(self, layers: Sequence[NamedLayer]) -> None:
        self.layers = layers
        zeros = np.zeros(len(layers))
        self._sums: tuple[Any, ...] = 0, zeros, zeros + np.inf, zeros, np.zeros((len(layers), 2))
        self._recent_ns = np.empty((RECENT_RUNS, len(layers)), np.float32)

    def add(self, layer_ns: NDArray[Any], costs: NDArray[Any] | None) -> None:
        count, total_ns, min_ns, max_ns, all_costs = self._sums
        self._recent_ns[count % RECENT_RUNS] = times = layer_ns.astype(np.float64)
        extremes = np.minimum(min_ns, times), np.maximum(max_ns, times)
        all_costs = all_costs if costs is None else all_costs + costs
        self._sums = count + 1, total_ns + times, *extremes, all_costs

    def summarize(self) -> tuple[LayerSummary, ...]:
        count, total_ns, min_ns, max_ns, costs = self._sums
        if not self.layers or not count:
            return ()
        percentiles = np.percentile(self._recent_ns[:count], (50, 90, 99), axis=0)
        times_ns = np.vstack([total_ns / count, min_ns, max_ns, percentiles])
        # Operations per nanosecond are GFLOP/s, and bytes per nanosecond are GB/s.
        rates = costs / np.where(total_ns > 0, total_ns, np.inf)[:, None]
        shares = total_ns / max(total_ns.sum(), 1)
        figures = np.column_stack([times_ns.T / 1e3, shares, costs / count, rates])
        return tuple(
            LayerSummary(layer.id, layer.name, layer.op, layer.backend, count, *row)
            for layer, row in zip(self.layers, figures.tolist(), strict=True)
        )
