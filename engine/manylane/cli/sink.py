"""The logger that the command gives to its runtime."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from manylane.cli.terminal import say
from manylane.profiling.report.reader import Machine
from manylane.profiling.report.totals import Row


class Sink:
    """Writes events as JSON lines, and keeps the few that the command shows."""

    def __init__(self, file: TextIO | None) -> None:
        self.machine: Machine | None = None
        self.details: dict[str, list[Row]] = {}
        """By tenant."""
        self.dropped = 0
        self._file = file

    def info(self, event: str, **fields: Any) -> None:
        if event == "network.loaded" and "machine" in fields:
            self.machine = Machine(**fields["machine"])
        elif event == "network.details":
            self.details[fields["tenant"]] = fields["layers"]
        elif event == "log.dropped":
            self.dropped = fields["total"]
        if self._file is not None:
            self._file.write(json.dumps({"event": event, **fields}) + "\n")

    warning = info


@contextmanager
def open_sink(log: Path | None) -> Iterator[Sink]:
    with ExitStack() as stack:
        sink = Sink(stack.enter_context(log.open("w", encoding="utf-8")) if log else None)
        yield sink
    if log and sink.dropped:
        say(f"{sink.dropped:,} events came too fast to be written to {log}.")
