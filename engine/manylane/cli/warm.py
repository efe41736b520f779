"""`manylane warm`."""

from __future__ import annotations

import time
from typing import Annotated

import typer

import manylane as ml
from manylane.backends.native import compilers
from manylane.cli import options, terminal
from manylane.profiling.text import duration
from manylane.runtime.cpu_quota import default_threads


def warm(
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="MODEL", help="By default, every kernel is compiled."),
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
        if model is None:
            _compile_everything()
        else:
            runtime = ml.Runtime(network_cache=network_cache)
            with terminal.working_on(f"Compiling kernels for {model}"), runtime:
                runtime.load_blocking(model, precision=precision)
        time_us = (time.perf_counter() - start) * 1e6
        results.append({"model": model, "time_us": time_us})
        if not as_json:
            terminal.show(f"{model or 'All kernels'}: ready after {duration(time_us)}")
    if as_json:
        terminal.show_json({"warmed": results})


def _compile_everything() -> None:
    from manylane.backends.cpu.isa import current_target
    from manylane.backends.cpu.ops.inventory import inventory

    compilers.allow(warm, default_threads())
    try:
        missing = [kernel for kernel in inventory(current_target()) if kernel.prepare()]
        with terminal.progress() as bars:
            for kernel in bars.track(missing, description="Compiling kernels"):
                kernel.load()
    finally:
        compilers.withdraw(warm)
