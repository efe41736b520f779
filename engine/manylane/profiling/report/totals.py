"""Adds a log's events up by tenant, network and layer."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeAlias

from manylane.profiling.report.histogram import Histogram
from manylane.profiling.report.reader import (
    UNATTACHED,
    Layer,
    LogEvent,
    LogReader,
    Machine,
    Request,
)
from manylane.profiling.summary import LayerSummary, LayerTotals

MAX_GROUPS = 2_000
"""Tenants, and networks, that get a row of their own. The rest share one."""
MAX_LAYERS = 50_000
MAX_ERRORS = 100
SLOWEST_REQUESTS = 10
OTHERS = "(others)"

Row: TypeAlias = dict[str, Any]

_PARTS = ("queue_us", "planning_us", "run_us", "preempted_us")
_REQUEST_FIELDS = (
    "run_id",
    "status",
    "priority",
    "input_shapes",
    "total_us",
    *_PARTS,
    "slowest_layer",
)
_COUNTED = {
    "inference.failed": "failed",
    "inference.cancelled": "cancelled",
    "inference.refused": "refused",
    "network.evicted": "evictions",
    "network.replaced": "replacements",
    "backend.fallback": "fallbacks",
}


class Usage:
    """What a tenant or a network did. Times are those of its successful, profiled requests."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.latency = Histogram()
        self.cpu_us = 0.0
        self.parts_us = dict.fromkeys(_PARTS, 0.0)

    def add(self, event: LogEvent) -> None:
        if event.name in _COUNTED:
            self.counts[_COUNTED[event.name]] += 1
        if event.request is None:
            return
        self.cpu_us += event.request.cpu_us
        if event.request.status == "ok":
            self.latency.add(event.request.total_us)
            for part in self.parts_us:
                self.parts_us[part] += getattr(event.request, part)

    def row(self, all_cpu_us: float) -> Row:
        runs = self.latency.count
        return {
            "runs": runs,
            **{name: self.counts[name] for name in _COUNTED.values()},
            "cpu_us": self.cpu_us,
            "cpu_share": self.cpu_us / all_cpu_us if all_cpu_us else 0.0,
            "latency": self.latency.figures(),
            "mean": {part: us / runs for part, us in self.parts_us.items()} if runs else None,
        }


class NetworkUsage(Usage):
    def __init__(self, name: str, tenant: str) -> None:
        super().__init__()
        self.name = name
        self.tenant = tenant
        self.machine: Machine | None = None
        self.versions: dict[tuple[Layer, ...], LayerTotals] = {}
        """By list of layers, which a replacement changes."""
        self.busy_us = 0.0
        self.working_us = 0.0

    @property
    def cores(self) -> float:
        """How many cores worked on a run, on average."""
        return max(1.0, self.busy_us / self.working_us) if self.working_us else 1.0

    def layer_rows(self) -> list[Row]:
        layers = [layer for totals in self.versions.values() for layer in totals.summarize()]
        return layer_rows(layers, self.machine, self.cores)


def layer_rows(layers: Sequence[LayerSummary], machine: Machine | None, cores: float) -> list[Row]:
    """Slowest first, each with the fraction that it reached of the nearer of the two limits."""
    all_us = sum(layer.mean_us * layer.count for layer in layers) or 1
    rows = []
    for layer in layers:
        row = dataclasses.asdict(layer) | {"of_limit": None, "limited_by": None}
        row["share"] = layer.mean_us * layer.count / all_us
        if machine is not None and (layer.gflops or layer.gigabytes_per_second):
            row["of_limit"], row["limited_by"] = max(
                (layer.gflops / (machine.gflops * cores), "compute"),
                (layer.gigabytes_per_second / (machine.gigabytes_per_second * cores), "memory"),
            )
        rows.append(row)
    return sorted(rows, key=lambda row: -row["share"])


