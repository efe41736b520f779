"""Floating-point operators that are fusions of standard ones, mostly from ONNX Runtime."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from manylane.errors import ModelError
from manylane.graph import DType, Tensor
from manylane.limits import MAX_WINDOW
from manylane.operators.arguments import normalize_axis
from manylane.operators.arithmetic.matrices import gemm
from manylane.operators.checks import (
    expect_integers,
    expect_positive,
    expect_rank,
    expect_shape,
    expect_together,
    shared_float_type,
)
from manylane.operators.composite import Results, composite
from manylane.operators.elements import FLOAT32
from manylane.operators.emitter import Emitter
from manylane.operators.neural.normalization import rms_norm
from manylane.operators.spatial.convolution import conv

Activation: TypeAlias = Literal[
    "",
    "Clip",
    "Elu",
    "HardSigmoid",
    "HardSwish",
    "LeakyRelu",
    "Relu",
    "Selu",
    "Sigmoid",
    "Softplus",
    "Softsign",
    "Tanh",
    "ThresholdedRelu",
]


@composite("com.microsoft.Gelu")
def gelu(emit: Emitter, x: Tensor) -> Tensor:
    return emit("Gelu", x)


@composite("com.microsoft.BiasGelu")
def bias_gelu(emit: Emitter, x: Tensor, bias: Tensor) -> Tensor:
    return emit("Gelu", emit("Add", x, bias))


@composite("com.microsoft.FastGelu")
def fast_gelu(emit: Emitter, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return emit("Gelu", emit.plus(x, bias), approximate="tanh")


@composite("com.microsoft.QuickGelu")
def quick_gelu(emit: Emitter, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return emit("Mul", x, emit("Sigmoid", emit.scale(x, alpha)))


@composite("com.microsoft.FusedConv", like=conv)
def fused_conv(
    emit: Emitter,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: Activation = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Tensor:
    y = emit.plus(emit("Conv", x, weights, bias, **attributes), residual)
    if len(activation_params) > 2:
        raise ModelError(f"it has {len(activation_params)} activation_params, and takes 2 at most")
    if activation == "Clip":
        return emit("Clip", y, *activation_params)
    parameters = dict(zip(("alpha", "beta"), activation_params, strict=False))
    return emit(activation, y, **parameters) if activation else y


@composite("BatchedGemm", like=gemm)
def batched_gemm(
    emit: Emitter, a: Tensor, b: Tensor, c: Tensor | None = None, **attributes: Any
) -> Tensor:
    """ONNX lets A have any rank, whereas in a graph Gemm is always a product of two matrices."""
    expect_rank(b, "B", 2)
    beta = attributes.pop("beta")
    y = fused_matmul(emit, a, b, **attributes)
    return y if c is None or beta == 0 else emit("Add", y, emit.scale(c, beta))


@composite("com.microsoft.FusedGemm", like=gemm)
def fused_gemm(
    emit: Emitter,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: Activation = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Tensor:
    y = emit("Gemm", a, b, c, **attributes)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    parameters = {name: value for name, value in given.items() if value is not None}
    return emit(activation, y, **parameters) if activation else y


@composite("com.microsoft.FusedMatMul")
@composite("com.microsoft.TransposeMatMul")
def fused_matmul(
    emit: Emitter,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, swapped: int, rows_first: int) -> Tensor:
        if not (swapped or rows_first) or x.rank < 2:
            return x
        *batch, rows, columns = range(x.rank)
        if rows_first:
            rows, *batch, columns = range(x.rank)
        perm = (*batch, columns, rows) if swapped else (*batch, rows, columns)
        return emit("Transpose", x, perm=perm)

    product = emit("MatMul", arranged(a, transA, transBatchA), arranged(b, transB, transBatchB))
    return emit.scale(product, alpha)


@composite("com.microsoft.CDist")
def distances(
    emit: Emitter,
    a: Tensor,
    b: Tensor,
    *,
    metric: Literal["euclidean", "sqeuclidean"] = "sqeuclidean",
) -> Tensor:
    dtype = shared_float_type(a, b)
    # In float64, since a short distance is the difference of large terms.
    a, b = emit.cast(a, np.float64), emit.cast(b, np.float64)
    norms = emit(
        "Add", emit("ReduceSumSquare", a, [1]), emit("ReduceSumSquare", b, [1], keepdims=0)
    )
    squares = emit("Max", emit("Gemm", a, b, norms, alpha=-2.0, transB=1), 0.0)
    return emit.cast(emit("Sqrt", squares) if metric == "euclidean" else squares, dtype)


@composite("GroupedMatMul")
def grouped_matmul(
    emit: Emitter,
    x: Tensor,
    weights: Tensor,
    groups: Tensor,
    bias: Tensor | None = None,
    *,
    transB: int = 0,
) -> Tensor:
    rows = expect_rank(x, "the input", 2)[0]
    expect_rank(weights, "the weight", 3)
    expect_shape(groups, "group_indices", rows, expect_rank(groups, "group_indices", 2)[1])
    chosen = emit("Gather", weights, groups)
    y = emit(
        "Squeeze", fused_matmul(emit, emit("Unsqueeze", x, [1, 2]), chosen, transB=transB), [2]
    )
    return y if bias is None else emit("Add", y, emit("Gather", bias, groups))


@composite("CausalConvWithState")
def causal_conv(
    emit: Emitter,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    dilation: int = 1,
) -> Results:
    expect_positive(dilation=dilation)
    channels, _, kernel = map(int, expect_rank(weights, "the weight", 3))
    if not 0 <= (history := (kernel - 1) * dilation) <= MAX_WINDOW:
        raise ModelError(f"its window is empty, or is past the limit of {MAX_WINDOW:,} elements")
    if past is None:
        joined = emit("Pad", x, [history, 0], None, [2])
    else:
        expect_shape(past, "past_state", expect_rank(x, "the input", 3)[0], channels, history)
        joined = emit("Concat", past, x, axis=2)
    # One more position, which is then cut off, lets the window fit when the input is empty.
    y = emit("Conv", joined, weights, bias, group=channels, dilations=(dilation,), pads=(0, 1))
    y = emit("Slice", y, [0], [-1], [2])
    state = emit("Slice", joined, emit("Shape", x, start=2), emit("Shape", joined, start=2), [2])
    return y if activation == "none" else emit("Swish", y), state


@composite("SimplifiedLayerNormalization", like=rms_norm)
def simplified_layer_norm(emit: Emitter, x: Tensor, scale: Tensor, **attributes: Any) -> Results:
    y = emit("RMSNormalization", x, scale, **attributes)
    if emit.output_count == 1:
        return (y,)
    return y, _inverse_rms(emit, x, **attributes)


def _inverse_rms(emit: Emitter, x: Tensor, axis: int, epsilon: float, stash_type: DType) -> Tensor:
    x = emit.cast(x, stash_type)
    axes = [-1] if axis == -1 else range(normalize_axis(axis, x.rank), x.rank)
    mean_square = emit("ReduceMean", emit("Mul", x, x), list(axes))
    return emit("Reciprocal", emit("Sqrt", emit("Add", mean_square, float(epsilon))))


@composite("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    emit: Emitter,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> Results:
    # The bias is added first, so that it fuses into the matrix product that made `x`.
    total = emit("Add", emit.plus(x, bias), skip)
    count = min(emit.output_count, 3)
    normalized = emit.several("LayerNormalization", count, total, scale, shift, epsilon=epsilon)
    return *normalized, total


@composite("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    emit: Emitter,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> Results:
    total = emit("Add", emit.plus(x, bias), skip)
    y = emit("RMSNormalization", total, scale, epsilon=epsilon)
    if emit.output_count == 1:
        return (y,)
    inverse = _inverse_rms(emit, total, -1, epsilon, FLOAT32)
    return y, emit("ConstantOfShape", emit("Shape", inverse)), inverse, total


@composite("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    emit: Emitter,
    tokens: Tensor,
    segments: Tensor | None = None,
    word_table: Tensor | None = None,
    position_table: Tensor | None = None,
    segment_table: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,
) -> Results:
    expect_together(segment_ids=segments, segment_embedding=segment_table)
    expect_integers(mask)
    placed = emit("Gather", position_table, positions or emit.indices(tokens, 1))
    total = emit("Add", emit("Gather", word_table, tokens), placed)
    if segments is not None:
        total = emit("Add", total, emit("Gather", segment_table, segments))
    y = emit("LayerNormalization", total, scale, shift, epsilon=epsilon)
    if mask is None:
        counted = emit("Expand", np.zeros((), np.int32), emit("Shape", tokens))
    else:
        counted = emit.cast(emit("Equal", mask, np.ones((), mask.dtype)), np.int32)
    return y, emit("ReduceSum", counted, [1], keepdims=0), total
