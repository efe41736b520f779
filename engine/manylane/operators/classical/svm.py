"""Support vector machines, in the layout of LIBSVM's models."""

from __future__ import annotations

from typing import Literal, TypeAlias

import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array, Shape, Tensor
from manylane.operators.checks import (
    divide_evenly,
    expect_positive,
    expect_rank,
    expect_shape,
    float_type,
)
from manylane.operators.classical.predictors import (
    Floats,
    Integers,
    Strings,
    Transform,
    as_matrix,
    best_label,
    labels_of,
    linear_scores,
    table_of,
    transformed,
    two_sided,
)
from manylane.operators.composite import Results, composite
from manylane.operators.definition import operator
from manylane.operators.emitter import Emitter

Kernel: TypeAlias = Literal["LINEAR", "POLY", "RBF", "SIGMOID"]


def _decisions(
    emit: Emitter, x: Tensor, vectors: Floats, weights: Array, kernel: str, parameters: Floats
) -> Tensor:
    """Weighted sums of the kernel's values between each row and the support vectors."""
    gamma, offset, degree = table_of(parameters or [0] * 3, "kernel_params", 3).tolist()
    width = int(divide_evenly(len(vectors), len(weights), "the support vectors' values"))
    # In float64, since distances are found as differences of large terms.
    x, support = as_matrix(emit, x, np.float64), np.reshape(vectors, (len(weights), width))
    y = emit("MatMul", x, support.T.copy())
    if kernel == "RBF":
        norms = emit("Add", emit("ReduceSumSquare", x, [1]), np.square(support).sum(1))
        y = emit("Exp", emit.scale(emit("Sub", emit.scale(y, 2), norms), gamma))
    elif kernel != "LINEAR":
        y = emit("Add", emit.scale(y, gamma), offset)
        y = emit("Pow", y, degree) if kernel == "POLY" else emit("Tanh", y)
    return emit.cast(emit("MatMul", y, weights), np.float32)


@composite("ai.onnx.ml.SVMRegressor")
def svm_regressor(
    emit: Emitter,
    x: Tensor,
    *,
    coefficients: Floats,
    rho: Floats,
    kernel_params: Floats = (),
    kernel_type: Kernel = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: Transform = "NONE",
    support_vectors: Floats = (),
) -> Tensor:
    if n_supports:
        weights = table_of(coefficients, "coefficients", n_supports, 1)
        y = emit(
            "Add", _decisions(emit, x, support_vectors, weights, kernel_type, kernel_params), *rho
        )
    else:
        y = linear_scores(emit, x, coefficients, rho, 1)
    if one_class:
        y = emit("Where", emit("Greater", y, 0.0), np.array(1, y.dtype), np.array(-1, y.dtype))
    return transformed(emit, y, post_transform)


@composite("ai.onnx.ml.SVMClassifier")
def svm_classifier(
    emit: Emitter,
    x: Tensor,
    *,
    coefficients: Floats,
    rho: Floats,
    classlabels_ints: Integers = (),
    classlabels_strings: Strings = (),
    kernel_params: Floats = (),
    kernel_type: Kernel = "LINEAR",
    post_transform: Transform = "NONE",
    prob_a: Floats = (),
    prob_b: Floats = (),
    support_vectors: Floats = (),
    vectors_per_class: Integers = (),
) -> Results:
    labels = labels_of(classlabels_ints, classlabels_strings)
    classes = len(labels)
    if not any(vectors_per_class):
        scores = linear_scores(emit, x, coefficients, rho, classes)
        return best_label(emit, scores, labels), transformed(emit, scores, post_transform)
    pairs = classes * (classes - 1) // 2
    if len(vectors_per_class) != classes or min(vectors_per_class) < 0 or not 0 < len(rho) == pairs:
        raise ModelError(f"vectors_per_class and rho do not fit {classes} classes")

    # There is a decision for each pair of classes, made from the vectors of those two.
    first, second = np.triu_indices(classes, 1)
    duals = table_of(coefficients, "coefficients", classes - 1, sum(vectors_per_class)).T
    owner = np.repeat(np.arange(classes), vectors_per_class)[:, None]
    weights = duals[:, second - 1] * (owner == first) + duals[:, first] * (owner == second)
    scores = _decisions(emit, x, support_vectors, weights, kernel_type, kernel_params)
    scores = emit("Add", scores, np.array(rho, np.float32))

    ballots = np.eye(classes, dtype=np.float32)
    wins = emit.cast(emit("Greater", scores, 0.0), np.float32)
    votes = emit(
        "Add", emit("MatMul", wins, ballots[first] - ballots[second]), ballots[second].sum(0)
    )
    if prob_a:
        slopes, offsets = (
            -table_of(each, "prob_a or prob_b", pairs).astype(np.float32)
            for each in (prob_a, prob_b)
        )
        odds = emit("Sigmoid", emit("Add", emit("Mul", scores, slopes), offsets))
        scores = emit("PairwiseCoupling", odds, classes=classes)
    elif classes == 2:
        scores = two_sided(emit, scores, 0.0)
    return best_label(emit, votes, labels), transformed(emit, scores, post_transform)


def coupling_shape(odds: Tensor, *, classes: int) -> Shape:
    rows = expect_rank(odds, "the input", 2)[0]
    expect_shape(odds, "the input", rows, classes * (classes - 1) // 2)
    expect_positive(pairs=classes - 1)
    return rows, classes


@operator("PairwiseCoupling", shape=coupling_shape, dtype=float_type)
def pairwise_coupling(odds: Array, *, classes: int) -> Array:
    """Class probabilities from those of each pair, by the second method of Wu, Lin and Weng (2004).

    It minimizes p'Qp one coordinate at a time. The stopping rule is LIBSVM's, since the third
    digit of what the trained model predicted depends on it.
    """
    first, second = np.triu_indices(classes, 1)
    beats = np.zeros((len(odds), classes, classes))
    beats[:, first, second] = odds.clip(1e-7, 1 - 1e-7)
    beats[:, second, first] = 1 - beats[:, first, second]
    q = np.square(beats).sum(1)[:, None] * np.eye(classes) - beats * beats.swapaxes(1, 2)
    p = np.full((len(odds), classes), 1 / classes)

    def excess() -> Array:
        gradient = np.einsum("nij,nj->ni", q, p)
        return gradient - (p * gradient).sum(1, keepdims=True)

    for _ in range(max(100, classes)):
        unsettled = np.abs(excess()).max(1) >= 0.005 / classes
        if not unsettled.any():
            break
        for index in range(classes):
            p[:, index] -= unsettled * excess()[:, index] / q[:, index, index]
            p /= p.sum(1, keepdims=True)
    return p.astype(odds.dtype)
