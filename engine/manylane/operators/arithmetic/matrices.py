"""Matrix products and their relatives."""

from __future__ import annotations

import re
import string
from collections import Counter
from typing import Any

import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array, Dim, Shape, Tensor
from manylane.graph.dims import broadcast, differ
from manylane.limits import MAX_EINSUM_INPUTS
from manylane.operators.arguments import widen
from manylane.operators.checks import expect_rank, expect_stretches, float_type, same_type
from manylane.operators.definition import operator
from manylane.operators.elements import BOOLEANS, NUMBERS
from manylane.operators.traits import PRODUCTS, WEIGHTED


def matmul_shape(a: Tensor, b: Tensor, *_: Tensor | None) -> Shape:
    left, right = a.dims, b.dims
    if not left or not right or differ(left[-1], right[-2:][0]):
        raise ModelError(f"shapes {list(left)} and {list(right)} cannot be multiplied")
    if len(right) <= 2:
        return left[:-1] + right[1:]
    return broadcast(left[:-2], right[:-2]) + left[-2:-1] + right[-1:]


@operator(
    "MatMul", shape=matmul_shape, dtype=same_type, takes=(NUMBERS | BOOLEANS,), traits=(WEIGHTED,)
)
def matmul(a: Array, b: Array) -> Array:
    return np.asarray(widen(a) @ widen(b), a.dtype)


def gemm_shape(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, transA: int, transB: int, **_: Any
) -> Shape:
    rows, depth = expect_rank(a, "A", 2)[:: -1 if transA else 1]
    other_depth, columns = expect_rank(b, "B", 2)[:: -1 if transB else 1]
    if differ(depth, other_depth):
        raise ModelError(
            f"shapes {[rows, depth]} and {[other_depth, columns]} cannot be multiplied"
        )
    expect_stretches(c, "C", (rows, columns))
    return rows, columns


@operator("Gemm", shape=gemm_shape, dtype=same_type, takes=(NUMBERS,), traits=(WEIGHTED,))
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    y = widen(a.T if transA else a) @ widen(b.T if transB else b)
    if alpha != 1:
        y = y * alpha
    if c is not None and beta != 0:
        y = y + (widen(c) if beta == 1 else widen(c) * beta)
    return y.astype(a.dtype, copy=False)


def einsum_terms(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """The labels of each input's axes and of the output's, with ellipses spelled out."""
    if len(ranks) > MAX_EINSUM_INPUTS:
        raise ModelError(f"it has {len(ranks):,} inputs, and the limit is {MAX_EINSUM_INPUTS}")
    sources, arrow, result = equation.replace(" ", "").partition("->")
    terms = sources.split(",")
    if len(terms) != len(ranks) or not all(
        re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term) for term in [*terms, result]
    ):
        raise ModelError(f"{equation!r} is not an equation for {len(ranks)} inputs")
    widths = [rank - len(term.replace(".", "")) for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    spare = spare[: max(0, *widths)]
    if not arrow:
        counts = Counter(sources)
        result = "..." + "".join(sorted(c for c in counts if c.isalpha() and counts[c] == 1))
    terms = [
        term.replace("...", spare[len(spare) - width :])
        for term, width in zip(terms, widths, strict=True)
    ]
    result = result.replace("...", spare)
    distinct = set(result)
    if (
        list(map(len, terms)) != ranks
        or len(distinct) < len(result)
        or distinct - {*"".join(terms)}
    ):
        raise ModelError(f"equation {equation!r} does not fit inputs of ranks {ranks}")
    return terms, result


def einsum_shape(*inputs: Tensor, equation: str) -> Shape:
    terms, result = einsum_terms(equation, [tensor.rank for tensor in inputs])
    sizes: dict[str, Dim] = {}
    for term, tensor in zip(terms, inputs, strict=True):
        for letter, size in zip(term, tensor.dims, strict=True):
            if differ(size, tensor.dims[term.index(letter)]):
                raise ModelError(f"shape {list(tensor.dims)} has no diagonal {term!r}")
            (sizes[letter],) = broadcast((sizes.get(letter, 1),), (size,))
    return tuple(sizes[letter] for letter in result)


@operator(
    "Einsum", shape=einsum_shape, dtype=same_type, takes=(NUMBERS | BOOLEANS,), traits=(PRODUCTS,)
)
def einsum(first: Array, *others: Array, equation: str) -> Array:
    inputs = [widen(x) for x in (first, *others)]
    terms, result = einsum_terms(equation, [x.ndim for x in inputs])
    y = np.einsum(f"{','.join(terms)}->{result}", *inputs, optimize=True)
    return np.array(y, first.dtype, order="C")


def det_shape(x: Tensor) -> Shape:
    if x.rank < 2 or differ(*x.dims[-2:]):
        raise ModelError(f"shape {list(x.dims)} does not end in a square matrix")
    return x.dims[:-2]


@operator("Det", shape=det_shape, dtype=float_type)
def det(x: Array) -> Array:
    return np.asarray(np.linalg.det(widen(x)), x.dtype)
