"""The runtime's statistics and the server's tally, as Prometheus's series."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeVar

from prometheus_client import GC_COLLECTOR, PLATFORM_COLLECTOR, PROCESS_COLLECTOR
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from manylane import Network, Statistics
from manylane.serving.access import Tenant
from manylane.serving.refusals import GRPC_CODES
from manylane.serving.repository import Use
from manylane.serving.tally import BOUNDS, Tally

Row = TypeVar("Row", bound=tuple[str, ...])
"""The values of a series' labels."""

_OUTCOMES = ("completed", "failed", "cancelled", "timed_out", "refused")
_QUANTILES = {"0.5": "latency_p50_us", "0.9": "latency_p90_us", "0.99": "latency_p99_us"}
_OF_MODEL = ["tenant", "model", "version"]
_HISTOGRAMS = {
    "request": "Successful requests, from their head to the last byte of their answer.",
    "queue": "Their wait for a core.",
    "run": "Their time on the cores.",
}
_GAUGES = {
    "": {
        "threads": "Cores that the runtime may use.",
        "weight_bytes": "Resident weights, shared ones counted once.",
        "working_bytes": "Working memory.",
        "spilled_bytes": "Weights evicted to disk.",
        "dropped_events": "Log events that a slow sink has lost.",
    },
    "tenant_": {
        "pending": "Runs accepted and not yet ended.",
        "queued": "Runs that have not started.",
        "weight_bytes": "Resident weights.",
        "working_bytes": "Working memory.",
    },
    "model_": {
        "pending": "Runs accepted and not yet ended.",
        "weight_bytes": "Weights, resident or not.",
        "resident": "Whether the weights are in memory.",
        "evictions": "Times that the weights have been evicted.",
    },
}


@dataclass(frozen=True)
class Reading:
    """What `viewer` may know: everything for an administrator, and otherwise its own figures."""

    viewer: Tenant
    statistics: Statistics
    networks: Sequence[tuple[str, Use, Network]]
    tally: Tally

    def collect(self) -> Iterator[Metric]:
        yield from self._responses()
        if self.viewer.admin:
            yield from _gauges("", [], {(): [self.statistics]})
            for collector in (PROCESS_COLLECTOR, PLATFORM_COLLECTOR, GC_COLLECTOR):
                yield from collector.collect()
        tenants = {(x,): [usage] for x, usage in self.statistics.tenants.items() if self._sees(x)}
        yield from _usage("tenant_", ["tenant"], tenants)
        # A model that is used both for tensors and for text has two networks.
        by_id, models = {x.id: x for x in self.statistics.networks}, defaultdict(list)
        for name, use, network in self.networks:
            if self._sees(use.tenant) and network.id in by_id:
                models[use.tenant, name, use.version].append(by_id[network.id])
        yield from _usage("model_", _OF_MODEL, models)
        yield from self._histograms()

    def _responses(self) -> Iterator[Metric]:
        counts = {"http": defaultdict[Any, int](int), "grpc": defaultdict[Any, int](int)}
        for (transport, tenant, status), count in self.tally.responses.items():
            if self._sees(tenant):
                code = str(status) if transport == "http" else GRPC_CODES[status]
                counts[transport][tenant, code] += count
        for transport, rows in counts.items():
            name = f"manylane_{transport}_responses"
            responses = CounterMetricFamily(name, "Answers by status.", labels=["tenant", "code"])
            for row, count in rows.items():
                responses.add_metric(row, count)
            yield responses

    def _histograms(self) -> Iterator[Metric]:
        bounds = [*map(str, BOUNDS), "+Inf"]
        for part, meaning in _HISTOGRAMS.items():
            name = f"manylane_{part}_duration_seconds"
            histogram = HistogramMetricFamily(name, meaning, labels=_OF_MODEL)
            for row, tally in self.tally.models.items():
                if self._sees(row[0]):
                    durations = getattr(tally, part)
                    buckets = zip(bounds, accumulate(durations.buckets), strict=True)
                    histogram.add_metric(row, [*buckets], durations.seconds)
            yield histogram

    def _sees(self, tenant: str) -> bool:
        return self.viewer.admin or tenant == self.viewer.name


def _usage(scope: str, labels: list[str], rows: Mapping[Row, Sequence[Any]]) -> Iterator[Metric]:
    runs = CounterMetricFamily(
        f"manylane_{scope}runs", "Runs by how they ended.", labels=[*labels, "outcome"]
    )
    cpu = CounterMetricFamily(f"manylane_{scope}cpu_seconds", "CPU time of runs.", labels=labels)
    meaning = "Latency of the latest successful runs, waiting included."
    latency = Metric(f"manylane_{scope}latency_seconds", meaning, "summary")
    for row, usages in rows.items():
        cpu.add_metric(row, sum(each.cpu_us for each in usages) / 1e6)
        for outcome in _OUTCOMES:
            runs.add_metric([*row, outcome], sum(getattr(each, outcome) for each in usages))
        busiest = max(usages, key=lambda each: each.completed)
        for quantile, field in _QUANTILES.items():
            if (time_us := getattr(busiest, field)) is not None:
                named = dict(zip(labels, row, strict=True), quantile=quantile)
                latency.add_sample(latency.name, named, time_us / 1e6)
    yield from (runs, cpu, latency, *_gauges(scope, labels, rows))


def _gauges(scope: str, labels: list[str], rows: Mapping[Row, Sequence[Any]]) -> Iterator[Metric]:
    for field, meaning in _GAUGES[scope].items():
        gauge = GaugeMetricFamily(f"manylane_{scope}{field}", meaning, labels=labels)
        join: Any = max if field in ("resident", "weight_bytes") else sum
        for row, records in rows.items():
            gauge.add_metric(row, join(getattr(each, field) for each in records))
        yield gauge
