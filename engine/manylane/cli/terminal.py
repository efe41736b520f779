"""All that the command prints. Results go to standard output, the rest to standard error.

Text from models, logs and arguments is never read as markup, and its control characters are
spelled out.
"""

from __future__ import annotations

import enum
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from manylane.profiling.text import Table, printable

if TYPE_CHECKING:
    from rich.progress import Progress

_UNLIMITED_WIDTH = 100_000
_STEERING = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
"""Controls other than tab and newline, and the marks that reorder a line."""


class ExitCode(enum.IntEnum):
    FAILED = 1
    USAGE = 2
    DIFFERENT = 3


def say(message: str) -> None:
    """Later lines are indented, so that a name with a line break cannot pose as a message."""
    print("\n  ".join(map(printable, message.split("\n"))), file=sys.stderr)


def show(line: str = "") -> None:
    print(printable(line))


def show_flowing(text: str) -> None:
    """A piece of prose, at once. It keeps its lines, and the joiners that some scripts need."""
    print(_STEERING.sub(lambda found: printable(found[0]), text), end="", flush=True)


def show_json(result: object) -> None:
    print(json.dumps(result, indent=2))


def show_table(table: Table) -> None:
    from rich import box
    from rich.cells import cell_len
    from rich.console import Console
    from rich.table import Table as RichTable
    from rich.text import Text

    if not table.rows:
        return
    # In a file or a pipe a row stays one line, for grep.
    console = Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH)
    rows = [[printable(cell) for cell in row] for row in table.rows]
    drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, column in enumerate(table.columns):
        # Where the terminal is narrow, long names wrap and figures stay whole.
        is_short = all(cell_len(row[index]) <= 12 for row in rows)
        justify = "right" if column.startswith(">") else "left"
        drawn.add_column(column.lstrip(">"), justify=justify, no_wrap=is_short, overflow="fold")  # type: ignore[arg-type]
    for row in rows:
        drawn.add_row(*map(Text, row))
    console.print(Text(f"\n{printable(table.title)}", style="bold"))
    console.print(drawn)
    if table.note:
        console.print(Text(printable(table.note), style="dim"))


def progress() -> Progress:
    """Bars that vanish when done, and that only a terminal sees. Descriptions must be printable."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    )


@contextmanager
def working_on(description: str) -> Iterator[None]:
    """Shows that something of unknown length is under way."""
    with progress() as bars:
        bars.add_task(printable(description), total=None)
        yield
