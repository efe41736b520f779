"""Options that several subcommands share."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import typer

from manylane.errors import UsageError

DEFAULT_BACKENDS = "cpu,reference"

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Backends = Annotated[str, typer.Option(metavar="A,B", help="Backends, in order of preference.")]
Precision = Annotated[Literal["float32", "bfloat16"], typer.Option(help="Of the arithmetic.")]
Signature = Annotated[str | None, typer.Option(help="Which signature of a TFLite model to use.")]
Threads = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Cores to use. By default, all.")
]
NetworkCache = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Keep compiled networks there, for next time.")
]
Top = Annotated[int, typer.Option(metavar="N", min=1, help="Rows to show in each table.")]
Log = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write the log events there, as JSON lines.")
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="NAME=SIZES",
        help="An input's shape (ids=1,128) or a named dimension's size (batch=4). Repeatable. "
        "Open dimensions are otherwise 1.",
    ),
]


def backend_names(option: str) -> list[str]:
    return [name.strip() for name in option.split(",")]


def parse_shapes(options: Sequence[str] | None) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for option in options or ():
        name, _, sizes = option.rpartition("=")
        parts = re.split(r"[,x]", sizes.strip("[]() ").rstrip(","))
        if not name or not all(re.fullmatch(r"\s*[0-9]{1,18}\s*", part) for part in parts):
            raise UsageError(f"--shape takes NAME=SIZES, such as ids=1,128, not {option!r}")
        shapes[name] = tuple(map(int, parts))
    return shapes


def refuse_overwriting(outputs: Sequence[Path | None], inputs: Sequence[str | Path]) -> None:
    for output in outputs:  # Path.resolve raises on a loop of links
        if output is not None and os.path.realpath(output) in map(os.path.realpath, inputs):
            raise UsageError(f"{output} is being read, so it cannot also be written")
