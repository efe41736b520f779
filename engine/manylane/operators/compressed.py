"""Operators whose weights are stored in few bits. They are decoded once, and run in floats."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from manylane.errors import ModelError, UnsupportedError
from manylane.graph import Array, Tensor
from manylane.operators.arguments import widen
from manylane.operators.composite import Emitter, Results, composite
from manylane.operators.operands import expect_positive, expect_rank
from manylane.operators.predictors import probit
from manylane.operators.recurrent import Direction, Floats

_FLOAT4 = np.outer([1, -1], [0, 1 / 16, 8, 12, 4, 6, 2, 3]).ravel() / 12
"""What the codes of bitsandbytes' FP4 stand for."""


def _codes(packed: Array, bits: int) -> Array:
    """The `bits`-wide fields along the last axis of an array of bytes, lowest first."""
    if packed.dtype != np.uint8:
        raise ModelError(f"packed values are {packed.dtype}, and must be uint8")
    fields = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & ((1 << bits) - 1)
    return fields.reshape(*packed.shape[:-1], -1)


def _weight(emit: Emitter, x: Tensor) -> Array:
    if (value := emit.value(x)) is None:
        raise UnsupportedError(f"the packed weight {x.name!r}, which is not a constant")
    return value


@composite("com.microsoft.MatMulNBits")
def matmul_n_bits(
    emit: Emitter,
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    blocks: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: Literal[2, 4, 8] = 4,
    weight_prepacked: Literal[0] = 0,
) -> Tensor:
    """`accuracy_level` is the least precision that the model accepts, so floats always meet it."""
    expect_positive(K=K, N=N, block_size=block_size)
    count = -(-K // block_size)
    if packed.size != N * count * block_size * bits // 8 or scales.size != N * count:
        raise ModelError(f"its weights and scales do not fit K={K}, N={N} and their block size")
    block = np.arange(K) // block_size if blocks is None else _weight(emit, blocks)[:K]
    weights = _codes(_weight(emit, packed).reshape(N, -1), bits)[:, :K].astype(np.float32)
    if zero_points is None:
        weights -= 1 << (bits - 1)
    else:
        zeros = _weight(emit, zero_points).reshape(N, -1)
        weights -= (_codes(zeros, bits) if zeros.dtype == np.uint8 else widen(zeros))[:, block]
    weights *= widen(_weight(emit, scales)).reshape(N, count)[:, block]
    return emit.add(emit("MatMul", x, np.ascontiguousarray(weights.T, x.dtype)), bias)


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
    quant_type: Literal[0, 1],
    training_mode: Literal[0] = 0,
    transB: Literal[1] = 1,
) -> Tensor:
    expect_positive(K=K, N=N, block_size=block_size)
    if packed.size != -(-N * K // 2) or maxima.size != -(-N * K // block_size):
        raise ModelError(f"its weights and scales do not fit K={K}, N={N} and their block size")
    highest_first = _codes(_weight(emit, packed).reshape(-1, 1), 4)[:, ::-1].ravel()[: N * K]
    weights = (_normal_float4() if quant_type else _FLOAT4).astype(np.float32)[highest_first]
    weights *= widen(_weight(emit, maxima)).ravel()[np.arange(N * K) // block_size]
    return emit("MatMul", x, np.ascontiguousarray(weights.reshape(N, K).T, x.dtype))


def _normal_float4() -> Array:
    """The sixteen values of QLoRA's NF4: evenly spaced quantiles of a normal distribution."""
    top = 1 - (1 / 30 + 1 / 32) / 2
    values = probit(np.r_[np.linspace(1 - top, 0.5, 8), np.linspace(0.5, top, 9)[1:]])
    return values / values[-1]


@composite("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    emit: Emitter,
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    expect_positive(block_size=block_size)
    codes, zeros = _weight(emit, table), np.zeros(_weight(emit, scales).shape, np.float32)
    if table.dtype == np.uint8:
        codes, zeros = _codes(codes, bits), zeros + (1 << (bits - 1))
    if zero_points is not None:
        zeros = (
            _codes(_weight(emit, zero_points), bits)
            if table.dtype == np.uint8
            else _weight(emit, zero_points)
        )
    block = np.arange(codes.shape[quantize_axis]) // block_size
    values = codes.astype(np.float32) - zeros.astype(np.float32).take(block, quantize_axis)
    values *= widen(_weight(emit, scales)).take(block, quantize_axis)
    return emit("Gather", values.astype(scales.dtype, copy=False), indices, axis=gather_axis)


@composite("com.microsoft.DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    emit: Emitter,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    *inputs: Tensor | None,
    activation_alpha: Floats = None,
    activation_beta: Floats = None,
    activations: Sequence[str] | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> Results:
    *usual, w_scale, w_zero, r_scale, r_zero = inputs

    def decoded(codes: Tensor, scale: Tensor | None, zero: Tensor | None) -> Array:
        if len(usual) != 5 or scale is None or zero is None:
            raise ModelError("the scales and zero points of W and R are required")
        per_row = (int(expect_rank(codes, "a weight", 3)[0]), -1, 1)
        values = np.ascontiguousarray(_weight(emit, codes).swapaxes(1, 2), np.float32)
        return (values - _weight(emit, zero).reshape(per_row)) * _weight(emit, scale).reshape(
            per_row
        )

    outputs = emit.several(
        3,
        "RoundingLSTM",
        x,
        decoded(w, w_scale, w_zero),
        decoded(r, r_scale, r_zero),
        *usual,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        activations=activations,
        clip=clip,
        direction=direction,
        hidden_size=hidden_size,
        input_forget=input_forget,
    )
    return tuple(outputs)
