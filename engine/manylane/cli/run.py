"""`manylane run`."""

from __future__ import annotations

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from manylane.cli import options, terminal
from manylane.cli.sink import open_sink
from manylane.cli.tensors import read_inputs
from manylane.cli.trial import Settings, run_models
from manylane.profiling.report import tables
from manylane.profiling.report.totals import Row
from manylane.profiling.text import Table, counted, duration

_FILES = "An .npz file, or a folder with one for each model."


def run(
    models: Annotated[list[str], typer.Argument(metavar="MODEL", help="Files or hf:// names.")],
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            "-i",
            metavar="[NAME=]FILE",
            help="A .npy or .npz file. Repeatable. Other inputs are generated.",
        ),
    ] = None,
    shapes: options.Shapes = None,
    seed: Annotated[int, typer.Option(metavar="N", min=0, help="For generated inputs.")] = 0,
    iterations: Annotated[
        int,
        typer.Option(
            "--iterations", "-n", metavar="N", min=1, help="Timed runs, after a first one."
        ),
    ] = 10,
    concurrency: Annotated[
        int,
        typer.Option(
            "--concurrency", "-c", metavar="N", min=1, max=16_384, help="Requests in flight."
        ),
    ] = 1,
    threads: options.Threads = None,
    network_cache: options.NetworkCache = None,
    backends: options.Backends = options.DEFAULT_BACKENDS,
    precision: options.Precision = "float32",
    signature: options.Signature = None,
    profile: Annotated[bool, typer.Option("--profile", help="Time each layer.")] = False,
    network_details: Annotated[
        bool, typer.Option("--network-details", help="Show each layer's kernel and sources.")
    ] = False,
    log: options.Log = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help=f"Save the outputs. {_FILES}")
    ] = None,
    compare_outputs: Annotated[
        Path | None, typer.Option(help=f"Compare with saved outputs. {_FILES}")
    ] = None,
    compare_backend: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="Compare with these backends, layer by layer."),
    ] = None,
    tolerance: Annotated[
        float, typer.Option(min=0, help="Allowed difference, as a fraction of the largest value.")
    ] = 1e-3,
    top: options.Top = 10,
    as_json: options.Json = False,
) -> None:
    """Run and time models, all at once, each as a tenant of its own."""
    read = [*models, *(inputs or ()), *([compare_outputs] if compare_outputs else ())]
    options.refuse_overwriting([log, output], read)
    settings = Settings(
        inputs=read_inputs(inputs or ()),
        shapes=options.parse_shapes(shapes),
        seed=seed,
        iterations=iterations,
        concurrency=concurrency,
        threads=threads,
        network_cache=network_cache,
        backends=options.backend_names(backends),
        precision=precision,
        signature=signature,
        profile=profile,
        network_details=network_details,
        output=output,
        saved_outputs=compare_outputs,
        other_backends=None if compare_backend is None else options.backend_names(compare_backend),
        tolerance=tolerance,
    )
    with open_sink(log) as sink:
        results = asyncio.run(run_models(models, settings, sink))
    if as_json:
        terminal.show_json({"models": results})
    else:
        _show(results, top)
    if not all(each["agrees"] for result in results for each in result["comparisons"]):
        raise typer.Exit(terminal.ExitCode.DIFFERENT)


def _show(results: list[Row], top: int) -> None:
    for result in results:
        terminal.show_table(_tensors(result))
        terminal.show_table(_details(result))
        title = f"Slowest layers of {result['name']}"
        terminal.show_table(tables.layers(title, result.get("layers", ()), top))
    rows = [
        (
            result["name"],
            duration(result["load_us"]),
            duration(result["first_run_us"]),
            f"{result['runs']:,}",
            *(duration(result["latency"][key]) for key in ("min_us", "p50_us", "p99_us")),
            f"{result['runs_per_second']:,.1f}",
        )
        for result in results
    ]
    columns = ("Model", ">Load", ">First", ">Runs", ">Min", ">p50", ">p99", ">Runs/s")
    terminal.show_table(Table("Times", columns, rows))
    for result in results:
        for comparison in result["comparisons"]:
            _show_comparison(result["name"], comparison, top)


def _tensors(result: Row) -> Table:
    rows = [
        (role, tensor["name"], tensor["dtype"], tensor["shape"], _contents(tensor))
        for role in ("input", "output")
        for tensor in result[f"{role}s"]
    ]
    return Table(result["name"], ("", "Name", "Type", "Shape", "Values"), rows)


def _contents(tensor: Row) -> str:
    extent = f"{tensor['min']:.4g} to {tensor['max']:.4g}" if tensor["min"] is not None else ""
    notes = [f"{tensor['not_finite']:,} not finite"] if tensor["not_finite"] else []
    notes += ["generated"] if tensor.get("generated") else []
    return ", ".join(filter(None, [extent, *notes]))


def _details(result: Row) -> Table:
    rows = [
        (x["id"], x["name"], x["op"], x["backend"], x["kernel"] or "", ", ".join(x["sources"]))
        for x in result.get("details", ())
    ]
    columns = (">Id", "Layer", "Op", "Backend", "Kernel", "Stands for")
    return Table(f"Layers of {result['name']}", columns, rows)


def _show_comparison(name: str, comparison: Row, top: int) -> None:
    verdict = "agrees with" if comparison["agrees"] else "DIFFERS from"
    outputs = sorted(comparison["outputs"], key=lambda row: row["agrees"])[:top]
    rows = [(row["name"], "yes" if row["agrees"] else "no", _error(row)) for row in outputs]
    title = f"{name} {verdict} {comparison['against']}"
    terminal.show_table(Table(title, ("Output", "Agrees", "Difference"), rows))
    if first := comparison.get("first_difference"):
        layer = first["layer"]
        terminal.show(
            f"The first layer to differ is {layer['name']} ({layer['op']} on {layer['backend']}, "
            f"id {layer['id']}), in {first['tensor']}: {_error(first)}"
        )
    elif "tensors_compared" in comparison:
        terminal.show(
            f"No layer differs: {counted(comparison['tensors_compared'], 'tensor')} compared."
        )


def _error(verdict: Row) -> str:
    return verdict["problem"] or f"{verdict['error']:.2g} of the largest value"
