"""Linear models, and the last steps that all of ai.onnx.ml's predictors share."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from manylane.derivations import as_array
from manylane.errors import ModelError
from manylane.graph import Array, Tensor
from manylane.operators.checks import divide_evenly, expect_positive, expect_rank, float_type
from manylane.operators.composite import Results, composite
from manylane.operators.definition import operator, same_shape
from manylane.operators.emitter import Emitter
from manylane.operators.traits import ELEMENTWISE

Transform: TypeAlias = Literal["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
Floats: TypeAlias = Sequence[float]
Weights: TypeAlias = Floats | Array
Integers: TypeAlias = Sequence[int]
Strings: TypeAlias = Sequence[str]


def labels_of(integers: Integers, strings: Strings) -> Array:
    """The one of a pair of attributes that is given."""
    if bool(integers) == bool(strings):
        raise ModelError("it needs either integer labels or string labels")
    return np.array(strings, object) if strings else np.array(integers, np.int64)


def table_of(values: Floats, what: str, *shape: int) -> Array:
    if min(shape) < 0 or len(values) != math.prod(shape):
        raise ModelError(f"it has {len(values)} {what}, and needs {' by '.join(map(str, shape))}")
    return np.reshape(np.array(values, np.float64), shape)


def as_rows(emit: Emitter, x: Tensor, dtype: DTypeLike = np.float32) -> Tensor:
    """A row for each sample. A vector is one sample."""
    x = emit.cast(x, dtype)
    if x.shape is None:
        return emit("Expand", x, [1, 1])
    return emit("Unsqueeze", x, [0]) if x.rank == 1 else x


def as_matrix(emit: Emitter, x: Tensor, dtype: DTypeLike = np.float32) -> Tensor:
    if x.shape is not None:
        expect_rank(x, "the input", 1, 2)
    return as_rows(emit, x, dtype)


def transformed(emit: Emitter, scores: Tensor, transform: str) -> Tensor:
    if transform == "NONE":
        return scores
    if transform == "SOFTMAX_ZERO":
        is_zero = emit("LessOrEqual", emit("Abs", scores), 1e-7)
        return emit("Softmax", emit("Where", is_zero, -math.inf, scores))
    return emit(
        {"SOFTMAX": "Softmax", "LOGISTIC": "Sigmoid", "PROBIT": "Probit"}[transform], scores
    )


def two_sided(emit: Emitter, score: Tensor, total: float) -> Tensor:
    """The scores of two classes, which add up to `total`, from that of the second."""
    return emit("Concat", emit("Sub", total, score), score, axis=1)


def best_label(emit: Emitter, scores: Tensor, labels: Array) -> Tensor:
    best = emit("ArgMax", scores, axis=1, keepdims=0)
    if labels.dtype.hasobject:  # A network that ends in a Lookup of names is still one segment.
        return emit("Lookup", best, keys=np.arange(len(labels)), values=np.append(labels, ""))
    return best if labels.tolist() == list(range(len(labels))) else emit("Gather", labels, best)


@operator("Probit", shape=same_shape, dtype=float_type, traits=(ELEMENTWISE,))
def probit(x: Array) -> Array:
    """The inverse of the standard normal distribution function."""
    y = np.select([x == 0, x == 1], [-np.inf, np.inf], np.nan)
    inside = (x > 0) & (x < 1)
    y[inside] = list(map(statistics.NormalDist().inv_cdf, x[inside].tolist()))
    return y.astype(x.dtype)


def linear_scores(
    emit: Emitter, x: Tensor, coefficients: Weights, intercepts: Weights, count: int
) -> Tensor:
    if x.shape and isinstance(features := x.shape[-1], int):
        # ONNX Runtime drops any surplus, and its own sample model has some.
        coefficients = coefficients[: count * features]
    width = int(divide_evenly(len(coefficients), count, "the coefficients"))
    expect_positive(features=width)
    weights = as_array(coefficients, np.float32).reshape(count, width).T.copy()
    y = emit("MatMul", as_matrix(emit, x), weights)
    return emit("Add", y, as_array(intercepts, np.float32)) if len(intercepts) else y


@composite("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    emit: Emitter,
    x: Tensor,
    *,
    coefficients: Weights,
    intercepts: Weights = (),
    post_transform: Transform = "NONE",
    targets: int = 1,
) -> Tensor:
    scores = linear_scores(emit, x, coefficients, intercepts, targets)
    return transformed(emit, scores, post_transform)


@composite("ai.onnx.ml.LinearClassifier")
def linear_classifier(
    emit: Emitter,
    x: Tensor,
    *,
    coefficients: Weights,
    classlabels_ints: Integers = (),
    classlabels_strings: Strings = (),
    intercepts: Weights = (),
    multi_class: int = 0,
    post_transform: Transform = "NONE",
) -> Results:
    """`multi_class` says how the model was trained, and has no bearing on what it predicts."""
    labels = labels_of(classlabels_ints, classlabels_strings)
    count = len(intercepts) or len(labels)
    scores = linear_scores(emit, x, coefficients, intercepts, count)
    if (count, len(labels)) == (1, 2):
        label = best_label(emit, two_sided(emit, scores, 0.0), labels)
        scores = two_sided(emit, scores, 1.0 if post_transform == "NONE" else 0.0)
    elif count == len(labels):
        label = best_label(emit, scores, labels)
    else:
        raise ModelError(f"it has {count} intercepts for {len(labels)} classes")
    return label, transformed(emit, scores, post_transform)
