"""DequantizePacked, for the GGUF formats whose blocks hold 32 values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import ml_dtypes
import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array, DType, Shape, Tensor
from manylane.operators.checks import expect_family, expect_shape
from manylane.operators.definition import operator
from manylane.operators.elements import FLOAT32, FLOATS

_BLOCK = 32
_SCALE, _MINIMUM = ("scale", "<f2"), ("minimum", "<f2")
_NIBBLES, _FIFTH_BITS = ("nibbles", "u1", 16), ("fifth_bits", "u1", 4)
_IQ4_NL = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

_FORMATS: dict[str, tuple[list[Any], Any]] = {
    "gguf:q4_0": ([_SCALE, _NIBBLES], range(-8, 8)),
    "gguf:q4_1": ([_SCALE, _MINIMUM, _NIBBLES], range(16)),
    "gguf:q5_0": ([_SCALE, _FIFTH_BITS, _NIBBLES], range(-16, 16)),
    "gguf:q5_1": ([_SCALE, _MINIMUM, _FIFTH_BITS, _NIBBLES], range(32)),
    "gguf:q8_0": ([_SCALE, ("bytes", "u1", _BLOCK)], [*range(128), *range(-128, 0)]),
    "gguf:iq4_nl": ([_SCALE, _NIBBLES], _IQ4_NL),
    "gguf:mxfp4": (
        [("exponent", "u1"), _NIBBLES],
        np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn),
    ),
}
"""The fields of a block, and the value that each code stands for."""


def packed_shape(x: Tensor, *, format: str, shape: Sequence[int], **_: Any) -> Shape:
    if x.dtype != np.uint8 or not shape or shape[-1] % _BLOCK:
        raise ModelError(f"it takes bytes, and a shape that ends in a multiple of {_BLOCK}")
    size = math.prod(shape) // _BLOCK * np.dtype(_FORMATS[format][0]).itemsize
    expect_shape(x, "the input", size)
    return tuple(shape)


def packed_type(x: Tensor, *, output_dtype: DType, **_: Any) -> DType:
    expect_family(output_dtype, FLOATS, "output_dtype")
    return output_dtype


@operator("DequantizePacked", shape=packed_shape, dtype=packed_type)
def dequantize_packed(
    x: Array,
    *,
    format: Literal[
        "gguf:q4_0", "gguf:q4_1", "gguf:q5_0", "gguf:q5_1", "gguf:q8_0", "gguf:iq4_nl", "gguf:mxfp4"
    ],
    shape: Sequence[int],
    output_dtype: DType = FLOAT32,
) -> Array:
    layout, levels = _FORMATS[format]
    blocks, fields = np.ascontiguousarray(x).view(layout), {field[0] for field in layout}
    if "bytes" in fields:
        codes = blocks["bytes"]
    else:
        codes = np.hstack([blocks["nibbles"] & 15, blocks["nibbles"] >> 4])
    if "fifth_bits" in fields:
        codes |= np.unpackbits(blocks["fifth_bits"], axis=1, bitorder="little") << 4
    y: Array = np.array(levels, np.float32)[codes]
    if "exponent" in fields:
        y = np.ldexp(y, blocks["exponent"][:, None].astype(np.int32) - 127)
    else:
        y *= blocks["scale"][:, None]
    if "minimum" in fields:
        y += blocks["minimum"][:, None]
    return y.reshape(shape).astype(output_dtype, copy=False)
