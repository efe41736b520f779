"""The `manylane` command. Each subcommand has a module, and imports what is slow only when run."""

from __future__ import annotations

import io
import sys
from collections.abc import Sequence
from typing import NoReturn

import typer

from manylane.cli import chat, demo, inspect, report, run, serve, warm
from manylane.cli.terminal import ExitCode, say
from manylane.errors import InternalError, ManylaneError, UsageError

app = typer.Typer(
    help="Run, inspect and profile ONNX and TFLite models.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(demo.demo)
app.command()(inspect.inspect)
app.command()(run.run)
app.command()(chat.chat)
app.command()(report.report)
app.command()(serve.serve)
app.command()(warm.warm)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every terminal has every script.
    try:
        app(arguments, prog_name="manylane")
    except InternalError as error:
        say(f"Internal error: {error}")
        say("The fault is Manylane's, not yours. Please report it, with the model if you can.")
        sys.exit(ExitCode.FAILED)
    except ManylaneError as error:
        say(f"Error: {error}")
        sys.exit(ExitCode.USAGE if isinstance(error, UsageError) else ExitCode.FAILED)
    except OSError as error:
        say(f"Error: {error.filename}: {error.strerror}" if error.filename else f"Error: {error}")
        sys.exit(ExitCode.FAILED)
    sys.exit(0)
