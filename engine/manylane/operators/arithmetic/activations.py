"""Activation functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array, Shape, Tensor
from manylane.graph.dims import broadcast, differ
from manylane.operators.arguments import widened
from manylane.operators.arithmetic.elementwise import elementwise, erf
from manylane.operators.checks import expect_scalar, expect_shape
from manylane.operators.definition import Meaning, Trait
from manylane.operators.elements import REALS
from manylane.operators.traits import JUMPS


def activation(name: str, *traits: Trait, **rules: Any) -> Callable[[Meaning], Meaning]:
    return lambda meaning: elementwise(name, REALS, *traits, **rules)(widened(meaning))


@activation("Relu")
def relu(x: Array) -> Array:
    return np.maximum(x, 0)


@activation("LeakyRelu")
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return np.where(x < 0, alpha * x, x)


def prelu_shape(x: Tensor, slope: Tensor) -> Shape:
    if slope.rank > x.rank or any(map(differ, broadcast(x.dims, slope.dims), x.dims)):
        raise ModelError(f"slopes of shape {list(slope.dims)} do not fit {list(x.dims)}")
    return x.dims


@activation("PRelu", shape=prelu_shape)
def prelu(x: Array, slope: Array) -> Array:
    return np.where(x < 0, slope * x, x)


@activation("ThresholdedRelu", JUMPS)
def thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x > alpha, x, 0)


def clip_shape(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Shape:
    expect_scalar(low, "the lower bound")
    expect_scalar(high, "the upper bound")
    return x.dims


@activation("Clip", shape=clip_shape)
def clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    x = x if low is None else np.maximum(x, low.reshape(()))
    return x if high is None else np.minimum(x, high.reshape(()))


@activation("Elu")
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x < 0, alpha * np.expm1(x), x)


@activation("Selu")
def selu(
    x: Array, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Array:
    return gamma * elu(x, alpha=alpha)


@activation("Celu")
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.maximum(x, 0) + np.minimum(alpha * np.expm1(x / alpha), 0)


@activation("Sigmoid")
def sigmoid(x: Array) -> Array:
    decay = np.exp(-np.abs(x))
    return np.where(x < 0, decay, 1) / (1 + decay)


@activation("HardSigmoid")
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return np.clip(alpha * x + beta, 0, 1)


@activation("Swish")
def swish(x: Array, *, alpha: float = 1.0) -> Array:
    return x * sigmoid(alpha * x)


@activation("HardSwish")
def hard_swish(x: Array) -> Array:
    return x * hard_sigmoid(x, alpha=1 / 6)


@activation("Softplus")
def softplus(x: Array) -> Array:
    return np.logaddexp(x, 0)


@activation("Softsign")
def softsign(x: Array) -> Array:
    return x / (1 + np.abs(x))


@activation("Mish")
def mish(x: Array) -> Array:
    return x * np.tanh(softplus(x))


@activation("Shrink", JUMPS)
def shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0))


@activation("Gelu")
def gelu(x: Array, *, approximate: Literal["none", "tanh"] = "none") -> Array:
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + erf(x.astype(np.float64) / math.sqrt(2)))


def gated_shape(gate: Tensor, value: Tensor, **_: Any) -> Shape:
    expect_shape(value, "the gated input", *gate.dims)
    return gate.dims


@activation("SwiGLU", shape=gated_shape)
def swiglu(gate: Array, value: Array, *, alpha: float = 1.0) -> Array:
    return swish(gate, alpha=alpha) * value


@activation("GeGLU", shape=gated_shape)
def geglu(gate: Array, value: Array, *, approximate: Literal["none", "tanh"] = "none") -> Array:
    return gelu(gate, approximate=approximate) * value
