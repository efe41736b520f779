"""Finds what may be events in a line of a log, however a collector has joined or wrapped them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any, TypeAlias

FOREIGN, DAMAGED = "not from Manylane", "damaged or cut short"

Finding: TypeAlias = tuple[str, dict[str, Any]] | str
"""An event's name and fields, or the reason why something could not be read."""

_MAX_BROKEN_OBJECTS = 64
"""Each may take a pass over the line."""
_MAX_DEPTH = 32
_FAMILIES = ("network.", "inference.", "generation.", "backend.", "log.", "server.")
_NAME_KEYS = ("event", "message", "msg")  # Many log pipelines rename structlog's "event".
_SIGN_OF_EVENT = re.compile('schema|network_id|"log[.]dropped')
_OBJECT = re.compile(r'\{\s*(?:["{}]|$)')
_REMAINS_OF_OBJECT = re.compile(r'"schema":|schema=|\}')
_DECODER = json.JSONDecoder()


def scan(text: str, depth: int = 0) -> Iterator[Finding]:
    """A collector may put text before an event, and a process that restarts appends its first
    event to the unfinished line that it left.
    """
    if not _SIGN_OF_EVENT.search(text):
        return
    end = broken = 0
    while broken < _MAX_BROKEN_OBJECTS:
        found = _OBJECT.search(text, end)
        if _REMAINS_OF_OBJECT.search(text, end, found.start() if found else len(text)):
            yield DAMAGED
        if not found:
            return
        try:
            value, end = _DECODER.raw_decode(text, found.start())
        except (ValueError, RecursionError):
            broken, end = broken + 1, found.start() + 1
            yield DAMAGED
        else:
            yield from _unwrap(value, depth)


def _unwrap(value: Any, depth: int) -> Iterator[Finding]:
    """Events may be inside other objects, or quoted in a string as in Docker's log files."""
    if depth > _MAX_DEPTH:
        yield DAMAGED
    elif isinstance(value, str) and "{" in value:
        yield from scan(value, depth + 1)
    elif isinstance(value, list):
        for item in value:
            yield from _unwrap(item, depth + 1)
    elif isinstance(value, dict):
        names = (value.get(key) for key in _NAME_KEYS)
        name = next((x for x in names if isinstance(x, str) and x.startswith(_FAMILIES)), None)
        if name and "schema" in value:
            yield name, value
        elif inside := list(_unwrap(list(value.values()), depth)):
            yield from inside
        elif name or "schema" in value:
            yield DAMAGED if "network_id" in value else FOREIGN
