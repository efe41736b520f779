"""Conversions between element types."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array, DType, Tensor
from manylane.operators.arguments import is_float, widen
from manylane.operators.composite import composite
from manylane.operators.definition import operator, same_shape
from manylane.operators.emitter import Emitter
from manylane.operators.traits import BIT_EXACT, ELEMENTWISE, JUMPS

RoundMode: TypeAlias = Literal["up", "down", "nearest"]

_EXTENSION = 2
"""`dtype.isbuiltin` of the types that come from ml_dtypes."""


@operator("Cast", shape=same_shape, dtype=lambda x, *, to, **_: to, traits=(ELEMENTWISE,))
def cast(x: Array, *, to: DType, saturate: int = 1, round_mode: RoundMode = "up") -> Array:
    to = np.dtype(to)
    if x.dtype == to:
        return x
    if x.dtype.kind == "O":
        x = _parse(x, to)
    elif x.dtype.isbuiltin == _EXTENSION:  # ml_dtypes does not convert between its own types
        x = x.astype(np.float32 if is_float(x.dtype) else np.int8)
    if to.kind == "O":
        return _format(x)
    if to == ml_dtypes.float8_e8m0fnu:
        return _to_power_of_two(x, saturate, round_mode)
    if to.itemsize == 1 and is_float(to) and saturate:
        largest = float(ml_dtypes.finfo(to).max)
        x = np.clip(widen(x), -largest, largest)
    return np.asarray(x).astype(to)


@composite("CastLike")
def cast_like(
    emit: Emitter, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: RoundMode = "up"
) -> Tensor:
    return emit("Cast", x, to=like.dtype, saturate=saturate, round_mode=round_mode)


def bit_cast_type(x: Tensor, *, to: DType) -> DType:
    if x.dtype.kind == "O" or to.kind == "O" or bit_width(x.dtype) != bit_width(to):
        raise ModelError(f"the bits of {x.dtype} cannot be read as {to}")
    return to


@operator("BitCast", shape=same_shape, dtype=bit_cast_type, traits=(BIT_EXACT, JUMPS))
def bit_cast(x: Array, *, to: DType) -> Array:
    return x.view(np.uint8) != 0 if to.kind == "b" else x.view(to)


def bit_width(dtype: DType) -> int:
    """The bits that an element takes in a file. In memory it takes at least a byte."""
    if dtype.isbuiltin != _EXTENSION:
        return 8 * dtype.itemsize
    return (ml_dtypes.finfo(dtype) if is_float(dtype) else ml_dtypes.iinfo(dtype)).bits


def _parse(texts: Array, to: DType) -> Array:
    def number(text: str) -> Any:
        # Integers past 2**53 would not survive a trip through float.
        return int(text) if to.kind in "iu" and text.strip("+- ").isdigit() else float(text)

    wide = to if to.kind in "iu" and to.itemsize == 8 else np.float64
    try:
        return np.array([number(text) for text in texts.flat], wide).reshape(texts.shape)
    except (OverflowError, ValueError) as error:
        raise ModelError(f"a string is not a number of type {to}: {error!s:.120}") from error


def _format(x: Array) -> Array:
    spelling = {"nan": "NaN", "inf": "INF", "-inf": "-INF", "True": "1", "False": "0"}
    texts = (str(value).removesuffix(".0") for value in x.flat)
    return np.array([spelling.get(text, text) for text in texts], object).reshape(x.shape)


def _to_power_of_two(x: Array, saturate: int, round_mode: RoundMode) -> Array:
    """float8_e8m0fnu is a bare exponent, biased by 127, in which 255 stands for NaN."""
    x = np.abs(x.astype(np.float64))
    fraction, exponent = np.frexp(x)
    rounds_up = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}[round_mode]
    code = np.select([x == 0, np.isinf(x)], [-1, 255], exponent + 126 + rounds_up)
    code = np.clip(code, 0, 254) if saturate else np.where((code < 0) | (code > 254), 255, code)
    return np.where(np.isnan(x), 255, code).astype(np.uint8).view(ml_dtypes.float8_e8m0fnu)
