"""Operators whose weights are stored in few bits. Their expansions decode them to floats."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Literal, TypeAlias

import numpy as np

from manylane.errors import ModelError, UnsupportedError
from manylane.graph import Array, DType, Shape, Tensor
from manylane.graph.dims import ceil_div, differ
from manylane.operators.arguments import checked_indices, is_float, normalize_axis, widen, with_dim
from manylane.operators.checks import (
    divide_evenly,
    expect_integers,
    expect_positive,
    expect_rank,
    expect_shape,
    expect_stretches,
    float_type,
    same_type,
)
from manylane.operators.classical.predictors import probit
from manylane.operators.composite import Flag, Results, composite, slots
from manylane.operators.definition import operator
from manylane.operators.emitter import Emitter
from manylane.operators.neural.recurrent import cell_rules, lstm, rnn, run_lstm
from manylane.operators.quantized.integers import dequantize_linear, dynamic_quantize_linear
from manylane.operators.traits import DECODERS

Bits: TypeAlias = Literal[2, 4, 8]

_FLOAT4 = np.outer([1, -1], [0, 1 / 16, 8, 12, 4, 6, 2, 3]).ravel() / 12
"""What the codes of bitsandbytes' FP4 stand for."""


def unpacked_codes(packed: Array, bits: int) -> Array:
    """The `bits`-wide fields along the last axis of an array of bytes, lowest first."""
    fields = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & ((1 << bits) - 1)
    return fields.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)


def _type_of_scales(packed: Tensor, scales: Tensor, *_: Tensor | None, **__: Any) -> DType:
    if packed.dtype != np.uint8:
        raise ModelError(f"packed values are {packed.dtype}, and must be uint8")
    return float_type(scales)


def _expect_size(tensor: Tensor | None, what: str, size: int) -> None:
    if tensor is not None and tensor.shape is not None and differ(tensor.size, size):
        raise ModelError(f"{what} has {tensor.size} elements, and K, N and block_size need {size}")


