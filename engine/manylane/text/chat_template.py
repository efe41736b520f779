"""From a conversation to the text that a model was trained to continue."""

from __future__ import annotations

import io
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn, TypeAlias

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from manylane.errors import InputError, ModelError
from manylane.text.folder import Folder
from manylane.text.tokenizer import Tokenizer

Message: TypeAlias = Mapping[str, Any]

_FILE = "chat_template.jinja"
_MOST_CHARACTERS = 1 << 24
"""Some four million tokens. A template that runs away is stopped there."""


class ChatTemplate:
    """A template that is missing or damaged fails chats alone, since other prompts need none."""

    def __init__(self, folder: Folder, tokenizer: Tokenizer) -> None:
        self._special = tokenizer.special
        self._source: object = folder.text(_FILE)
        self._label = folder.label(_FILE)
        self._absence = f"{self._label} is empty"
        if self._source is None:
            self._source = tokenizer.settings.get("chat_template")
            self._label = folder.label("the chat_template of tokenizer_config.json")
            self._absence = f"there is neither {_FILE} nor {self._label}"

    def render(self, messages: Sequence[Message]) -> str:
        """The text ends where the assistant's answer begins."""
        pieces = self._template.generate(
            self._special, messages=messages, add_generation_prompt=True, tools=None, documents=None
        )
        text = io.StringIO()
        try:
            for piece in pieces:
                if text.tell() + len(piece) > _MOST_CHARACTERS:
                    raise InputError(
                        f"{self._label} makes more than {_MOST_CHARACTERS:,} characters "
                        "of these messages"
                    )
                text.write(piece)
        except InputError:
            raise
        except jinja2.exceptions.SecurityError as error:
            raise ModelError(f"{self._label} does what a template may not: {error}") from None
        except Exception as error:  # A template is a program, and can raise anything.
            raise InputError(f"the chat template fails on these messages: {error!r}") from error
        return text.getvalue()

    @cached_property
    def _template(self) -> jinja2.Template:
        source = self._source
        if not source:
            raise ModelError(f"chat messages need a chat template, and {self._absence}")
        if isinstance(source, list):
            entries = [each for each in source if isinstance(each, dict)]
            source = {str(each.get("name")): each.get("template") for each in entries}
        if isinstance(source, dict):
            if "default" not in source:
                raise ModelError(f"{self._label} has no template named 'default', only {[*source]}")
            source = source["default"]
        if not isinstance(source, str):
            raise ModelError(f"{self._label} is not text")
        try:
            return _environment().from_string(source)
        except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
            raise ModelError(f"{self._label} is not a valid template: {error}") from None


def _environment() -> jinja2.Environment:
    """With what Hugging Face's templates take for granted."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=_now)
    return environment


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it changes nothing."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        inside = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(inside, lineno=line)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter sorts keys, and escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(reason: object) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {reason}")


def _now(layout: str) -> str:
    return datetime.now().strftime(layout)
