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
from manylane.profiling.report import tables
from manylane.profiling.report.page import Timeline, render_page
from manylane.profiling.report.reader import LogEvent, LogReader
from manylane.profiling.report.totals import Row, Totals
from manylane.profiling.report.trace import TraceWriter
from manylane.profiling.text import printable

STANDARD_INPUT = "-"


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
    top: options.Top = 10,
    as_json: options.Json = False,
) -> None:
    """Sum up logs by tenant, network and layer."""
    logs = logs or [STANDARD_INPUT]
    if STANDARD_INPUT in logs and (sys.stdin is None or sys.stdin.isatty()):
        raise UsageError("give a log file, or pipe a log to standard input")
    options.refuse_overwriting([html, trace], logs)
    reader, totals, timeline = LogReader(), Totals(), Timeline()
    with ExitStack() as stack:
        consumers = [totals.add, timeline.add] if html else [totals.add]
        if trace:
            writer = TraceWriter(stack.enter_context(trace.open("w", encoding="utf-8")))
            stack.callback(lambda: writer.finish(totals.result(reader)))
            consumers.append(writer.add)
        for event in _events(reader, logs):
            for consume in consumers:
                consume(event)
    result = totals.result(reader)
    if not reader.events:
        advice = "Manylane's events must be JSON lines, in UTF-8 and not compressed."
        raise InputError(f"found no events. {tables.headline(result)} {advice}")
    if html:
        html.write_text(render_page(result, totals, timeline), encoding="utf-8")
    if as_json:
        terminal.show_json(result)
    else:
        _show(result, top)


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
    terminal.show_table(tables.slowest_requests(result, top, wide=False))
    terminal.show_table(tables.incidents(result, top))
    terminal.show_table(tables.errors(result, top))
    if not result["slowest_requests"]:
        terminal.show()
        terminal.show("No request was profiled. For times, load with profiling=True.")