class Totals:
    """Memory is bounded by this module's limits, whatever the length of the log."""

    def __init__(self) -> None:
        self.tenants: dict[str, Usage] = {}
        self.networks: dict[str, NetworkUsage] = {}
        self._dropped = 0
        self._errors: Counter[tuple[str, str, str]] = Counter()
        self._delays: dict[tuple[str, str], tuple[int, float, float]] = {}
        self._slowest: list[Row] = []
        self._layer_count = 0
        self._runs_without_room = 0

    def add(self, event: LogEvent) -> None:
        self._dropped += event.dropped
        if event.name in ("server.load_failed", "server.refused"):
            self._note_error(event)
        if event.name.startswith(UNATTACHED):
            return
        self._tenant(event).add(event)
        network = self._network(event)
        network.add(event)
        network.machine = event.machine or network.machine
        if event.name in ("inference.failed", "inference.refused"):
            self._note_error(event)
        if event.request is not None:
            self._note_if_slow(event, event.request)
            self._note_delays(event.tenant, event.request)
            if event.request.status == "ok" and event.request.layers:
                self._add_layers(network, event.request)

    def result(self, reader: LogReader) -> Row:
        """Everything, as JSON types. Tenants and networks come in order of CPU time."""
        cpu_us = sum(usage.cpu_us for usage in self.tenants.values())
        tenants = [{"tenant": name} | usage.row(cpu_us) for name, usage in self.tenants.items()]
        networks = [
            {"network": usage.name, "network_id": network_id, "tenant": usage.tenant}
            | usage.row(cpu_us)
            | {
                "cores": usage.cores,
                "machine": usage.machine._asdict() if usage.machine else None,
                "layers": usage.layer_rows(),
            }
            for network_id, usage in self.networks.items()
        ]
        delays = [
            {"tenant": tenant, "by": other, "runs": runs, "total_us": total_us, "max_us": most_us}
            for (tenant, other), (runs, total_us, most_us) in self._delays.items()
        ]
        return {
            "events": reader.events,
            "skipped_lines": reader.skipped.total(),
            "skipped_by_reason": dict(reader.skipped),
            "unread_events": reader.unread_events,
            "dropped_events": self._dropped,
            "runs_left_out_of_layers": self._runs_without_room,
            "tenants": sorted(tenants, key=lambda row: -row["cpu_us"]),
            "networks": sorted(networks, key=lambda row: -row["cpu_us"]),
            "slowest_requests": self._slowest,
            "delays": sorted(delays, key=lambda x: (x["tenant"] == x["by"], -x["total_us"])),
            "errors": [
                {"tenant": tenant, "network": network, "error": error, "count": count}
                for (tenant, network, error), count in self._errors.most_common()
            ],
        }

    def _tenant(self, event: LogEvent) -> Usage:
        key = _key_or_others(event.tenant, self.tenants)
        if key not in self.tenants:
            self.tenants[key] = Usage()
        return self.tenants[key]

    def _network(self, event: LogEvent) -> NetworkUsage:
        key = _key_or_others(event.network_id, self.networks)
        if key not in self.networks:
            names = (OTHERS, OTHERS) if key == OTHERS else (event.network, event.tenant)
            self.networks[key] = NetworkUsage(*names)
        return self.networks[key]

    def _add_layers(self, network: NetworkUsage, request: Request) -> None:
        totals = network.versions.get(request.layers)
        if totals is None:
            if self._layer_count + len(request.layers) > MAX_LAYERS:
                self._runs_without_room += 1
                return
            self._layer_count += len(request.layers)
            totals = network.versions[request.layers] = LayerTotals(request.layers)
        totals.add(request.figures[:, 0] * 1e3, request.figures[:, 1:])
        # Merged requests each report the whole run's time, and their own part of its CPU time.
        network.busy_us += request.cpu_us * request.batch
        network.working_us += request.planning_us + request.run_us

    def _note_error(self, event: LogEvent) -> None:
        key = (event.tenant, event.network, event.error)
        has_room = key in self._errors or len(self._errors) < MAX_ERRORS
        self._errors[key if has_room else (OTHERS, OTHERS, OTHERS)] += 1

    def _note_delays(self, tenant: str, request: Request) -> None:
        for other, time_us in request.delays:
            has_room = (tenant, other) in self._delays or len(self._delays) < MAX_GROUPS
            pair = (tenant, other) if has_room else (OTHERS, OTHERS)
            runs, total_us, most_us = self._delays.get(pair, (0, 0.0, 0.0))
            self._delays[pair] = runs + 1, total_us + time_us, max(most_us, time_us)

    def _note_if_slow(self, event: LogEvent, request: Request) -> None:
        is_full = len(self._slowest) == SLOWEST_REQUESTS
        if is_full and request.total_us <= self._slowest[-1]["total_us"]:
            return
        row = {"tenant": event.tenant, "network": event.network}
        self._slowest.append(row | {name: getattr(request, name) for name in _REQUEST_FIELDS})
        self._slowest.sort(key=lambda row: -row["total_us"])
        del self._slowest[SLOWEST_REQUESTS:]


def _key_or_others(key: str, groups: dict[str, Any]) -> str:
    return key if key in groups or len(groups) < MAX_GROUPS else OTHERS
