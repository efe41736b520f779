"""The log events, one method each. `docs/logs.md` and `events.schema.json` describe them.

Every method returns at once, from any thread. Events about loads take the context variables of
the thread or task that calls the method.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Mapping, Sequence
from contextvars import copy_context
from functools import partial
from typing import Any

from numpy.typing import NDArray

from manylane.profiling.delivery import CAPACITY, Event, EventQueue, Fields, Level
from manylane.profiling.profiler import Profiler
from manylane.profiling.records import GenerationRecord, NetworkLabel, RunRecord
from manylane.profiling.summary import NamedLayer

_LAYERS_PER_PLACE = 64
_MAX_SLICES = 256
_MAX_MESSAGE = 2000
_FAILURE_EVENTS: dict[str, tuple[str, Level]] = {
    "failed": ("inference.failed", "warning"),
    "timeout": ("inference.failed", "warning"),
    "refused": ("inference.refused", "warning"),
    "cancelled": ("inference.cancelled", "info"),
}


class EventLog(EventQueue):
    """`logger` is any structlog logger, or None for the standard logger `manylane`."""

    def __init__(self, logger: Any = None, capacity: int = CAPACITY) -> None:
        super().__init__(logger, capacity)
        self.machine_limits: tuple[float, float] | None = None
        """One core's peak GFLOP/s and its GB/s from memory. Set it during a profiled load."""
        self._run_numbers = itertools.count(1)
        self._epoch_ns = time.time_ns() - time.monotonic_ns()

    def network_loaded(
        self, network: NetworkLabel, profiler: Profiler, *, layer_count: int, weight_bytes: int
    ) -> None:
        fields = self._version_fields(profiler, layer_count, weight_bytes)
        self._put_network("network.loaded", network, fields)

    def network_replaced(
        self, network: NetworkLabel, profiler: Profiler, *, layer_count: int, weight_bytes: int
    ) -> None:
        """The sizes and `profiler.phases` are those of the new version."""
        fields = self._version_fields(profiler, layer_count, weight_bytes)
        self._put_network("network.replaced", network, fields)

    def network_details(self, network: NetworkLabel, layers: Sequence[Mapping[str, Any]]) -> None:
        """`layers` is `Program.details`."""
        self._put_network("network.details", network, {"layers": list(layers)})

    def network_unloaded(self, network: NetworkLabel, *, weight_bytes: int) -> None:
        self._put_network("network.unloaded", network, {"weight_bytes": int(weight_bytes)})

    def network_evicted(self, network: NetworkLabel, *, weight_bytes: int) -> None:
        self._put_network("network.evicted", network, {"weight_bytes": int(weight_bytes)})

    def network_restored(self, network: NetworkLabel, *, weight_bytes: int) -> None:
        """An evicted network is back in memory."""
        self._put_network("network.restored", network, {"weight_bytes": int(weight_bytes)})

    def backend_fallback(
        self, network: NetworkLabel, *, layers: Sequence[str], reason: str, backend: str, to: str
    ) -> None:
        fields = {"layers": list(layers), "reason": reason, "backend": backend, "to": to}
        self._put_network("backend.fallback", network, fields)

    def inference_ended(
        self,
        network: NetworkLabel,
        run: RunRecord,
        profiler: Profiler | None = None,
        error: BaseException | None = None,
    ) -> None:
        """Records a request that was sampled (give its `profiler`), or did not succeed, or both."""
        number = next(self._run_numbers)
        now = time.time_ns()
        if profiler is not None and profiler.record(run) and self.wants("info"):
            with_layers = profiler.logs_layers

            def profile() -> Fields:
                return self._run_fields(network, run, number) | self._profile(run, with_layers)

            weight = 1 + len(run.layers) // _LAYERS_PER_PLACE
            self.put(Event("inference.profile", "info", profile, run.context, now, weight, True))
        if run.status == "ok":
            return
        name, level = _FAILURE_EVENTS[run.status]
        if self.wants(level):
            # Only the text waits in the queue: a traceback would keep the caller's arrays alive.
            cause = {} if error is None else _describe(error)

            def failure() -> Fields:
                return self._run_fields(network, run, number) | cause

            self.put(Event(name, level, failure, run.context, now, about_run=True))

    def generation_ended(self, network: NetworkLabel, generation: GenerationRecord) -> None:
        if self.wants("info"):
            build, now = partial(_generation_fields, network, generation), time.time_ns()
            self.put(Event("generation.ended", "info", build, generation.context, now, 1, True))

    def server(self, name: str, level: Level, fields: Fields, is_frequent: bool = False) -> None:
        """One of the events `server.*`."""
        context, now = copy_context(), time.time_ns()
        self.put(Event(f"server.{name}", level, lambda: fields, context, now, 1, is_frequent))

    def _put_network(self, name: str, network: NetworkLabel, fields: Fields) -> None:
        if self.wants("info"):
            fields = _network_fields(network, network.tenant) | fields
            weight = 1 + len(fields.get("layers", ())) // 8
            self.put(Event(name, "info", lambda: fields, copy_context(), time.time_ns(), weight))

    def _version_fields(self, profiler: Profiler, layer_count: int, weight_bytes: int) -> Fields:
        fields: Fields = {"layer_count": int(layer_count), "weight_bytes": int(weight_bytes)}
        if profiler.enabled:
            phases = profiler.phases.items()
            fields["phases"] = {f"{name}_us": round(time_us, 1) for name, time_us in phases}
            fields |= self._machine()
        return fields

    def _machine(self) -> Fields:
        if self.machine_limits is None:
            return {}
        gflops, bandwidth = (round(float(limit), 1) for limit in self.machine_limits)
        return {"machine": {"gflops": gflops, "gigabytes_per_second": bandwidth}}

    def _run_fields(self, network: NetworkLabel, run: RunRecord, number: int) -> Fields:
        return {
            **_network_fields(network, run.tenant),
            "run_id": f"{self.runtime_id}-{number}",
            "status": run.status,
            "priority": run.priority,
            "input_shapes": {
                name: None if shape is None else list(shape)
                for name, shape in run.input_shapes.items()
            },
            "submitted_us": self._wall_clock_us(run.submitted_ns),
            "queue_us": run.queue_ns / 1e3,
            "planning_us": run.planning_ns / 1e3,
            "run_us": run.run_ns / 1e3,
            "preempted_us": run.preempted_ns / 1e3,
            "cpu_us": run.cpu_ns / 1e3,
        }

    def _profile(self, run: RunRecord, with_layers: bool) -> Fields:
        fields: Fields = {"batch": run.batch, "convoy": run.convoy}
        fields |= {"slices": _slices(run), "slowest_layer": None}
        fields["delayed_by"] = [{"tenant": who, "time_us": ns / 1e3} for who, ns in run.delays]
        if run.layer_ns is not None and run.layer_ns.any():
            slowest = int(run.layer_ns.argmax())
            only = slice(slowest, slowest + 1)
            costs = None if run.layer_costs is None else run.layer_costs[only]
            fields["slowest_layer"] = _layers(run.layers[only], run.layer_ns[only], costs)[0]
        if with_layers:
            times = run.layer_ns
            fields["layers"] = [] if times is None else _layers(run.layers, times, run.layer_costs)
            fields |= self._machine()
        return fields

    def _wall_clock_us(self, monotonic_ns: int) -> int:
        # One offset serves all runs, so that they line up exactly, until the clock is set.
        epoch_ns = time.time_ns() - time.monotonic_ns()
        if abs(epoch_ns - self._epoch_ns) > 1e9:
            self._epoch_ns = epoch_ns
        return (self._epoch_ns + monotonic_ns) // 1000