def n_bits_shape(
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    blocks: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int,
) -> Shape:
    expect_positive(K=K, N=N, block_size=block_size)
    count, blob = -(-K // block_size), divide_evenly(block_size * bits, 8, "the bits of a block")
    _expect_size(packed, "B", N * count * int(blob))
    _expect_size(scales, "scales", N * count)
    if zeros is not None:
        per_row = -(-count * bits // 8) if zeros.dtype == np.uint8 else count
        _expect_size(zeros, "zero_points", N * per_row)
    if blocks is not None and blocks.shape not in (None, (count * block_size,)):
        expect_shape(blocks, "g_idx", K)
    return K, N


def n_bits_type(
    packed: Tensor, scales: Tensor, zeros: Tensor | None = None, *blocks: Tensor, **_: Any
) -> DType:
    expect_integers(*blocks)
    if zeros is not None and zeros.dtype != np.uint8:
        float_type(zeros)
    return _type_of_scales(packed, scales)


@operator("UnpackNBits", shape=n_bits_shape, dtype=n_bits_type, traits=(DECODERS,))
def unpack_n_bits(
    packed: Array,
    scales: Array,
    zeros: Array | None = None,
    blocks: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Bits,
) -> Array:
    """`blocks` says which block's scale each of the K rows takes, if they are not in order."""
    block = np.arange(K) // block_size if blocks is None else blocks[:K]
    block = checked_indices(block, scales.size // N)
    weights = unpacked_codes(packed.reshape(N, -1), bits)[:, :K].astype(np.float32)
    if zeros is None:
        weights -= 1 << (bits - 1)
    else:
        zeros = zeros.reshape(N, -1)
        weights -= (unpacked_codes(zeros, bits) if zeros.dtype == np.uint8 else widen(zeros))[
            :, block
        ]
    weights *= widen(scales).reshape(N, -1)[:, block]
    return np.ascontiguousarray(weights.T, scales.dtype)


@composite("com.microsoft.MatMulNBits")
def matmul_n_bits(
    emit: Emitter,
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    blocks: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: Bits = 4,
    weight_prepacked: Literal[0] = 0,
) -> Tensor:
    """`accuracy_level` is the least precision that the model accepts, so floats always meet it."""
    if 0 in (packed.shape or ()):
        raise UnsupportedError("MatMulNBits with an empty B, which stands for no projection")
    sizes = {"K": K, "N": N, "block_size": block_size, "bits": bits}
    weights = emit("UnpackNBits", packed, scales, zeros, blocks, **sizes)
    return emit.plus(emit("MatMul", x, emit.cast(weights, x.dtype)), bias)


def bnb4_shape(
    packed: Tensor, maxima: Tensor, *, K: int, N: int, block_size: int, **_: Any
) -> Shape:
    expect_positive(K=K, N=N, block_size=block_size)
    _expect_size(packed, "B", -(-N * K // 2))
    _expect_size(maxima, "absmax", -(-N * K // block_size))
    return K, N


@operator("UnpackBnb4", shape=bnb4_shape, dtype=_type_of_scales, traits=(DECODERS,))
def unpack_bnb4(
    packed: Array, maxima: Array, *, K: int, N: int, block_size: int, quant_type: Flag
) -> Array:
    highest_first = unpacked_codes(packed.reshape(-1, 1), 4)[:, ::-1].ravel()[: N * K]
    weights = (_normal_float4() if quant_type else _FLOAT4).astype(np.float32)[highest_first]
    weights *= widen(maxima).ravel()[np.arange(N * K) // block_size]
    return np.ascontiguousarray(weights.reshape(N, K).T, maxima.dtype)


def _normal_float4() -> Array:
    """The sixteen values of QLoRA's NF4: evenly spaced quantiles of a normal distribution."""
    top = 1 - (1 / 30 + 1 / 32) / 2
    values = probit(np.r_[np.linspace(1 - top, 0.5, 8), np.linspace(0.5, top, 9)[1:]])
    return values / values[-1]


@composite("com.microsoft.MatMulBnb4")
def matmul_bnb4(
    emit: Emitter,
    x: Tensor,
    packed: Tensor,
    maxima: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Flag,
    training_mode: Literal[0] = 0,
    transB: Literal[1] = 1,
) -> Tensor:
    sizes = {"K": K, "N": N, "block_size": block_size}
    weights = emit("UnpackBnb4", packed, maxima, quant_type=quant_type, **sizes)
    return emit("MatMul", x, emit.cast(weights, x.dtype))


def table_shape(
    table: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    axis: int,
    bits: int,
    block_size: int,
) -> Shape:
    """A table of floats may share its scales along any axis."""
    axis, per_byte = normalize_axis(axis, table.rank), 8 // bits if table.dtype == np.uint8 else 1
    shape = (*table.dims[:-1], table.dims[-1] * per_byte)
    if block_size or not is_float(table.dtype):
        expect_positive(block_size=block_size)
    blocks = with_dim(shape, axis, ceil_div(shape[axis], block_size) if block_size else 1)
    expect_rank(scales, "scales", table.rank)
    if is_float(table.dtype):
        expect_stretches(scales, "scales", blocks)
    else:
        expect_shape(scales, "scales", *blocks)
    expect_shape(zeros, "zero_points", *blocks[:-1], ceil_div(blocks[-1], per_byte))
    return shape


def table_type(table: Tensor, scales: Tensor, zeros: Tensor | None = None, **_: Any) -> DType:
    if same_type(table, zeros).itemsize > 1:
        raise ModelError(f"its data is {table.dtype}, and must have 8 bits or fewer")
    return float_type(scales)


@operator("UnpackTable", shape=table_shape, dtype=table_type, traits=(DECODERS,))
def unpack_table(
    table: Array,
    scales: Array,
    zeros: Array | None = None,
    *,
    axis: int,
    bits: Bits,
    block_size: int,
) -> Array:
    """Bytes hold several codes each. A `block_size` of 0 is the whole axis."""
    packed = table.dtype == np.uint8
    values = (unpacked_codes(table, bits) if packed else table).astype(np.float32)
    length = values.shape[axis]
    block = np.arange(length) // block_size if scales.shape[axis] > 1 else np.zeros(length, int)
    if zeros is not None:
        zeros = unpacked_codes(zeros, bits)[..., : scales.shape[-1]] if packed else zeros
        values -= zeros.astype(np.float32).take(block, axis)
    elif packed:
        values -= 1 << (bits - 1)
    values *= widen(scales).take(block, axis)
    return values.astype(scales.dtype, copy=False)


@composite("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    emit: Emitter,
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: Bits = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Unlike Gather, this gives zeros for an index that is out of range."""
    expect_integers(indices)
    sizes = {"axis": quantize_axis, "bits": bits, "block_size": block_size}
    table = emit("UnpackTable", table, scales, zeros, **sizes)
    indices, length = emit.cast(indices, np.int64), emit.length(table, gather_axis)
    nearest = emit("Min", emit("Max", indices, emit("Neg", length)), emit("Sub", length, 1))
    inside = emit("Equal", nearest, indices)
    if trailing := range(normalize_axis(gather_axis, table.rank) + 1 - table.rank, 0):
        inside = emit("Unsqueeze", inside, list(trailing))
    return emit("Where", inside, emit("Gather", table, nearest, axis=gather_axis), 0.0)


def _rounded(x: Array) -> Array:
    return dequantize_linear(*dynamic_quantize_linear(x))


@operator("RoundingLSTM", **cell_rules(4), like=rnn)
@functools.wraps(lstm)
def rounding_lstm(x: Array, *inputs: Any, **attributes: Any) -> tuple[Array, ...]:
    """An LSTM whose weights see each step's state, that of the whole batch, quantized to 8 bits."""
    call = inspect.signature(lstm).bind(x, *inputs)
    call.apply_defaults()
    return run_lstm(call.arguments | attributes, seen=_rounded)


@composite("com.microsoft.DynamicQuantizeLSTM", like=rnn)
def dynamic_quantize_lstm(
    emit: Emitter,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    *inputs: Tensor | None,
    input_forget: int = 0,
    **attributes: Any,
) -> Results:
    *usual, w_scale, w_zero, r_scale, r_zero = slots(inputs, 9)

    def decoded(codes: Tensor, scale: Tensor | None, zero: Tensor | None) -> Tensor:
        if scale is None or zero is None:
            raise ModelError("the scales and zero points of W and R are required")
        rows = emit.cast(emit("Transpose", codes, perm=(0, 2, 1)), np.float32)
        scale, zero = (emit("Reshape", each, [0, -1, 1]) for each in (scale, zero))
        return emit("Mul", emit("Sub", rows, emit.cast(zero, np.float32)), scale)

    weights = decoded(w, w_scale, w_zero), decoded(r, r_scale, r_zero)
    attributes["input_forget"] = input_forget
    x = emit("DequantizeLinear", *emit.several("DynamicQuantizeLinear", 3, x))
    return tuple(emit.several("RoundingLSTM", 3, x, *weights, *usual, **attributes))
