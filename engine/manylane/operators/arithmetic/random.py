"""Random operators. With a `seed` every run draws the same values; without one, new ones."""

from __future__ import annotations

from typing import Any

import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array, DType, Shape, Tensor
from manylane.operators.arguments import whole, widen
from manylane.operators.checks import expect_scalar, given_or_like
from manylane.operators.definition import operator, same_shape
from manylane.operators.elements import FLOAT32, ORDERED, REALS

INT32 = np.dtype(np.int32)

_FROM_ATTRIBUTES: dict[str, Any] = {
    "shape": lambda *, shape, **_: tuple(shape),
    "dtype": lambda *, dtype, **_: dtype,
    "pure": False,
}
_FROM_INPUT: dict[str, Any] = {"shape": same_shape, "dtype": given_or_like, "pure": False}


@operator("RandomNormal", **_FROM_ATTRIBUTES)
def random_normal(
    *,
    shape: tuple[int, ...],
    dtype: DType = FLOAT32,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Array:
    return np.asarray(mean + scale * _generator(seed).standard_normal(shape)).astype(dtype)


@operator("RandomNormalLike", **_FROM_INPUT)
def random_normal_like(
    x: Array,
    *,
    dtype: DType | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Array:
    dtype = x.dtype if dtype is None else dtype
    return random_normal(shape=x.shape, dtype=dtype, mean=mean, scale=scale, seed=seed)


@operator("RandomUniform", **_FROM_ATTRIBUTES)
def random_uniform(
    *,
    shape: tuple[int, ...],
    dtype: DType = FLOAT32,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Array:
    return np.asarray(low + (high - low) * _generator(seed).random(shape)).astype(dtype)


@operator("RandomUniformLike", **_FROM_INPUT)
def random_uniform_like(
    x: Array,
    *,
    dtype: DType | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Array:
    dtype = x.dtype if dtype is None else dtype
    return random_uniform(shape=x.shape, dtype=dtype, low=low, high=high, seed=seed)


@operator("Bernoulli", **_FROM_INPUT, takes=(ORDERED,))
def bernoulli(chance: Array, *, dtype: DType | None = None, seed: float | None = None) -> Array:
    drawn = _generator(seed).random(chance.shape) < widen(chance)
    return np.asarray(drawn).astype(chance.dtype if dtype is None else dtype)


def multinomial_shape(logits: Tensor, *, sample_size: int, **_: Any) -> Shape:
    if logits.rank != 2 or logits.dims[1] == 0:
        raise ModelError(f"the input must be [batch, classes], not {list(logits.dims)}")
    return (logits.dims[0], sample_size)


@operator("Multinomial", shape=multinomial_shape, dtype=given_or_like, pure=False, takes=(REALS,))
def multinomial(
    logits: Array, *, dtype: DType = INT32, sample_size: int = 1, seed: float | None = None
) -> Array:
    logits = logits.astype(np.float64)
    totals = np.exp(logits - logits.max(1, keepdims=True)).cumsum(1)
    draws = _generator(seed).random((len(logits), sample_size)) * totals[:, -1:]
    chosen = [row[:-1].searchsorted(each, "right") for row, each in zip(totals, draws, strict=True)]
    return np.array(chosen, dtype).reshape(draws.shape)


def dropout_shapes(
    x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None, **_: Any
) -> list[Shape]:
    expect_scalar(ratio, "the ratio")
    expect_scalar(training, "training_mode")
    return [x.dims, x.dims]


@operator(
    "Dropout",
    shape=dropout_shapes,
    dtype=lambda x, *_, **__: [x.dtype, bool],
    pure=False,
    takes=(ORDERED,),
)
def dropout(
    x: Array, ratio: Array | None = None, training: Array | None = None, *, seed: int | None = None
) -> tuple[Array, Array]:
    if training is None or not training.item():
        return x, np.ones(x.shape, bool)
    dropped = 0.5 if ratio is None else float(ratio.item())
    if not 0 <= dropped < 1:
        raise ModelError(f"the ratio must be in [0, 1), and is {dropped}")
    kept = np.asarray(_generator(seed).random(x.shape) >= dropped)
    return np.asarray(widen(x) * kept / (1 - dropped)).astype(x.dtype), kept


def _generator(seed: float | None) -> np.random.Generator:
    """ONNX leaves the algorithm open. Its own examples assume the Mersenne Twister, seeded so."""
    if seed is None:
        return np.random.default_rng()
    return np.random.default_rng(np.random.RandomState(whole(seed, "the seed") % 2**32))
