"""Operators on strings."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from manylane.errors import ModelError, UnsupportedError
from manylane.graph import Array, Shape, Tensor
from manylane.graph.dims import broadcast, differ, unknown
from manylane.limits import MAX_CHARACTERS, MAX_STRINGS
from manylane.operators.checks import expect_rank
from manylane.operators.definition import one_tensor, operator, same_shape, tabled

_CHARACTER = r"(?:\\[wd]|\[(?:[A-Za-z0-9]-[A-Za-z0-9]|[A-Za-z0-9_']|\\[wd])+\])"
_RUNS = re.compile(rf"{_CHARACTER}\+|\\b(?:\\w){{1,2}}\+\\b")
"""Patterns for runs of some ASCII characters. Python's engine finds the same ones as RE2 does, in
linear time too, and all in one call."""


def _strings(*inputs: Tensor, **_: Any) -> DTypeLike:
    for tensor in inputs:
        if tensor.dtype != np.object_:
            raise ModelError(f"its input is {tensor.dtype}, and must hold strings")
    return np.object_


def _check_text(strings: int, characters: int = 0) -> None:
    """A tensor's size counts only references to strings, which says nothing of new ones."""
    if strings > MAX_STRINGS:
        raise ModelError(f"it gives more than the limit of {MAX_STRINGS:,} strings")
    if characters > MAX_CHARACTERS:
        raise ModelError(f"it works on more than the limit of {MAX_CHARACTERS:,} characters")


