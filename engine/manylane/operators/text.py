"""Operators on strings, and counting n-grams."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from manylane.errors import ModelError
from manylane.graph import Array, Shape, Tensor
from manylane.graph.dims import broadcast, differ, unknown
from manylane.limits import MAX_CHARACTERS, MAX_STRINGS
from manylane.operators.definition import always, operator, same_shape
from manylane.operators.operands import expect_positive, expect_rank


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
    pieces = [text.split(delimiter or None, maxsplit) for text in x.flat]
    return _padded(pieces, x.shape), np.array([*map(len, pieces)], np.int64).reshape(x.shape)


def normalizer_shape(x: Tensor, *, stopwords: Sequence[str], **_: Any) -> Shape:
    if len(expect_rank(x, "the input", 1, 2)) == 2 and differ(x.dims[0], 1):
        raise ModelError(f"the input has shape {list(x.dims)}, and must be one row")
    return (*x.dims[:-1], unknown()) if stopwords else x.dims


@operator("StringNormalizer", outline=normalizer_shape, dtype=_strings)
def string_normalizer(
    x: Array,
    *,
    case_change_action: Literal["NONE", "LOWER", "UPPER"] = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Array:
    """Case follows Unicode's default rules in every locale."""
    _check_inputs(x)
    key: Any = str if is_case_sensitive else str.lower
    change: Any = {"LOWER": str.lower, "UPPER": str.upper}.get(case_change_action, str)
    unwanted = set(map(key, stopwords))
    kept = [change(word) for word in x.flat if key(word) not in unwanted]
    return _padded([kept or [""] if stopwords else kept], x.shape[:-1])


@functools.lru_cache(maxsize=16)
def _compiled(pattern: str) -> Any:
    """Patterns are written for RE2. Unlike Python's engine, it matches in linear time."""
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern, options)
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
    matches = map(_compiled(pattern).fullmatch, x.flat)
    return np.array([match is not None for match in matches], bool).reshape(x.shape)


def tokenizer_type(x: Tensor, *, separators: Sequence[str], tokenexp: str, **_: Any) -> DTypeLike:
    if bool(separators) == bool(tokenexp):
        raise ModelError("it needs either separators or tokenexp")
    for pattern in (tokenexp, *separators):
        _compiled(pattern)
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
        found = [m[0] for m in _compiled(tokenexp).finditer(text)] if tokenexp else [text]
        for separator in map(_compiled, separators):
            found = [
                part for each in found for part in separator.split(each)[:: separator.groups + 1]
            ]
        found = [token for token in found if len(token) >= max(mincharnum, 1)]
        return ["\x02", *found, "\x03"] if mark else found

    _check_inputs(x)
    return _padded(map(tokens, x.flat), x.shape, pad_value)


def tf_idf_shape(
    x: Tensor, *, ngram_indexes: Sequence[int], min_gram_length: int, **_: Any
) -> Shape:
    expect_positive(min_gram_length=min_gram_length)
    if min(ngram_indexes) < 0:
        raise ModelError("ngram_indexes may not be negative")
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
    grams = [
        tuple(pool[start : start + length])
        for length, (first, end) in enumerate(itertools.pairwise([*ngram_counts, len(pool)]), 1)
        for start in range(first, min(end, len(pool)), length)
    ]
    columns = dict(zip(grams, ngram_indexes, strict=True))
    rows = np.atleast_2d(x).tolist()
    y = np.zeros((len(rows), max(ngram_indexes) + 1), np.float32)
    for counts, row in zip(y, rows, strict=True):
        for length in range(min_gram_length, min(max_gram_length, len(ngram_counts)) + 1):
            for step in range(1, min(max_skip_count, len(row)) + 2 if length > 1 else 2):
                for gram in zip(*(row[at * step :] for at in range(length)), strict=False):
                    if gram in columns:
                        counts[columns[gram]] += 1
    if mode == "IDF":
        y = np.minimum(y, 1)
    if mode != "TF" and weights:
        y[:, list(ngram_indexes)] *= np.array(weights, np.float32)
    return y.reshape(*x.shape[:-1], y.shape[1])
