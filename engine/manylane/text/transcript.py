"""From generated ids to text that can be shown at once, and need never be taken back."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

Decode: TypeAlias = Callable[[Sequence[int]], str]

_BROKEN = "\ufffd"
"""What the bytes of an unfinished character decode to."""
_MOST_LEADING_IDS = 8


@dataclass(frozen=True, slots=True)
class Token:
    """`text` is what the token adds to the answer. It is empty if a later one will bring it."""

    id: int
    text: str


class Transcript:
    """Every id that is added becomes one token of `ready`, and their texts join to the answer.

    A token that leaves text undecided waits for the next. If none comes, it carries that text.
    """

    def __init__(self, decode: Decode, before: Sequence[int], stops: Sequence[str]) -> None:
        """`before` has the ids of the text that is being continued, if any is."""
        self.ready = deque[Token]()
        self._text, self._stops = _Detokenizer(decode, before), _StopFilter(stops)
        self._waiting: Token | None = None

    @property
    def has_stopped(self) -> bool:
        """Whether a stop string has appeared. Then add no more."""
        return self._stops.is_found

    def add(self, token_id: int) -> None:
        if self._waiting:
            self.ready.append(self._waiting)
        token = Token(token_id, self._stops.add(self._text.add(token_id)))
        if not self.has_stopped and (self._text.pending or self._stops.held):
            self._waiting = token
        else:
            self._waiting = None
            self.ready.append(token)

    def end(self) -> None:
        if token := self._waiting:
            rest = self._stops.add(self._text.flush())
            self.ready.append(Token(token.id, token.text + rest + self._stops.held))
            self._waiting = None


class _Detokenizer:
    """Decoders treat a text's first token specially, as by dropping its space. So new ids are
    decoded behind a few earlier ones, whose own text is then taken off.
    """

    def __init__(self, decode: Decode, before: Sequence[int]) -> None:
        self.pending: list[int] = []
        self._decode = decode
        self._lead, self._lead_text = list[int](), ""
        for count in range(1, _MOST_LEADING_IDS + 1):
            lead = [*before[-count:]]
            if (text := decode(lead)) and _BROKEN not in text:
                self._lead, self._lead_text = lead, text
                break

    def add(self, token_id: int) -> str:
        self.pending.append(token_id)
        text = self._decode(self._lead + self.pending)
        return "" if text.endswith(_BROKEN) else self._advance(text)

    def flush(self) -> str:
        return self._advance(self._decode(self._lead + self.pending))

    def _advance(self, text: str) -> str:
        alone = self._decode(self.pending)
        # With byte fallback, one stray byte spoils the whole run of bytes that it follows.
        new = text[len(self._lead_text) :] if text.startswith(self._lead_text) else alone
        if alone:
            self._lead, self._lead_text = self.pending, alone
        elif new or not self._lead_text:  # Or else a run of special tokens would pile up here.
            self._lead, self._lead_text = self._lead + self.pending, text
        self.pending = []
        return new


class _StopFilter:
    """Lets text through up to the first stop string, and holds back what may begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.held, self.is_found = "", False
        self._stops = stops

    def add(self, text: str) -> str:
        if not self._stops:
            return text
        text = self.held + text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.held, self.is_found = "", True
            return text[: min(found)]
        safe = 0
        while not any(stop.startswith(text[safe:]) for stop in self._stops):
            safe += 1
        self.held = text[safe:]
        return text[:safe]
