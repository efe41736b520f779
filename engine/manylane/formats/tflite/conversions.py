"""Operators that change a tensor's element type or its quantization."""

from __future__ import annotations

import numpy as np

from manylane.errors import ModelError, UnsupportedError
from manylane.formats.tflite.emitter import Emitter, translates
from manylane.graph import Array, DType, Tensor
from manylane.operators.arguments import is_float


@translates("CAST")
def cast(emit: Emitter, x: Tensor) -> Tensor:
    to = emit.outputs[0].dtype
    if {x.dtype.kind, to.kind} & {"O"} or np.void in (x.dtype, to):
        raise UnsupportedError("from or to strings or resources")
    if x.dtype.kind == "c" and to.kind != "c":
        x = emit.several("tflite.ComplexParts", 1, x)[0]
    return saturate(emit, x, to) if is_float(x.dtype) and to.kind in "iu" else emit.cast(x, to)


def saturate(emit: Emitter, x: Tensor, to: DType) -> Tensor:
    """Floats as the nearest integers towards 0 that the type has. NaN becomes the largest."""
    x, limits = emit.cast(x, np.promote_types(x.dtype, np.float32)), np.iinfo(to)
    # One past the largest is a power of two, which a float holds exactly.
    fits = emit("Less", x, float(limits.max + 1))
    return emit("Where", fits, emit.cast(emit("Max", x, float(limits.min)), to), limits.max)


@translates("DENSIFY")
def densify(emit: Emitter, x: Tensor) -> Tensor:
    return x  # a sparse constant is made dense as it is read


@translates("BITCAST")
def bitcast(emit: Emitter, x: Tensor) -> Tensor:
    if emit.outputs[0].dtype.itemsize != x.dtype.itemsize:
        raise UnsupportedError("between types of different widths")
    return emit.raw("BitCast", x, to=emit.outputs[0].dtype)


@translates("QUANTIZE")
def quantize(emit: Emitter, x: Tensor) -> Tensor:
    if emit.outputs[0].quantization is None or (x.dtype.kind != "f" and not x.quantization):
        raise UnsupportedError(f"from {x.dtype} to {emit.outputs[0].dtype}")
    return emit.real(x)


@translates("DEQUANTIZE")
def dequantize(emit: Emitter, x: Tensor) -> Tensor:
    """Weights that are only stored narrow feed float operators, so they are widened at once."""
    if emit.floats(x).value is None:
        return emit.cast(emit.real(x), np.float32)
    return Tensor.constant(real_values(x), x.name)


def real_values(constant: Tensor) -> Array:
    values = constant.array.astype(np.float32)
    if quantization := constant.quantization:
        shape = [-1 if axis == quantization.axis else 1 for axis in range(values.ndim)]
        values -= np.array(quantization.zero_point, np.float32).reshape(shape)
        values *= np.array(quantization.scale, np.float32).reshape(shape)
    return values


@translates("FAKE_QUANT")
def fake_quant(
    emit: Emitter,
    x: Tensor,
    *,
    low: float = 0.0,
    high: float = 0.0,
    bits: int = 0,
    narrow_range: bool = False,
) -> Tensor:
    """Rounds to a grid that is shifted until 0 lies on it.

    For a symmetric range the shift is half a step, so float32's rounding decides its direction.
    """
    if not (2 <= bits <= 16 and -np.inf < low < high < np.inf):
        raise ModelError(f"it cannot fit [{low}, {high}] into {bits} bits")
    first, last = np.float32(narrow_range), np.float32(2**bits - 1)
    step = (np.float32(high) - np.float32(low)) / (last - first)
    zero = np.floor(np.float64(np.clip(first - np.float32(low) / step, first, last)) + 0.5)
    start, stop = (float((end - np.float32(zero)) * step) for end in (first, last))
    offset = emit("Sub", emit("Clip", emit.floats(x), start, stop), start)
    position = emit("Floor", emit("Add", emit("Mul", offset, float(1 / step)), 0.5))
    return emit("Add", emit("Mul", position, float(step)), start)
