"""Parsing a body of JSON in slices.

A first pass finds the commas, colons and brackets that are outside strings. It sets the arrays
that hold tensors' data aside, to be parsed a piece at a time, and bounds all the rest.
"""

from __future__ import annotations

import codecs
import math
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from itertools import chain, pairwise
from typing import Any

import numpy as np
from pydantic_core import from_json

from manylane.errors import InputError
from manylane.graph import Array
from manylane.limits import MAX_REQUEST_MARKS, MAX_REQUEST_TEXT_BYTES
from manylane.serving.pacing import Steps
from manylane.serving.refusals import Refusal

WINDOW = 24 << 10
_DATA_DEPTH = 4
"""{"inputs": [{"data": ["""
_DATA_KEY = re.compile(rb'"data"\s*:\s*\Z')
_QUOTE, _COMMA, _COLON, _OPEN, _CLOSE = range(1, 6)
_MARKS = {_QUOTE: b'"', _COMMA: b",", _COLON: b":", _OPEN: b"[{", _CLOSE: b"]}"}
_KINDS = bytes(next((k for k in _MARKS if code in _MARKS[k]), 0) for code in range(256))
_STEPS = np.array([0, 0, 0, 0, 1, -1], np.int32)


@dataclass
class LongArray:
    """`cuts` are the place and the depth of its brackets, and of some commas between them."""

    text: memoryview
    cuts: list[tuple[int, int]]

    def pieces(self, shape: Sequence[int]) -> Iterator[list[Any]]:
        """Its elements in order, which are flat or else nested exactly as `shape` says."""
        done, rank = 0, 0
        for (start, above), (end, below) in pairwise(self.cuts):
            is_last = end == self.cuts[-1][0]
            ending = self.text[end : end + 1] if is_last else b"]" * (below + 1)
            text = b"".join([b"[" * (above + 1), self.text[start + 1 : end], ending])
            if not (elements := _parsed(text, f", in the data from byte {start:,} on")):
                if len(self.cuts) == 2:
                    return
                raise InputError(f"its data lacks an element after byte {start:,}")
            rank = rank or (max(len(shape), 1) if type(elements[0]) is list else 1)
            if rank > 1:
                elements = _flattened(elements, text, shape, done, None if is_last else below)
            done += len(elements)
            yield elements


def parse(body: memoryview, *, has_tensors: bool = False) -> Steps[Any]:
    """With `has_tensors`, the `data` of an input may be a `LongArray`."""
    text = body[len(codecs.BOM_UTF8) :] if bytes(body[:3]) == codecs.BOM_UTF8 else body
    if len(text) <= WINDOW:
        return _parsed(bytes(text))
    yield
    arrays = yield from _find_data(text, _DATA_DEPTH if has_tensors else 0)
    named = {secrets.token_hex(): array for array in arrays}
    parts, start = list[Any](), 0
    for name, array in named.items():
        parts += text[start : array.cuts[0][0]], f'"{name}"'.encode()
        start = array.cuts[-1][0] + 1
    parts.append(text[start:])
    if sum(map(len, parts)) > MAX_REQUEST_TEXT_BYTES:
        raise _too_much(f"{MAX_REQUEST_TEXT_BYTES:,} bytes")
    rest = b"".join(parts)
    yield
    document = _parsed(rest)
    yield
    match document:
        case {"inputs": list(inputs)} if named:
            for each in inputs:
                if isinstance(each, dict) and isinstance(each.get("data"), str):
                    each["data"] = yield from _taken(named.get(each["data"]))
    return document


def _taken(array: LongArray | None) -> Steps[Any]:
    if array is None:
        return ""
    start, end = array.cuts[0][0], array.cuts[-1][0]
    if end - start > WINDOW // 8:
        return array
    yield
    return _parsed(bytes(array.text[start : end + 1]), f", in the data from byte {start:,} on")


def _find_data(text: memoryview, depth: int) -> Steps[list[LongArray]]:
    arrays, current, others = list[LongArray](), None, 0
    for places, kinds, depths in _marks(text):
        is_edge = (kinds == _OPEN) & (depths == depth) | (kinds == _CLOSE) & (depths == depth - 1)
        since = 0
        for at in np.flatnonzero(is_edge).tolist():
            place = int(places[at])
            if current:
                current.cuts.append((place, 0))
                arrays.append(current)
                current, since = None, at
            elif text[place] == ord("[") and _DATA_KEY.search(text, max(place - 64, 0), place):
                current, others, since = LongArray(text, [(place, 0)]), others + at - since, at
        if not current:
            others += len(places) - since
        elif len(commas := since + np.flatnonzero(kinds[since:] == _COMMA)):
            current.cuts.append((int(places[commas[-1]]), int(depths[commas[-1]]) - depth))
        if others > MAX_REQUEST_MARKS:
            raise _too_much(f"{MAX_REQUEST_MARKS:,} commas, colons and brackets")
        yield
    if current:
        raise InputError("bad request: the JSON ends inside an input's data")
    return arrays


def _marks(text: memoryview | bytes) -> Iterator[tuple[Array, Array, Array]]:
    """For each window: where its marks are, their kinds, and the depth after each."""
    start = quotes = depth = 0
    while start < len(text):
        window = bytes(text[start : start + WINDOW])
        if b"\\" in window:
            window = window.replace(b"\\\\", b"__").replace(b'\\"', b"__")
            window = window.removesuffix(b"\\") or window  # An escape stays in one window.
        codes = np.frombuffer(window.translate(_KINDS), np.uint8)
        kinds = codes[places := np.flatnonzero(codes != 0)]
        if quotes % 2 or b'"' in window:
            counts = quotes + np.cumsum(kinds == _QUOTE)
            quotes, is_outside = quotes + window.count(b'"'), (counts & 1 == 0) & (kinds != _QUOTE)
            places, kinds = places[is_outside], kinds[is_outside]
        depths = depth + np.cumsum(_STEPS.take(kinds))
        yield start + places, kinds, depths
        start, depth = start + len(window), int(depths[-1]) if len(depths) else depth


def _flattened(
    rows: list[Any], text: bytes, shape: Sequence[int], done: int, last_depth: int | None
) -> list[Any]:
    """The depth of each comma tells which axes end at the element before it."""
    misfit = InputError(f"the nested data does not have the shape {list(shape)}")
    for _ in shape[1:]:
        if not all(type(row) is list and row for row in rows):
            raise misfit
        rows = list(chain.from_iterable(rows))
    found = [depths[kinds == _COMMA] - 1 for _, kinds, depths in _marks(text)]
    depths = np.concatenate([*found, [] if last_depth is None else [last_depth]])
    counts = done + 1 + np.arange(len(depths))
    ends = sum(counts % max(math.prod(shape[axis:]), 1) == 0 for axis in range(1, len(shape)))
    if (depths + ends != len(shape) - 1).any():
        raise misfit
    return rows


def _parsed(text: bytes, where: str = "") -> Any:
    try:
        return from_json(text, cache_strings="keys")
    except ValueError as error:
        raise InputError(f"bad request: Invalid JSON{where}: {error}") from None


def _too_much(limit: str) -> Refusal:
    message = f"apart from tensors' data, the JSON is past the limit of {limit}"
    return Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
