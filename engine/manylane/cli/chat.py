"""`manylane chat`."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Annotated, Any

import typer

import manylane as ml
from manylane.cli import options, terminal
from manylane.cli.sink import open_sink

if TYPE_CHECKING:
    from manylane.text import Generator


def chat(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder or hf://owner/repo.")],
    file: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model's file within that folder.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt.")] = None,
    temperature: Annotated[
        float, typer.Option(metavar="X", min=0, help="0 always takes the likeliest token.")
    ] = 0.7,
    top_p: Annotated[
        float, typer.Option(metavar="X", min=0, max=1, help="The probability to sample from.")
    ] = 0.9,
    top_k: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The most tokens to sample from.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Makes the answers repeatable.")
    ] = None,
    max_tokens: Annotated[
        int, typer.Option(metavar="N", min=1, help="The most tokens in one answer.")
    ] = 1024,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="End an answer there. Repeatable.")
    ] = None,
    threads: options.Threads = None,
    network_cache: options.NetworkCache = None,
    log: options.Log = None,
) -> None:
    """Talk with a language model. Each line of the input is one turn."""
    try:
        from manylane.text import Generator
    except ModuleNotFoundError as error:
        advice = "in a clone of Manylane, run pip install '.[text]'"
        raise ml.ManylaneError(f"chat needs {error.name}: {advice}") from None

    if sys.stdin is None:
        raise ml.InputError("standard input is closed, and chat reads its turns from there")
    sampling = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "seed": seed}
    with (
        open_sink(log) as sink,
        ml.Runtime(threads=threads, logger=sink, network_cache=network_cache) as runtime,
    ):
        with terminal.working_on(f"Loading {model}"):
            generator = Generator.load_blocking(runtime, model, file=file)
        conversation = Conversation(generator, system, max_tokens=max_tokens, stop=stop, **sampling)
        is_typed, was_stopped = sys.stdin.isatty(), False
        for line in _typed_lines() if is_typed else _piped_lines():
            if line.strip():
                is_stopped = not conversation.answer(line)
                if is_stopped and was_stopped and not is_typed:
                    raise KeyboardInterrupt  # A long file would leave no moment to end it in.
                was_stopped = is_stopped


class Conversation:
    def __init__(self, generator: Generator, system: str | None, **keywords: Any) -> None:
        self._generator, self._keywords = generator, keywords
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, str]] = []

    def answer(self, question: str) -> bool:
        """False if Ctrl-C stopped the answer. What was shown of it stays in the conversation."""
        asked, pieces, reason = {"role": "user", "content": question}, list[str](), None
        try:
            reason = self._show_answer(asked, pieces)
        except KeyboardInterrupt:
            pass
        except ml.InputError as error:
            if not sys.stdin.isatty():
                raise
            terminal.say(f"Error: {error}")
            return True
        terminal.show_flowing("\n")
        if reason == "max_tokens":
            terminal.say("(The answer reached --max-tokens.)")
        elif reason == "context":
            terminal.say("(The answer reached the end of the model's context.)")
        self._turns += [asked, {"role": "assistant", "content": "".join(pieces)}]
        return reason is not None

    def _show_answer(self, asked: dict[str, str], pieces: list[str]) -> str | None:
        from manylane.text.prompts import PromptTooLongError

        turns = self._turns
        while True:
            messages = [*self._opening, *turns, asked]
            try:
                with closing(self._generator.stream_blocking(messages, **self._keywords)) as stream:
                    for token in stream:
                        pieces.append(token.text)
                        terminal.show_flowing(token.text)
            except PromptTooLongError:
                if not turns:
                    raise
                # Half at once, since what remains has to be read anew each time.
                turns = turns[max(2, len(turns) // 4 * 2) :]
                continue
            if turns is not self._turns:
                self._turns = turns
                terminal.say("(The oldest turns were forgotten, to fit the model's context.)")
            return stream.reason


def _typed_lines() -> Iterator[str]:
    import readline  # noqa: F401 (it gives `input` editing and history)

    terminal.say("Ctrl-C stops an answer, and Ctrl-D ends the conversation.")
    # `input` writes its prompt to standard output, which may be a file of answers.
    shown, aside = ("> ", "") if sys.stdout.isatty() else ("", "> ")
    try:
        while True:
            print(aside, end="", file=sys.stderr, flush=True)
            yield input(shown)
    except EOFError:
        terminal.say("")


def _piped_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    try:
        for line in sys.stdin:
            yield line.removesuffix("\n")
    except UnicodeError as error:
        raise ml.InputError(f"standard input is not UTF-8 text: {error}") from None