def _check_inputs(*inputs: Array) -> None:
    """Counts each string as often as broadcasting repeats it."""
    _check_text(count := math.prod(np.broadcast_shapes(*(x.shape for x in inputs))))
    _check_text(count, sum(sum(map(len, x.flat)) * (count // (x.size or 1)) for x in inputs))


def _checked_texts(x: Array) -> list[str]:
    _check_text(x.size)
    texts = x.ravel().tolist()
    _check_text(x.size, sum(map(len, texts)))
    return texts


def _padded(source: Iterable[Sequence[str]], shape: tuple[int, ...], filler: str = "") -> Array:
    rows, width = [], 0
    for row in source:
        rows.append(row)
        _check_text(len(rows) * (width := max(width, len(row))))
    cells: list[str] = []
    for row in rows:
        cells += row
        cells += [filler] * (width - len(row))
    return np.fromiter(cells, object, len(cells)).reshape(*shape, width)


@operator("StringConcat", shape=lambda a, b: broadcast(a.dims, b.dims), dtype=_strings)
def string_concat(a: Array, b: Array) -> Array:
    _check_inputs(a, b)
    return np.asarray(a + b, object)


@operator(
    "StringSplit",
    outline=lambda x, **_: [(*x.dims, unknown()), x.dims],
    dtype=lambda x, **_: [_strings(x), np.int64],
)
def string_split(x: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    _check_inputs(x)
    texts = x.flat if delimiter else map(str.rstrip, x.flat)
    pieces = [text.split(delimiter or None, maxsplit) for text in texts]
    return _padded(pieces, x.shape), np.array([*map(len, pieces)], np.int64).reshape(x.shape)


def normalizer_shape(x: Tensor, *, stopwords: Sequence[str], **_: Any) -> Shape:
    if len(expect_rank(x, "the input", 1, 2)) == 2 and differ(x.dims[0], 1):
        raise ModelError(f"the input has shape {list(x.dims)}, and must be one row")
    return (*x.dims[:-1], unknown()) if stopwords else x.dims


def normalizer_type(x: Tensor, *, locale: str, **_: Any) -> DTypeLike:
    if locale[:2].lower() in ("az", "tr"):  # their dotted and dotless i change case differently
        raise UnsupportedError(f"attribute locale={locale!r} of StringNormalizer")
    return _strings(x)


def _lower(word: str) -> str:
    lower = word.lower()
    if len(lower) == len(word) and "\N{GREEK CAPITAL LETTER SIGMA}" not in word:
        return lower
    return "".join(each.lower()[0] for each in word)


def _upper(word: str) -> str:
    def capital(letter: str) -> str:
        return next(each for each in (letter.upper(), letter.title(), letter) if len(each) == 1)

    return word.upper() if word.isascii() else "".join(map(capital, word))


@tabled("StringNormalizer", one_tensor, outline=normalizer_shape, dtype=normalizer_type)
def string_normalizer(
    *,
    case_change_action: Literal["NONE", "LOWER", "UPPER"] = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Callable[[Array], Array]:
    """Case changes one character into one, whatever is next to it, as it does in C."""
    key: Any = str if is_case_sensitive else _lower
    change: Any = {"LOWER": _lower, "UPPER": _upper}.get(case_change_action, str)
    unwanted = set(map(key, stopwords))

    def normalize(x: Array) -> Array:
        if x.ndim != 1:
            normalizer_shape(Tensor.constant(x), stopwords=())
        words = _checked_texts(x)
        if unwanted:
            words = [word for word in words if key(word) not in unwanted] or [""]
        return _padded([[*map(change, words)]], x.shape[:-1])

    return normalize


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


@functools.lru_cache(maxsize=16)
def _compiled(pattern: str, longest: bool = False) -> Any:
    """Patterns are written for RE2. Unlike Python's engine, it matches in linear time."""
    import re2

    options = re2.Options()
    options.log_errors, options.longest_match = False, longest
    try:
        return re2.compile(_utf8(pattern), options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")
        raise ModelError(f"pattern {pattern!r} cannot be read: {reason}") from None


def regex_type(x: Tensor, *, pattern: str) -> DTypeLike:
    _strings(x)
    _compiled(pattern)
    return np.bool_


@tabled("RegexFullMatch", one_tensor, shape=same_shape, dtype=regex_type)
def regex_full_match(*, pattern: str) -> Callable[[Array], Array]:
    match = _compiled(pattern).fullmatch

    def matches(x: Array) -> Array:
        found = [match(_utf8(text)) is not None for text in _checked_texts(x)]
        return np.array(found, bool).reshape(x.shape)

    return matches


def tokenizer_type(x: Tensor, *, separators: Sequence[str], tokenexp: str, **_: Any) -> DTypeLike:
    if bool(separators) == bool(tokenexp):
        raise ModelError("it needs either separators or tokenexp")
    for pattern in (tokenexp, *separators):
        _compiled(pattern, longest=True)
    return _strings(x)


@tabled(
    "com.microsoft.Tokenizer",
    one_tensor,
    outline=lambda x, **_: (*x.dims, unknown()),
    dtype=tokenizer_type,
)
def tokenizer(
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Callable[[Array], Array]:
    """What scikit-learn's text vectorizers are exported with."""
    tokens = _splitter(tokenexp, separators, mincharnum)

    def tokenize(x: Array) -> Array:
        rows = [*map(tokens, _checked_texts(x))]
        if mincharnum > 1:
            rows = [[token for token in row if len(token) >= mincharnum] for row in rows]
        if mark and any(rows):
            rows = [["\x02", *row, "\x03"] for row in rows]
        return _padded(rows, x.shape, pad_value)

    return tokenize


def _splitter(pattern: str, separators: Sequence[str], shortest: int) -> Callable[[str], list[str]]:
    """Makes a function that gives a text's tokens, of which none is empty."""
    if pattern == "." or list(separators) == [""]:
        return list
    if _RUNS.fullmatch(pattern):
        return re.compile(pattern, re.ASCII).findall
    find, *cuts = (_compiled(each, longest=True).search for each in (pattern, *separators))

    def tokens(text: str) -> list[str]:
        found = [*_matches(find, text, shortest)] if pattern else [text]
        for cut in cuts:
            found = [part for each in found for part in _between(cut, each) if part]
        return found

    return tokens


def _matches(search: Callable[..., Any], text: str, shortest: int) -> Iterator[str]:
    """The longest matches. After one that is too short, the search moves on by one character."""
    data, at = _utf8(text), 0
    while at < len(data) and (match := search(data, at)):
        if len(token := match[0].decode(errors="replace")) >= max(shortest, 1):
            yield token
            at = match.end()
        else:
            at = _next_character(data, match.start())


def _between(search: Callable[..., Any], text: str) -> Iterator[str]:
    """What the longest matches leave. An empty match takes the character after it."""
    data, at = _utf8(text), 0
    while at < len(data) and (match := search(data, at)):
        yield data[at : match.start()].decode(errors="replace")
        at = match.end() if match[0] else _next_character(data, match.start())
    yield data[at:].decode(errors="replace")


def _next_character(data: bytes, at: int) -> int:
    return next((end for end in range(at + 1, len(data)) if data[end] >> 6 != 0b10), len(data))
