"""`manylane serve`."""

from __future__ import annotations

import importlib
import ipaddress
import json
import os
import re
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

import manylane as ml
from manylane.cli import options, terminal
from manylane.limits import DEFAULT_BODY_BYTES, DEFAULT_HTTP_PENDING, DEFAULT_SEQUENCE_IDLE_SECONDS

_CLOSING_SECONDS = 4
_OTLP_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


def serve(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="Model files, and folders of them.")
    ],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    grpc_port: Annotated[
        int | None, typer.Option(metavar="PORT", min=0, max=65535, help="Serve gRPC too.")
    ] = None,
    tls_cert: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A chain of certificates, in PEM.")
    ] = None,
    tls_key: Annotated[Path | None, typer.Option(metavar="FILE", help="Its private key.")] = None,
    keys: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A TOML file of tenants and API keys.")
    ] = None,
    threads: options.Threads = None,
    memory_budget: Annotated[
        str | None, typer.Option(metavar="SIZE", help="For weights and runs, such as 2GiB.")
    ] = None,
    network_cache: options.NetworkCache = None,
    max_pending: Annotated[
        int, typer.Option(metavar="N", min=1, help="A tenant's requests under way; more get 429.")
    ] = DEFAULT_HTTP_PENDING,
    max_body: Annotated[
        str, typer.Option(metavar="SIZE", help="Larger requests get 413.")
    ] = f"{DEFAULT_BODY_BYTES >> 20}MiB",
    precision: options.Precision = "float32",
    preload: Annotated[
        list[str] | None,
        typer.Option(
            metavar="MODEL", help="Load it before being ready: a pattern, or all. Repeatable."
        ),
    ] = None,
    model_option: Annotated[
        list[str] | None,
        typer.Option(metavar="MODEL:KEY=VALUE", help="A keyword for its loads. Repeatable."),
    ] = None,
    sequence_idle: Annotated[
        float, typer.Option(metavar="SECONDS", help="After which a sequence's state is dropped.")
    ] = DEFAULT_SEQUENCE_IDLE_SECONDS,
    profile: Annotated[bool, typer.Option("--profile", help="Log every run's profile.")] = False,
    access_log: Annotated[bool, typer.Option("--access-log", help="Log every request.")] = False,
    log: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Append log events there, not to stderr.")
    ] = None,
) -> None:
    """Serve a folder of models, by the Open Inference Protocol and by OpenAI's."""
    _need("manylane.serving.listener", "serving", "serve")
    if grpc_port is not None:
        _need("grpc", "--grpc-port", "grpc")
    from manylane.serving import listener
    from manylane.serving.repository import Repository
    from manylane.serving.service import Service, Settings

    if (tls_cert is None) != (tls_key is None):
        raise ml.UsageError("--tls-cert and --tls-key go together")
    certificate = listener.Certificate(tls_cert, tls_key) if tls_cert and tls_key else None
    options.refuse_overwriting([log], [*filter(None, [keys, tls_cert, tls_key])])
    budget = None if memory_budget is None else _parse_size("--memory-budget", memory_budget)
    most = _parse_size("--max-body", max_body)
    settings = Settings(keys, max_pending, most, preload or (), access_log, sequence_idle)
    last_resort = threading.Timer(_CLOSING_SECONDS, os._exit, [0])
    with ExitStack() as stack:
        stack.callback(last_resort.cancel)
        file = stack.enter_context(log.open("a", encoding="utf-8")) if log else sys.stderr
        if any(map(os.environ.get, _OTLP_VARIABLES)):
            _export_spans(stack)
        runtime = ml.Runtime(
            threads=threads,
            memory_budget=budget,
            logger=_json_logger(file),
            network_cache=network_cache,
        )
        keywords = {"precision": precision, "profiling": profile}, _by_model(model_option or ())
        service = Service(Repository(stack.enter_context(runtime), folder, *keywords), settings)
        socket = stack.enter_context(listener.listen(host, port))
        host, port = socket.getsockname()[:2]

        def announce(grpc_port: int | None) -> None:
            shown, scheme = f"[{host}]" if ":" in host else host, "https" if certificate else "http"
            terminal.say(f"Serving {folder} at {scheme}://{shown}:{port}")
            if grpc_port is not None:
                terminal.say(f"Serving gRPC at {shown}:{grpc_port}")
            if keys is None and not ipaddress.ip_address(host).is_loopback:
                terminal.say("Warning: without --keys, all who connect may run and unload models.")

        server = listener.Server(service, socket, certificate, grpc_port, announce)
        try:
            server.run_until_signalled()
        finally:
            if server.started:  # A log that nobody reads must not keep the process from ending.
                last_resort.start()


def _need(module: str, what: str, extra: str) -> None:
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        advice = f"in a clone of Manylane, run pip install '.[{extra}]'"
        raise ml.ManylaneError(f"{what} needs {error.name}: {advice}") from None


def _by_model(given: Sequence[str]) -> dict[str, dict[str, Any]]:
    """A value is JSON, or else plain text."""
    by_model: dict[str, dict[str, Any]] = {}
    for option in given:
        if not (found := re.fullmatch(r"(.+?):(\w+)=(.*)", option, re.DOTALL)):
            form = "MODEL:KEY=VALUE, such as vad:state=auto"
            raise ml.UsageError(f"--model-option takes {form}, not {option!r}")
        model, key, value = found.groups()
        with suppress(ValueError):
            value = json.loads(value)
        by_model.setdefault(model, {})[key] = value
    return by_model


def _export_spans(stack: ExitStack) -> None:
    """As OpenTelemetry's own variables say, unless a launcher has seen to that."""
    try:
        _need("opentelemetry.exporter.otlp.proto.http", "exporting spans", "otel")
    except ml.ManylaneError as error:  # A cluster may set the variables for all its programs.
        terminal.say(f"Warning: {error}")
        return
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        os.environ.setdefault("OTEL_SERVICE_NAME", "manylane")
        trace.set_tracer_provider(provider := TracerProvider(shutdown_on_exit=False))
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        stack.callback(provider.shutdown)


def _parse_size(option: str, text: str) -> int:
    from manylane.serving.sizes import parse_size

    try:
        return parse_size(text)
    except ValueError as error:
        raise ml.UsageError(f"{option}: {error}, not {text!r}") from None


def _json_logger(file: TextIO) -> Any:
    import structlog
    from structlog.processors import JSONRenderer, TimeStamper, add_log_level

    return structlog.wrap_logger(
        structlog.WriteLogger(file), [add_log_level, TimeStamper("iso"), JSONRenderer()]
    )
