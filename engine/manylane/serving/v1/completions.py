"""Chats and completions as OpenAI gives them, whole or as a stream of events."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from typing import Any, ClassVar, NamedTuple

from pydantic import Field, PositiveInt
from pydantic_core import to_json
from starlette.requests import Request

from manylane.errors import InputError, UsageError
from manylane.profiling.records import new_id
from manylane.serving.answers import Answer
from manylane.serving.calls import Call
from manylane.serving.intake import while_connected
from manylane.serving.messages import FieldError, Message, priority_of
from manylane.serving.service import Service
from manylane.serving.v1 import errors
from manylane.serving.v1.requests import TextRequest, load, read
from manylane.text import Generator
from manylane.text.streams import Stream

MOST_PROMPTS, MOST_MESSAGES, MOST_STOPS, LONGEST_STOP = 64, 4096, 16, 1024
_EVENTS = {"content-type": "text/event-stream", "cache-control": "no-cache"}
_IDLE: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "logit_bias": ({},),
    "n": (1,),
    "presence_penalty": (0,),
}


class _StreamOptions(Message):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class _Request(TextRequest):
    max_tokens: PositiveInt | None = None
    temperature: float = Field(1, ge=0, allow_inf_nan=False)
    top_p: float = Field(1, ge=0, le=1)
    top_k: PositiveInt | None = None
    seed: int | None = None
    stop: Any = ()
    ignore_eos: bool = False
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()


class _ChatRequest(_Request):
    idle: ClassVar[dict[str, tuple[Any, ...]]] = _IDLE | {
        "function_call": ("none",),
        "functions": ([],),
        "logprobs": (False,),
        "modalities": (["text"],),
        "parallel_tool_calls": (False, True),
        "reasoning_effort": ("none",),
        "response_format": ({"type": "text"},),
        "service_tier": ("auto", "default"),
        "store": (False,),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
        "top_logprobs": (0,),
    }

    messages: list[dict[str, Any]] = Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)
    max_completion_tokens: PositiveInt | None = None
    metadata: Any = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None


class _CompletionRequest(_Request):
    idle: ClassVar[dict[str, tuple[Any, ...]]] = _IDLE | {
        "best_of": (1,),
        "echo": (False,),
        "logprobs": (),
        "suffix": ("",),
    }

    prompt: Any
    max_tokens: PositiveInt = 16


class _Piece(NamedTuple):
    choice: int
    text: str
    finish_reason: str | None = None


async def chat(service: Service, request: Request, call: Call) -> Answer:
    asked = await read(request, call, _ChatRequest)
    asked.max_tokens = asked.max_completion_tokens or asked.max_tokens
    # Templates know the role by its older name.
    messages = [
        x | {"role": "system"} if x.get("role") == "developer" else x for x in asked.messages
    ]
    return await while_connected(request, _Reply(call, asked).begin(service, [messages]))


async def complete(service: Service, request: Request, call: Call) -> Answer:
    asked = await read(request, call, _CompletionRequest)
    is_several = (
        isinstance(asked.prompt, list) and asked.prompt and type(asked.prompt[0]) is not int
    )
    prompts = asked.prompt if is_several else [asked.prompt]
    if len(prompts) > MOST_PROMPTS or not all(map(_is_prompt, prompts)):
        kinds = f"a string, a list of token ids, or a list of at most {MOST_PROMPTS} of those"
        raise FieldError("prompt", f"'prompt' must be {kinds}")
    return await while_connected(request, _Reply(call, asked).begin(service, prompts))


def _is_prompt(given: object) -> bool:
    return isinstance(given, str) or (
        isinstance(given, list) and {int}.issuperset(map(type, given))
    )


class _Reply:
    """Its generations run one after another, and only while it is being read."""

    def __init__(self, call: Call, asked: _Request) -> None:
        self._call, self._asked, self._is_chat = call, asked, isinstance(asked, _ChatRequest)
        self._streams: list[Stream] = []
        kind = "chat.completion" + ".chunk" * asked.stream if self._is_chat else "text_completion"
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{new_id()}",
            "object": kind,
            "created": int(time.time()),
            "model": asked.model,
        }

    async def begin(self, service: Service, prompts: Sequence[Any]) -> Answer:
        """Even a stream waits for its first token, so that a refusal has its proper status."""
        call, keywords = self._call, _keywords(self._asked)
        generator = await load(service, call, self._asked.model, Generator)
        try:
            self._streams = [generator.stream(prompt, **keywords) for prompt in prompts]
        except UsageError as error:
            raise InputError(str(error)) from None
        pieces = await call.enter_async_context(aclosing(self._pieces()))
        if self._asked.stream:
            events = aclosing(self._events(await anext(pieces), pieces))
            return Answer(await call.enter_async_context(events), _EVENTS)
        choices, texts = [], []
        async for piece in pieces:
            texts.append(piece.text)
            if piece.finish_reason:
                choices.append(self._choice(piece._replace(text="".join(texts))))
                texts.clear()
        return Answer.of(self._head | {"choices": choices, "usage": self._usage()})

    async def _pieces(self) -> AsyncGenerator[_Piece]:
        for index, stream in enumerate(self._streams):
            async with aclosing(stream):
                async for token in stream:
                    if token.text:
                        yield _Piece(index, token.text)
            yield _Piece(index, "", "stop" if stream.reason in ("eos", "stop") else "length")

    async def _events(self, first: _Piece, rest: AsyncIterator[_Piece]) -> AsyncGenerator[bytes]:
        has_usage = self._asked.stream_options.include_usage
        head = self._head | ({"usage": None} if has_usage else {})
        yield _event(head | {"choices": [self._choice(first, is_first=True)]})
        try:
            async for piece in rest:
                yield _event(head | {"choices": [self._choice(piece)]})
        except Exception as error:  # The status has gone already.
            yield _event({"error": errors.describe(self._call.refuse(error), error)["error"]})
            return
        if has_usage:
            yield _event(head | {"choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    def _choice(self, piece: _Piece, is_first: bool = False) -> dict[str, Any]:
        choice = {"index": piece.choice, "logprobs": None, "finish_reason": piece.finish_reason}
        message = {"role": "assistant", "content": piece.text}
        if not self._is_chat:
            return choice | {"text": piece.text}
        if not self._asked.stream:
            return choice | {"message": message}
        return choice | {
            "delta": message if is_first else {"content": piece.text} if piece.text else {}
        }

    def _usage(self) -> dict[str, Any]:
        counts = [stream._generation.counts() for stream in self._streams]
        prompt, cached, generated = map(sum, zip(*counts, strict=True))
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def _keywords(asked: _Request) -> Any:
    stops = [asked.stop] if isinstance(asked.stop, str) else asked.stop
    is_short = isinstance(stops, list | tuple) and len(stops) <= MOST_STOPS
    if not is_short or not all(isinstance(x, str) and len(x) <= LONGEST_STOP for x in stops):
        most = f"at most {MOST_STOPS} strings of at most {LONGEST_STOP:,} characters"
        raise FieldError("stop", f"'stop' must be a string, or a list of {most}")
    return {
        "max_tokens": asked.max_tokens,
        "temperature": asked.temperature if asked.top_p else 0,
        "top_p": asked.top_p or None,
        "top_k": asked.top_k,
        "seed": None if asked.seed is None else asked.seed % 2**64,
        "stop": [*filter(None, stops)],
        "ignore_eos": asked.ignore_eos,
        "priority": priority_of(asked.priority),
    }


def _event(value: object) -> bytes:
    return b"data: %b\n\n" % to_json(value)
