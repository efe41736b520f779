"""`manylane serve`."""

from __future__ import annotations

import ipaddress
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

import manylane as ml
from manylane.cli import options, terminal
from manylane.limits import DEFAULT_BODY_BYTES, DEFAULT_HTTP_PENDING


def serve(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="Model files, or NAME/VERSION/model.onnx.")
    ],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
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
    profile: Annotated[bool, typer.Option("--profile", help="Log every run's profile.")] = False,
    log: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Append log events there, not to stderr.")
    ] = None,
) -> None:
    """Serve a folder of models over the Open Inference Protocol."""
    try:
        from manylane.serving import create_app, listener
    except ModuleNotFoundError as error:
        advice = "in a clone of Manylane, run pip install '.[serve]'"
        raise ml.ManylaneError(f"serving needs {error.name}: {advice}") from None

    options.refuse_overwriting([log], [keys] if keys else [])
    budget = None if memory_budget is None else _parse_size("--memory-budget", memory_budget)
    with ExitStack() as stack:
        file = stack.enter_context(log.open("a", encoding="utf-8")) if log else sys.stderr
        runtime = ml.Runtime(
            threads=threads,
            memory_budget=budget,
            logger=_json_logger(file),
            network_cache=network_cache,
        )
        app = create_app(
            folder,
            runtime=stack.enter_context(runtime),
            keys=keys,
            max_pending=max_pending,
            max_body_bytes=_parse_size("--max-body", max_body),
            load_options={"precision": precision, "profiling": profile},
        )
        socket = stack.enter_context(listener.listen(host, port))
        host, port = socket.getsockname()[:2]
        terminal.say(f"Serving {folder} at http://{f'[{host}]' if ':' in host else host}:{port}")
        if keys is None and not ipaddress.ip_address(host).is_loopback:
            terminal.say("Warning: without --keys, all who can connect may run and unload models.")
        listener.run(app, socket)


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