def _network_fields(network: NetworkLabel, tenant: str) -> Fields:
    return {"network": network.name, "network_id": network.id, "tenant": tenant}


def _generation_fields(network: NetworkLabel, generation: GenerationRecord) -> Fields:
    first_ns, later_ns = generation.first_token_ns, generation.later_tokens_ns
    rate = round((generation.generated_tokens - 1) * 1e9 / later_ns, 2) if later_ns else None
    return {
        **_network_fields(network, generation.tenant),
        "priority": generation.priority,
        "reason": generation.reason,
        "error_type": generation.error_type,
        "prompt_tokens": generation.prompt_tokens,
        "reused_tokens": generation.reused_tokens,
        "generated_tokens": generation.generated_tokens,
        "first_token_us": None if first_ns is None else first_ns / 1e3,
        "total_us": generation.total_ns / 1e3,
        "tokens_per_second": rate,
    }


def _describe(error: BaseException) -> Fields:
    return {"error_type": type(error).__name__, "error": str(error)[:_MAX_MESSAGE]}


def _slices(run: RunRecord) -> list[Fields]:
    return [
        {
            "worker": worker,
            "offset_us": (start - run.submitted_ns) / 1e3,
            "time_us": (end - start) / 1e3,
        }
        for worker, start, end in run.slices[:_MAX_SLICES]
    ]


def _layers(
    layers: Sequence[NamedLayer], times_ns: NDArray[Any], costs: NDArray[Any] | None
) -> list[Fields]:
    rows = [(0, 0)] * len(layers) if costs is None else costs.astype("int64").tolist()
    return [
        {
            "id": layer.id,
            "name": layer.name,
            "op": layer.op,
            "backend": layer.backend,
            "time_us": time_us,
            "operations": operations,
            "bytes": nbytes,
        }
        for layer, time_us, (operations, nbytes) in zip(
            layers, (times_ns / 1e3).tolist(), rows, strict=True
        )
    ]
