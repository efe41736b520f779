"""`manylane warm`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated

import typer

import manylane as ml
from manylane.cli import options, terminal
from manylane.cli.samples import common_graphs
from manylane.profiling.text import duration


def warm(
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="MODEL", help="By default, the common kernels are compiled."),
    ] = None,
    precision: options.Precision = "float32",
    network_cache: options.NetworkCache = None,
    as_json: options.Json = False,
) -> None:
    """Compile kernels, and with --network-cache whole networks, ahead of time."""
    results = []
    sources: list[str | None] = [*models] if models else [None]
    for model in sources:
        start = time.perf_counter()
        with terminal.working_on(f"Compiling kernels for {model or 'common models'}"):
            _compile(model, precision, network_cache)
        time_us = (time.perf_counter() - start) * 1e6
        results.append({"model": model, "time_us": time_us})
        if not as_json:
            terminal.show(f"{model or 'Common kernels'}: ready after {duration(time_us)}")
    if as_json:
        terminal.show_json({"warmed": results})


def _compile(model: str | None, precision: str, network_cache: Path | None) -> None:
    sources: list[str | ml.Graph] = [*common_graphs()] if model is None else [model]
    with ml.Runtime(network_cache=network_cache if model else None) as runtime:
        for source in sources:
            runtime.load_blocking(source, precision=precision)
