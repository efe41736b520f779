"""The runtime's statistics, in Prometheus's text format. Nothing is kept between two readings."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from manylane import Statistics
from manylane.serving.access import Tenant
from manylane.serving.repository import Repository

Row = TypeVar("Row", bound=tuple[str, ...])
"""The values of a series' labels."""

_OUTCOMES = ("completed", "failed", "cancelled", "timed_out", "refused")
_QUANTILES = {"0.5": "latency_p50_us", "0.9": "latency_p90_us", "0.99": "latency_p99_us"}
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
    repository: Repository
    responses: Mapping[tuple[str, int], int]

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        responses = CounterMetricFamily(
            "manylane_http_responses", "Answers by HTTP status.", labels=["tenant", "code"]
        )
        for (tenant, code), count in self.responses.items():
            if self._sees(tenant):
                responses.add_metric([tenant, str(code)], count)
        yield responses
        if self.viewer.admin:
            yield from _gauges("", [], {(): self.statistics})
        tenants = self.statistics.tenants.items()
        yield from _usage(
            "tenant_", ["tenant"], {(name,): usage for name, usage in tenants if self._sees(name)}
        )
        by_id = {usage.id: usage for usage in self.statistics.networks}
        models = {
            (tenant, model.name, version): by_id[network.id]
            for model, tenant, version, network in self.repository.networks()
            if self._sees(tenant) and network.id in by_id
        }
        yield from _usage("model_", ["tenant", "model", "version"], models)

    def _sees(self, tenant: str) -> bool:
        return self.viewer.admin or tenant == self.viewer.name


def _usage(scope: str, labels: list[str], rows: Mapping[Row, Any]) -> Iterator[Metric]:
    runs = CounterMetricFamily(
        f"manylane_{scope}runs", "Runs by how they ended.", labels=[*labels, "outcome"]
    )
    cpu = CounterMetricFamily(f"manylane_{scope}cpu_seconds", "CPU time of runs.", labels=labels)
    latency = GaugeMetricFamily(
        f"manylane_{scope}latency_seconds",
        "Latency of the latest successful runs, waiting included.",
        labels=[*labels, "quantile"],
    )
    for row, usage in rows.items():
        cpu.add_metric(row, usage.cpu_us / 1e6)
        for outcome in _OUTCOMES:
            runs.add_metric([*row, outcome], getattr(usage, outcome))
        for quantile, field in _QUANTILES.items():
            if (time_us := getattr(usage, field)) is not None:
                latency.add_metric([*row, quantile], time_us / 1e6)
    yield from (runs, cpu, latency, *_gauges(scope, labels, rows))


def _gauges(scope: str, labels: list[str], rows: Mapping[Row, Any]) -> Iterator[Metric]:
    for field, meaning in _GAUGES[scope].items():
        gauge = GaugeMetricFamily(f"manylane_{scope}{field}", meaning, labels=labels)
        for row, record in rows.items():
            gauge.add_metric(row, getattr(record, field))
        yield gauge
