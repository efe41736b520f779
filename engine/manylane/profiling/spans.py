"""OpenTelemetry, for an application that has set up a tracer. No other ever imports it."""

from __future__ import annotations

import sys
from typing import Any

API = "opentelemetry.trace"


def tracer() -> Any:
    """None until the application has set a provider."""
    trace: Any = sys.modules.get(API)
    if not hasattr(trace, "get_tracer_provider"):  # Another thread may be importing it.
        return None
    provider = trace.get_tracer_provider()
    is_idle = isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider)
    return None if is_idle else provider.get_tracer("manylane")


def trace_fields() -> dict[str, str]:
    """The ids of the current span, for a log event."""
    trace: Any = sys.modules.get(API)
    if not hasattr(trace, "get_current_span"):
        return {}
    span = trace.get_current_span().get_span_context()
    ids = {"trace_id": f"{span.trace_id:032x}", "span_id": f"{span.span_id:016x}"}
    return ids if span.is_valid else {}
