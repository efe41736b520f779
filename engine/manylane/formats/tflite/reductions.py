"""Reductions, and the normalizations and searches that are built on them."""

from __future__ import annotations

import numpy as np

from manylane.formats.tflite.emitter import Emitter, translates
from manylane.graph import Tensor
from manylane.operators.arguments import normalize_axis

_REDUCTIONS = {
    "MEAN": "ReduceMean",
    "REDUCE_ALL": "ReduceMin",
    "REDUCE_ANY": "ReduceMax",
    "REDUCE_MAX": "ReduceMax",
    "REDUCE_MIN": "ReduceMin",
    "REDUCE_PROD": "ReduceProd",
    "SUM": "ReduceSum",
}


@translates(*_REDUCTIONS)
def reduce(emit: Emitter, x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
    op, axes, lengths = _REDUCTIONS[emit.operation.kind], emit.settled(axes), x.shape
    if axes.value is not None and x.shape is not None:
        # An axis may be named twice, and a scalar has none to reduce.
        named = {normalize_axis(axis, x.rank) for axis in emit.numbers(axes, "axis") if x.rank}
        axes, lengths = emit.vector(*sorted(named)), tuple(x.shape[axis] for axis in named)
    axes = emit.cast(emit.reshape(axes, -1))
    y = emit(op, x, axes, keepdims=int(keep_dims), noop_with_empty_axes=1)
    may_be_empty = lengths is None or not all(isinstance(n, int) and n for n in lengths)
    if may_be_empty and x.dtype == np.float32 and op in ("ReduceMax", "ReduceMin"):
        # The extreme of nothing is a finite number, where ONNX has an infinity.
        largest = float(np.finfo(np.float32).max)
        bounded = emit("Max", y, -largest) if op == "ReduceMax" else emit("Min", y, largest)
        return emit("Where", emit("Equal", emit.raw("Size", x), 0), bounded, y)
    return y


@translates("ARG_MAX", "ARG_MIN")
def arg_extreme(emit: Emitter, x: Tensor, axis: Tensor) -> Tensor:
    op = "ArgMax" if emit.operation.kind == "ARG_MAX" else "ArgMin"
    return emit.raw(op, x, axis=emit.axis(axis), keepdims=0)


@translates("CUMSUM")
def cumsum(
    emit: Emitter, x: Tensor, axis: Tensor, *, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    return emit("CumSum", x, emit.reshape(axis), exclusive=int(exclusive), reverse=int(reverse))


@translates("TOPK_V2")
def top_k(emit: Emitter, x: Tensor, count: Tensor) -> list[Tensor]:
    values, indices = emit.several("TopK", 2, x, emit.cast(emit.reshape(count, 1)), axis=-1)
    values.quantization = x.quantization
    return [values, indices]


@translates("L2_NORMALIZATION")
def l2_normalization(emit: Emitter, x: Tensor, *, activation: int = 0) -> Tensor:
    length = emit("Sqrt", emit("ReduceSum", emit("Mul", emit.floats(x), x), [-1]))
    return emit.activate(emit("Div", x, emit("Max", length, 1e-6)), activation)


@translates("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(
    emit: Emitter,
    x: Tensor,
    *,
    radius: int = 0,
    bias: float = 0.0,
    alpha: float = 0.0,
    beta: float = 0.0,
) -> Tensor:
    size = 2 * radius + 1  # ONNX divides alpha by it
    planes = emit.transpose(x, 0, 3, 1, 2)
    planes = emit("LRN", planes, size=size, bias=bias, alpha=alpha * size, beta=beta)
    return emit.transpose(planes, 0, 2, 3, 1)
