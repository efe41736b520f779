"""Operators on strings, and counting n-grams."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from manylane.errors import ModelError, UnsupportedError
from manylane.graph import Array, Shape, Tensor
from manylane.graph.dims import broadcast, differ, unknown
from manylane.limits import MAX_CHARACTERS, MAX_STRINGS
from manylane.operators.checks import expect_positive, expect_rank
from manylane.operators.definition import always, operator, same_shape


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


def _padded(source: Iterable[Sequence[str]], shape: tuple[int, ...], filler: str = "") -> Array:
    rows, width = [], 0
    for row in source:
        rows.append(row)
        _check_text(len(rows) * (width := max(width, len(row))))
    table = np.array([[*row, *[filler] * (width - len(row))] for row in rows], object)
    return table.reshape(*shape, width)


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
    return word.lower() if word.isascii() else "".join(each.lower()[0] for each in word)


def _upper(word: str) -> str:
    def capital(letter: str) -> str:
        return next(each for each in (letter.upper(), letter.title(), letter) if len(each) == 1)

    return word.upper() if word.isascii() else "".join(map(capital, word))


@operator("StringNormalizer", outline=normalizer_shape, dtype=normalizer_type)
def string_normalizer(
    x: Array,
    *,
    case_change_action: Literal["NONE", "LOWER", "UPPER"] = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Array:
    """Case changes one character into one, whatever is next to it, as it does in C."""
    _check_inputs(x)
    key: Any = str if is_case_sensitive else _lower
    change: Any = {"LOWER": _lower, "UPPER": _upper}.get(case_change_action, str)
    unwanted = set(map(key, stopwords))
    kept = [change(word) for word in x.flat if key(word) not in unwanted]
    return _padded([kept or [""] if stopwords else kept], x.shape[:-1])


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


@operator("RegexFullMatch", shape=same_shape, dtype=regex_type)
def regex_full_match(x: Array, *, pattern: str) -> Array:
    _check_inputs(x)
    matches = map(_compiled(pattern).fullmatch, map(_utf8, x.flat))
    return np.array([match is not None for match in matches], bool).reshape(x.shape)


def tokenizer_type(x: Tensor, *, separators: Sequence[str], tokenexp: str, **_: Any) -> DTypeLike:
    if bool(separators) == bool(tokenexp):
        raise ModelError("it needs either separators or tokenexp")
    for pattern in (tokenexp, *separators):
        _compiled(pattern, longest=True)
    return _strings(x)


@operator(
    "com.microsoft.Tokenizer", outline=lambda x, **_: (*x.dims, unknown()), dtype=tokenizer_type
)
def tokenizer(
    x: Array,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Array:
    """What scikit-learn's text vectorizers are exported with."""

    def tokens(text: str) -> list[str]:
        if tokenexp == "." or list(separators) == [""]:
            return [*text] if mincharnum < 2 else []
        found = [*_matches(tokenexp, text, mincharnum)] if tokenexp else [text]
        for separator in separators:
            found = [part for each in found for part in _between(separator, each)]
        return [token for token in found if len(token) >= max(mincharnum, 1)]

    _check_inputs(x)
    rows = [*map(tokens, x.flat)]
    if mark and any(rows):
        rows = [["\x02", *row, "\x03"] for row in rows]
    return _padded(rows, x.shape, pad_value)


def _matches(pattern: str, text: str, shortest: int) -> Iterator[str]:
    """The longest matches. After one that is too short, the search moves on by one character."""
    data, at, search = _utf8(text), 0, _compiled(pattern, longest=True).search
    while at < len(data) and (match := search(data, at)):
        if len(token := match[0].decode(errors="replace")) >= max(shortest, 1):
            yield token
            at = match.end()
        else:
            at = _next_character(data, match.start())


def _between(pattern: str, text: str) -> Iterator[str]:
    """What the longest matches leave. An empty match takes the character after it."""
    data, at, search = _utf8(text), 0, _compiled(pattern, longest=True).search
    while at < len(data) and (match := search(data, at)):
        yield data[at : match.start()].decode(errors="replace")
        at = match.end() if match[0] else _next_character(data, match.start())
    yield data[at:].decode(errors="replace")


def _next_character(data: bytes, at: int) -> int:
    return next((end for end in range(at + 1, len(data)) if data[end] >> 6 != 0b10), len(data))


def tf_idf_shape(
    x: Tensor, *, ngram_indexes: Sequence[int], min_gram_length: int, **_: Any
) -> Shape:
    expect_positive(min_gram_length=min_gram_length)
    if min(ngram_indexes, default=-1) < 0:
        raise ModelError("ngram_indexes may be neither empty nor negative")
    return (*expect_rank(x, "the input", 1, 2)[:-1], max(ngram_indexes) + 1)


@operator("TfIdfVectorizer", shape=tf_idf_shape, dtype=always(np.float32))
def tf_idf(
    x: Array,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: Literal["TF", "IDF", "TFIDF"],
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Array:
    pool = pool_strings or pool_int64s
    if min(ngram_counts, default=-1) < 0:
        raise ModelError("ngram_counts may be neither empty nor negative")
    grams = [
        tuple(pool[start : start + length])
        for length, (first, end) in enumerate(itertools.pairwise([*ngram_counts, len(pool)]), 1)
        for start in range(first, min(end, len(pool)), length)
    ]
    shares = weights if weights and mode != "TF" else [1.0] * len(grams)
    if not len(grams) == len(ngram_indexes) == len(shares):
        raise ModelError(f"ngram_indexes and weights do not fit the pool's {len(grams)} n-grams")
    entries = dict(zip(grams, zip(ngram_indexes, shares, strict=True), strict=True))
    rows = np.atleast_2d(x).tolist()
    y = np.zeros((len(rows), max(ngram_indexes) + 1), np.float32)
    for totals, row in zip(y, rows, strict=True):
        found: Counter[tuple[Any, ...]] = Counter()
        for length in range(min_gram_length, min(max_gram_length, len(ngram_counts)) + 1):
            for step in range(1, min(max_skip_count, len(row)) + 2 if length > 1 else 2):
                windows = zip(*(row[at * step :] for at in range(length)), strict=False)
                found.update(filter(entries.__contains__, windows))
        for gram, count in found.items():
            column, share = entries[gram]
            totals[column] = share if mode == "IDF" else totals[column] + count * share
    return y.reshape(*x.shape[:-1], y.shape[1])
