"""Counting n-grams. TfIdfVectorizer numbers its tokens, and CountGrams finds them in a trie.

edges      ascending: `parent * tokens + token`. The root is 0, and edge `i` leads to `i + 1`.
columns    for each edge, the column of the n-gram that ends with it, or -1
shares     for each edge, what one occurrence of that n-gram counts for
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from manylane.errors import ModelError
from manylane.graph import Array, Shape, Tensor
from manylane.operators.checks import expect_positive, expect_rank
from manylane.operators.classical.predictors import Floats, Integers, Strings
from manylane.operators.composite import composite
from manylane.operators.definition import operator
from manylane.operators.emitter import Emitter, integers


def count_shape(x: Tensor, *, width: int, **_: Any) -> Shape:
    return *expect_rank(x, "the input", 1, 2)[:-1], width


def count_type(
    x: Tensor, *, edges: Array, columns: Array, shares: Array, **sizes: int
) -> DTypeLike:
    expect_positive(**{name: sizes[name] for name in ("tokens", "width", "longest", "strides")})
    if [each.dtype for each in (x, edges, columns, shares)] != ["i4", "i8", "i8", "f4"]:
        raise ModelError("it takes int32 tokens, int64 edges and columns, and float32 shares")
    if not edges.shape == columns.shape == shares.shape == (max(edges.size, 1),):
        raise ModelError("edges, columns and shares must be vectors of one length, and not empty")
    if (np.diff(edges) <= 0).any() or columns.max() >= sizes["width"]:
        raise ModelError("its edges are out of order, or one of its columns is out of range")
    if max(sizes["tokens"], sizes["longest"], sizes["strides"]) >= 1 << 31:
        raise ModelError("tokens, longest and strides must fit int32")
    return np.float32


@operator("CountGrams", shape=count_shape, dtype=count_type)
def count_grams(
    x: Array,
    *,
    edges: Array,
    columns: Array,
    shares: Array,
    tokens: int,
    width: int,
    longest: int,
    strides: int,
    adds: Literal[0, 1],
) -> Array:
    """N-grams of up to `longest` tokens that are 1 to `strides` apart. Unless it `adds`, an n-gram
    counts once however often it comes."""
    rows = np.atleast_2d(x)
    y, length = np.zeros((len(rows), width), np.float32), rows.shape[1]
    for stride in range(1, min(strides, length) + 1):
        row, at = np.indices(rows.shape).reshape(2, -1)
        node = np.zeros_like(at)
        for depth in range(min(longest, length)):
            token = rows[row, at.clip(max=length - 1)]
            wanted = node * tokens + token
            edge = np.searchsorted(edges, wanted).clip(max=len(edges) - 1)
            goes_on = (at < length) & (token >= 0) & (token < tokens) & (edges[edge] == wanted)
            row, at, edge = row[goes_on], at[goes_on] + stride, edge[goes_on]
            node, ends = edge + 1, (columns[edge] >= 0) & (depth > 0 or stride == 1)
            cells = row[ends], columns[edge[ends]]
            if adds:
                np.add.at(y, cells, shares[edge[ends]])
            else:
                y[cells] = shares[edge[ends]]
    return y.reshape(*x.shape[:-1], width)


@composite("TfIdfVectorizer")
def tf_idf(
    emit: Emitter,
    x: Tensor,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: Literal["TF", "IDF", "TFIDF"],
    ngram_counts: Integers,
    ngram_indexes: Integers,
    pool_int64s: Integers = (),
    pool_strings: Strings = (),
    weights: Floats = (),
) -> Tensor:
    expect_positive(min_gram_length=min_gram_length, max_gram_length=max_gram_length)
    for name, listed in (("ngram_indexes", ngram_indexes), ("ngram_counts", ngram_counts)):
        if min(listed, default=-1) < 0:
            raise ModelError(f"{name} may be neither empty nor negative")
    if max_skip_count < 0:
        raise ModelError("max_skip_count may not be negative")
    numbers: dict[Any, int] = {}
    pool = [numbers.setdefault(token, len(numbers)) for token in pool_strings or pool_int64s]
    groups = _groups(np.array(pool, np.int64), ngram_counts)
    count = sum(map(len, groups))
    shares = np.array(weights if weights and mode != "TF" else [1.0] * count, np.float32)
    if not count == len(ngram_indexes) == len(shares):
        raise ModelError(f"ngram_indexes and weights do not fit the pool's {count} n-grams")
    lengths = np.concatenate([np.full(len(group), group.shape[1]) for group in groups])
    edges, ends = _trie(groups, len(numbers))
    tables = {"columns": np.full(len(edges), -1), "shares": np.zeros(len(edges), np.float32)}
    tables["columns"][ends] = np.where(lengths < min_gram_length, -1, integers(ngram_indexes, "i8"))
    tables["shares"][ends] = shares
    keys = np.array([*numbers], object) if pool_strings else integers([*numbers], np.int64)
    values = np.array([*range(len(keys)), -1], np.int32)
    longest = min(max_gram_length, int(lengths.max()))
    return emit(
        "CountGrams",
        emit("Lookup", x if x.dtype.hasobject else emit.cast(x), keys=keys, values=values),
        edges=edges,
        **tables,
        tokens=len(keys),
        width=max(ngram_indexes) + 1,
        longest=longest,
        strides=min(max_skip_count + 1, (1 << 31) - 1) if longest > 1 else 1,
        adds=int(mode != "IDF"),
    )


def _groups(pool: Array, starts: Sequence[int]) -> list[Array]:
    """For each length that the pool has, ascending, a matrix with an n-gram in each row."""
    groups = []
    for length, (first, end) in enumerate(itertools.pairwise([*starts, len(pool)]), 1):
        if first > end or end > len(pool) or (end - first) % length:
            raise ModelError(f"ngram_counts does not cut the pool into n-grams of length {length}")
        if first < end:
            groups.append(pool[first:end].reshape(-1, length))
    return groups


def _trie(groups: list[Array], tokens: int) -> tuple[Array, Array]:
    """The edges, level by level, and the one with which each n-gram ends."""
    nodes = np.zeros(sum(map(len, groups)), np.int64)
    levels, total = [], 0
    for depth in range(groups[-1].shape[1]):
        following = np.concatenate([x[:, depth] for x in groups if x.shape[1] > depth])
        growing = nodes[-len(following) :]
        level, positions = np.unique(growing * tokens + following, return_inverse=True)
        growing[:] = total + 1 + positions
        levels.append(level)
        total += len(level)
    return np.concatenate(levels), nodes - 1
