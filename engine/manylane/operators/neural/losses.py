"""Classification losses."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array, Shape, Tensor
from manylane.operators.arguments import split_channels, widen
from manylane.operators.checks import expect_shape, float_type
from manylane.operators.composite import Results, composite
from manylane.operators.definition import operator
from manylane.operators.elements import FLOATS, INTEGERS
from manylane.operators.emitter import Emitter

Reduction: TypeAlias = Literal["none", "sum", "mean"]


def loss_shape(
    x: Tensor, targets: Tensor, weights: Tensor | None = None, *, reduction: str, **_: Any
) -> Shape:
    batch, classes, rest = split_channels(x.dims, False)
    expect_shape(targets, "the target", batch, *rest)
    expect_shape(weights, "the weight", classes)
    return (batch, *rest) if reduction == "none" else ()


@operator(
    "NegativeLogLikelihoodLoss",
    shape=loss_shape,
    dtype=float_type,
    takes=(FLOATS, INTEGERS, FLOATS),
)
def negative_log_likelihood(
    x: Array,
    targets: Array,
    weights: Array | None = None,
    *,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> Array:
    counted = targets != ignore_index
    classes = np.where(counted, targets.astype(np.int64), 0)
    if ((classes < 0) | (classes >= x.shape[1])).any():
        raise ModelError(f"a target is not one of the {x.shape[1]} classes")
    shares = counted if weights is None else widen(weights)[classes] * counted
    picked = np.take_along_axis(widen(x), classes[:, None], 1)[:, 0]
    loss = np.where(counted, -picked * shares, 0)
    if reduction != "none":
        loss = loss.sum() / (shares.sum() if reduction == "mean" else 1)
    return np.asarray(loss, x.dtype)


@composite("SoftmaxCrossEntropyLoss", like=negative_log_likelihood)
def softmax_cross_entropy(
    emit: Emitter, scores: Tensor, targets: Tensor, weights: Tensor | None = None, **attributes: Any
) -> Results:
    x = emit("LogSoftmax", scores, axis=1)
    return emit("NegativeLogLikelihoodLoss", x, targets, weights, **attributes), x
