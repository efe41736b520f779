"""`manylane report`."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from manylane.cli import options, terminal
from manylane.errors import InputError, UsageError
from manylane.profiling.report import changes, tables
from manylane.profiling.report.page import Timeline, render_page
from manylane.profiling.report.reader import LogEvent, LogReader
from manylane.profiling.report.totals import Row, Totals
from manylane.profiling.report.trace import TraceWriter
from manylane.profiling.text import printable

STANDARD_INPUT = "-"
_ADVICE = "Manylane's events must be JSON lines, in UTF-8 and not compressed."


def report(
    logs: Annotated[
        list[str] | None,
        typer.Argument(metavar="LOG", help="JSON-lines logs. By default, standard input."),
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write one self-contained page.")
    ] = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a Chrome trace, for Perfetto.")
    ] = None,
    compare: Annotated[
        str | None, typer.Option(metavar="BEFORE", help="Show what changed since this log.")
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(metavar="PERCENT", min=0, help="The least change that counts.")
    ] = None,
    fail_on_regression: Annotated[
        bool, typer.Option("--fail-on-regression", help="Exit with 3 if something got slower.")
    ] = False,
    top: options.Top = 10,
    as_json: options.Json = False,
) -> None:
    """Sum up logs by tenant, network and layer."""
    logs = logs or [STANDARD_INPUT]
    if STANDARD_INPUT in logs and (sys.stdin is None or sys.stdin.isatty()):
        raise UsageError("give a log file, or pipe a log to standard input")
    if compare is None and (tolerance is not None or fail_on_regression):
        raise UsageError("--tolerance and --fail-on-regression need --compare BEFORE")
    options.refuse_overwriting([html, trace], [*logs, *filter(None, [compare])])
    reader, totals, timeline, after = LogReader(), Totals(), Timeline(), changes.Samples()
    before = None if compare is None else _samples(compare)
    with ExitStack() as stack:
        consumers = [totals.add, timeline.add] if html else [totals.add]
        consumers += [after.add] if before else []
        if trace:
            writer = TraceWriter(stack.enter_context(trace.open("w", encoding="utf-8")))
            stack.callback(lambda: writer.finish(totals.result(reader)))
            consumers.append(writer.add)
        for event in _events(reader, logs):
            for consume in consumers:
                consume(event)
    result = totals.result(reader)
    if not reader.events:
        raise InputError(f"found no events. {tables.headline(result)} {_ADVICE}")
    if before:
        result["comparison"] = changes.compare(before, after, tolerance and tolerance / 100)
    if html:
        html.write_text(render_page(result, totals, timeline), encoding="utf-8")
    if as_json:
        terminal.show_json(result)
    elif before:
        terminal.show(tables.headline(result))
        terminal.show(tables.verdict(result["comparison"]))
        terminal.show_table(tables.changes(result["comparison"], top))
    else:
        _show(result, top)
    if fail_on_regression:
        _judge(result["comparison"]["networks"])


def _samples(log: str) -> changes.Samples:
    reader, samples = LogReader(), changes.Samples()
    for event in _events(reader, [log]):
        samples.add(event)
    if not reader.events:
        raise InputError(f"found no events in {log}. {_ADVICE}")
    return samples


def _judge(networks: Sequence[Row]) -> None:
    """A check that has compared nothing must not pass."""
    if not networks:
        least = changes.FEWEST_RUNS
        raise InputError(f"no network has {least} profiled runs of like shapes in both logs")
    if any(row["is_regression"] for row in networks):
        raise typer.Exit(terminal.ExitCode.DIFFERENT)


def _events(reader: LogReader, logs: Sequence[str]) -> Iterator[LogEvent]:
    for log in logs:
        with terminal.progress() as bars, ExitStack() as stack:
            if log == STANDARD_INPUT:
                file, size = sys.stdin.buffer, None
            else:
                file = stack.enter_context(Path(log).open("rb"))
                size = Path(log).stat().st_size if file.seekable() else None
            task = bars.add_task(f"Reading {printable(log)}", total=size)
            text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="replace")
            stack.callback(text.detach)
            for event in reader.read(text):
                yield event
                if size and reader.events % 256 == 0:
                    bars.update(task, completed=file.tell())


def _show(result: Row, top: int) -> None:
    terminal.show(tables.headline(result))
    terminal.show_table(tables.tenants(result, top))
    terminal.show_table(tables.networks(result, top))
    for network in result["networks"][:top]:
        title = f"Layers of {tables.network_title(network)}"
        terminal.show_table(tables.layers(title, network["layers"], top))
    terminal.show_table(tables.delays(result, top))
    terminal.show_table(tables.slowest_requests(result, top, wide=False))
    terminal.show_table(tables.incidents(result, top))
    terminal.show_table(tables.errors(result, top))
    if not result["slowest_requests"]:
        terminal.show()
        terminal.show("No request was profiled. For times, load with profiling=True.")
