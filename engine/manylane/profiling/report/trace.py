"""Writes a Chrome trace, for Perfetto, as the events stream by."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator
from typing import Any, TextIO

from manylane.profiling.report.reader import LogEvent, Request
from manylane.profiling.report.tables import headline
from manylane.profiling.report.totals import Row

_MAX_REMEMBERED_LANES = 10_000
_COUNTS = ("events", "skipped_lines", "unread_events", "dropped_events")


class TraceWriter:
    """A process per runtime and a lane per worker. Waiting has a track per tenant."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._named: set[tuple[int, int]] = set()
        self._separator = ""
        file.write('{"displayTimeUnit": "ms", "traceEvents": [\n')

    def add(self, event: LogEvent) -> None:
        # Containers reuse process ids, and a process may have several runtimes.
        process = zlib.crc32(ascii((event.pid, event.runtime_id)).encode()) >> 1
        if event.request is not None:
            entries = [*self._names(process, event, event.request), *_spans(event, event.request)]
        else:
            about: Row = {"network": event.network, "tenant": event.tenant, "error": event.error}
            about |= {"dropped": event.dropped} if event.dropped else {}
            instant = {"ph": "i", "s": "p", "tid": 0, "ts": round(event.time_us)}
            entries = [instant | {"name": event.name, "args": about}]
        for entry in entries:
            self._file.write(self._separator + json.dumps(entry | {"pid": process}))
            self._separator = ",\n"

    def finish(self, report: Row) -> None:
        """The trace may travel alone, so it says what the log lacked."""
        about = {key: report[key] for key in _COUNTS} | {"summary": headline(report)}
        self._file.write(f'\n], "metadata": {json.dumps(about)}}}\n')

    def _names(self, process: int, event: LogEvent, request: Request) -> Iterator[dict[str, Any]]:
        if len(self._named) > _MAX_REMEMBERED_LANES:
            self._named.clear()  # Naming a lane twice does no harm.
        for worker, _, _ in request.slices:
            if (process, worker) not in self._named:
                self._named.add((process, worker))
                names = {"process_name": f"process {event.pid}", "thread_name": f"worker {worker}"}
                for kind, name in names.items():
                    yield {"ph": "M", "name": kind, "tid": worker + 1, "args": {"name": name}}


def _spans(event: LogEvent, request: Request) -> Iterator[dict[str, Any]]:
    about = {
        "tenant": event.tenant,
        "run_id": request.run_id,
        "status": request.status,
        "priority": request.priority,
        "input_shapes": request.input_shapes,
    }
    waiting = {"cat": "waiting", "name": f"{event.tenant} waiting", "id": request.run_id, "tid": 0}
    # A request that never ran has no other span.
    yield waiting | {"ph": "b", "ts": round(request.submitted_us), "args": about}
    yield waiting | {"ph": "e", "ts": round(request.submitted_us + request.queue_us)}
    for worker, start_us, time_us in request.slices:
        name = f"{event.tenant}: {event.network}"
        yield _span("run", name, worker, start_us, start_us + time_us) | {"args": about}
    yield from _layer_spans(request)


def _layer_spans(request: Request) -> Iterator[dict[str, Any]]:
    """Logs hold layers' durations, not their starts, so they are laid end to end."""
    parts = [("planning", "", request.planning_us)] + [
        (op, name, time_us)
        for (_, name, op, _), (time_us, _, _) in zip(
            request.layers, request.figures.tolist(), strict=True
        )
    ]
    parts.reverse()
    for worker, now, time_us in request.slices:
        end = now + time_us
        while parts and now < end:
            op, name, left_us = parts.pop()
            until = min(now + left_us, end)
            if round(until) > round(now):
                yield _span("layer", op, worker, now, until) | {"args": {"layer": name}}
            if now + left_us > end:
                parts.append((op, name, now + left_us - end))
            now = until


def _span(category: str, name: str, worker: int, start_us: float, end_us: float) -> dict[str, Any]:
    # Rounding the two ends, and not the length, keeps a layer inside its slice.
    start, end = round(start_us), round(end_us)
    times = {"ts": start, "dur": end - start}
    return {"ph": "X", "cat": category, "name": name, "tid": worker + 1, **times}
