"""Finds Manylane's events in a log, among whatever else is there."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple, TextIO

import numpy as np
from numpy.typing import NDArray

from manylane.profiling.delivery import SCHEMA
from manylane.profiling.report.scanning import DAMAGED, FOREIGN, scan

MAX_LINE = 32 << 20
"""Characters. The event of a network with the greatest allowed number of layers fits."""
UNATTACHED = ("log.", "server.")
"""The families of events that are about no network."""

_MAX_NUMBER = 1e18
_NO_NETWORK = {"network": "", "network_id": "", "tenant": ""}
_layer_key = itemgetter("id", "name", "op", "backend")


class Layer(NamedTuple):
    id: int
    name: str
    op: str
    backend: str


class Slice(NamedTuple):
    worker: int
    start_us: float
    time_us: float


class Machine(NamedTuple):
    gflops: float
    gigabytes_per_second: float


@dataclass(frozen=True, slots=True)
class Request:
    """An `inference.profile` event. `figures` has time_us, operations and bytes for each layer."""

    run_id: str
    status: str
    priority: str
    input_shapes: str
    submitted_us: float
    queue_us: float
    planning_us: float
    run_us: float
    preempted_us: float
    cpu_us: float
    batch: int
    convoy: int
    delays: list[tuple[str, float]]
    slowest_layer: str
    slices: list[Slice]
    layers: tuple[Layer, ...]
    figures: NDArray[Any]

    @property
    def total_us(self) -> float:
        return self.queue_us + self.planning_us + self.run_us + self.preempted_us


@dataclass(frozen=True, slots=True)
class LogEvent:
    """What reports use of any event, checked so that they need no checks of their own."""

    name: str
    network: str
    network_id: str
    tenant: str
    pid: int
    runtime_id: str
    time_us: float
    machine: Machine | None
    dropped: int
    error: str
    request: Request | None


class LogReader:
    """Reads any number of logs, and counts by reason the lines that it skipped, even in part."""

    def __init__(self) -> None:
        self.events = 0
        self.skipped: Counter[str] = Counter()
        self.unread_events = 0
        """A line may hold many. Those that cannot be parsed are told by their "schema" keys."""

    def read(self, log: TextIO) -> Iterator[LogEvent]:
        while line := log.readline(MAX_LINE):
            if len(line) == MAX_LINE:
                self.skipped["too long"] += 1
                self.unread_events += _schema_keys(line)
                while line and not line.endswith("\n"):
                    line = log.readline(MAX_LINE)
                    self.unread_events += _schema_keys(line)
            elif not line.isspace():
                yield from self._read_line(line)

    def _read_line(self, line: str) -> Iterator[LogEvent]:
        count, problems = 0, Counter[str]()
        for finding in scan(line):
            event = finding if isinstance(finding, str) else _checked(*finding)
            if isinstance(event, str):
                problems[event] += 1
            else:
                count += 1
                self.events += 1
                yield event
        if ours := [problem for problem in problems if problem != FOREIGN]:
            self.skipped[ours[0]] += 1
            self.unread_events += max(1, _schema_keys(line) - count)
        elif problems or not count:
            self.skipped[FOREIGN] += 1


def _schema_keys(text: str) -> int:
    return text.count('"schema"') + text.count('"schema\\"')


def _checked(name: str, fields: dict[str, Any]) -> LogEvent | str:
    """The event, or why it cannot be read."""
    try:
        return _event(name, fields) if _number(fields["schema"]) <= SCHEMA else "of a newer schema"
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
        return DAMAGED


def _event(name: str, fields: dict[str, Any]) -> LogEvent:
    about = _NO_NETWORK if name.startswith(UNATTACHED) else fields
    if name.startswith("server."):
        about = about | {"network": fields.get("model") or "", "tenant": fields.get("tenant") or ""}
    return LogEvent(
        name=name,
        network=_text(about["network"]),
        network_id=_text(about["network_id"]),
        tenant=_text(about["tenant"]),
        pid=int(_number(fields.get("pid", 0))),
        runtime_id=_text(fields.get("runtime_id", "")),
        time_us=_number(fields.get("time_us", 0)),
        machine=_machine(fields.get("machine")),
        dropped=int(_number(fields["dropped"])) if name == "log.dropped" else 0,
        error=_text(fields.get("error") or ""),
        request=_request(fields) if name == "inference.profile" else None,
    )


def _request(fields: dict[str, Any]) -> Request:
    submitted_us = _number(fields["submitted_us"])
    layers = fields.get("layers", ())
    figures = np.array([(x["time_us"], x["operations"], x["bytes"]) for x in layers], np.float64)
    if figures.shape[1:] not in ((), (3,)) or not ((figures >= 0) & (figures < _MAX_NUMBER)).all():
        raise ValueError("a layer's figure is out of range")
    slowest = fields["slowest_layer"]
    return Request(
        run_id=_text(fields["run_id"]),
        status=_text(fields["status"]),
        priority=_text(fields["priority"]),
        input_shapes=" ".join(f"{name}={dims}" for name, dims in fields["input_shapes"].items()),
        submitted_us=submitted_us,
        queue_us=_number(fields["queue_us"]),
        planning_us=_number(fields["planning_us"]),
        run_us=_number(fields["run_us"]),
        preempted_us=_number(fields["preempted_us"]),
        cpu_us=_number(fields["cpu_us"]),
        batch=max(1, int(_number(fields["batch"]))),
        convoy=int(_number(fields.get("convoy", 1))),
        delays=[(_text(x["tenant"]), _number(x["time_us"])) for x in fields.get("delayed_by", ())],
        slowest_layer="" if slowest is None else _text(slowest["name"]),
        slices=[
            Slice(
                int(_number(part["worker"])),
                submitted_us + _number(part["offset_us"]),
                _number(part["time_us"]),
            )
            for part in fields["slices"]
        ],
        layers=_layers(tuple(map(_layer_key, layers))),
        figures=figures,
    )


@lru_cache(maxsize=16)
def _layers(keys: tuple[tuple[Any, ...], ...]) -> tuple[Layer, ...]:
    """Each run of a network repeats its layers, so they are checked once."""
    return tuple(Layer(int(_number(number)), *map(_text, texts)) for number, *texts in keys)


def _machine(fields: Any) -> Machine | None:
    # An application may have bound a `machine` of its own, such as a host's name.
    if not isinstance(fields, dict) or "gflops" not in fields:
        return None
    machine = Machine(_number(fields["gflops"]), _number(fields["gigabytes_per_second"]))
    return machine if min(machine) >= 0.01 else None


def _number(value: Any) -> float:
    if not 0 <= value < _MAX_NUMBER:
        raise ValueError(f"{value} is out of range")
    return float(value)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{value!r} is not text")
    return value
