"""The three kinds of prompt, and their token ids."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from manylane.errors import InputError
from manylane.graph import Array
from manylane.text.chat_template import ChatTemplate, Message
from manylane.text.tokenizer import Tokenizer

PromptSource: TypeAlias = str | Sequence[Message] | Sequence[int] | Array


class PromptTooLongError(InputError):
    """The prompt leaves no room in the model's context."""


class Prompt:
    """It copies what it is given, and leaves all that may be slow to `ids`."""

    def __init__(self, given: PromptSource) -> None:
        if isinstance(given, np.ndarray):
            given = given.tolist()
        if not isinstance(given, Sequence) or isinstance(given, bytes | bytearray | memoryview):
            kinds = "text, a list of chat messages or a list of token ids"
            raise InputError(f"a prompt is {kinds}, and not {type(given).__name__}")
        if not given:
            raise InputError("the prompt is empty")
        self.is_chat = isinstance(given[0], Mapping)
        self._content: str | list[Any]
        if self.is_chat:
            self._content = [_message(*each) for each in enumerate(given)]
        else:
            self._content = given if isinstance(given, str) else [*given]

    def ids(
        self, tokenizer: Tokenizer, template: ChatTemplate, vocabulary: int, context: int | None
    ) -> Array:
        ids: Any = self._content
        if isinstance(ids, str):
            ids = tokenizer.encode(ids)
        elif self.is_chat:  # The template has written the special tokens.
            ids = tokenizer.encode(template.render(ids), add_special_tokens=False)
        if not len(ids):
            raise InputError("the prompt is empty once it is tokenized")
        if context is not None and len(ids) >= context:
            raise PromptTooLongError(
                f"the prompt has {len(ids):,} tokens, but the model's context is {context:,}, "
                "and the answer needs at least one"
            )
        ids = ids if isinstance(ids, list) else ids.ids
        for place, each in enumerate(ids):
            if type(each) is not int and (
                isinstance(each, bool) or not isinstance(each, numbers.Integral)
            ):
                kind = type(each).__name__
                raise InputError(f"item {place} of the prompt is a {kind}, and not a token id")
            if not 0 <= int(each) < vocabulary:
                raise InputError(
                    f"token id {each}, at position {place} of the prompt, is out of range: "
                    f"the model's vocabulary is 0 to {vocabulary - 1}"
                )
        return np.array(ids, np.int64)


def _message(place: int, given: object) -> Message:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        form = "{'role': 'user', 'content': 'Hello'}"
        raise InputError(f"message {place} has no role: a message is a dict such as {form}")
    # Templates ask whether a key is there, and clients' libraries fill unused ones with None.
    message = {key: value for key, value in given.items() if value is not None}
    content = message.get("content")
    if isinstance(content, list | tuple):
        # Most templates expect a string, and would show the model a list as Python prints it.
        message["content"] = "\n".join(_text_of_part(place, part) for part in content)
    elif not isinstance(content, str) and not (content is None and "tool_calls" in message):
        kind = type(content).__name__
        raise InputError(f"the content of message {place} must be text, and not {kind}")
    return message


def _text_of_part(place: int, part: object) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise InputError(f"message {place} has a part of type {kind!r}, and only text is read")
    form = "{'type': 'text', 'text': 'Hello'}"
    raise InputError(f"each part of the content of message {place} must be a dict such as {form}")
