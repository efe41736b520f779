"""A request as OpenTelemetry's spans. They are made on its caller's thread, outside all locks."""

from __future__ import annotations

import time
from typing import Any

from manylane.profiling.records import NetworkLabel, RunRecord
from manylane.profiling.spans import tracer
from manylane.runtime.request import Request


class RequestSpan:
    """It is the current span from `begin` to `end`, so the request's log events name it."""

    def __init__(self, source: Any, network: NetworkLabel) -> None:
        from opentelemetry import context, trace

        about = {"manylane.network": network.name, "manylane.network_id": network.id}
        self._tracer, self._span = source, source.start_span("manylane.request", attributes=about)
        self._epoch_ns = time.time_ns() - time.monotonic_ns()
        self._token = context.attach(trace.set_span_in_context(self._span))

    @classmethod
    def begin(cls, network: NetworkLabel) -> RequestSpan | None:
        return cls(source, network) if (source := tracer()) else None

    def end(self, request: Request) -> None:
        from opentelemetry import context, trace

        span = self._span
        if request.ended_ns and span.is_recording():
            self._describe(request)
        if request.verdict or not request.ended_ns:
            error = request.error
            span.set_attribute("error.type", type(error).__name__ if error else "refused")
            span.set_status(trace.StatusCode.ERROR, str(error or "")[:2000])
        span.end()
        context.detach(self._token)

    def _describe(self, request: Request) -> None:
        about = {"manylane.tenant": request.tenant.name, "manylane.priority": request.priority.name}
        self._span.set_attributes(about)
        started_ns = request.started_ns or request.ended_ns
        self._child(self._span, "manylane.queue", request.submitted_ns, started_ns, {})
        if request.started_ns:
            about_run = {"manylane.cpu_us": request.cpu_ns / 1e3} if request.is_run else {}
            run = self._child(self._span, "manylane.run", started_ns, request.ended_ns, about_run)
            if request.record:
                self._add_layers(run, started_ns, request.record)

    def _add_layers(self, run: Any, start_ns: int, record: RunRecord) -> None:
        """End to end, since only their lengths are known."""
        times = () if record.layer_ns is None else record.layer_ns.tolist()
        for layer, time_ns in zip(record.layers, times, strict=False):
            if time_ns:
                about = {"manylane.layer": layer.name, "manylane.backend": layer.backend}
                self._child(run, layer.op, start_ns, start_ns + time_ns, about)
                start_ns += time_ns

    def _child(self, parent: Any, name: str, start_ns: int, end_ns: int, about: Any) -> Any:
        from opentelemetry.trace import set_span_in_context

        within, start = set_span_in_context(parent), self._epoch_ns + start_ns
        span = self._tracer.start_span(name, within, attributes=about, start_time=start)
        span.end(self._epoch_ns + end_ns)
        return span
