"""Says in a few common operators what models say in many, so that backends need fewer kernels."""

from __future__ import annotations

import numpy as np

from manylane.graph import Graph, Layer, Tensor, Unknown, scalar
from manylane.operators.arguments import widen
from manylane.operators.traits import RESHAPES
from manylane.optimizer.axes import permutation
from manylane.optimizer.quantized import quantized_constant, transposed_constant
from manylane.optimizer.rewriter import Replacement, Rewriter, Rules, constant, integers, rule
from manylane.optimizer.shapes import reshaped

_CHAINS = {"Max": "Max", "Mean": "Add", "Min": "Min", "Sum": "Add"}


def lower(graph: Graph) -> bool:
    return _LOWERING.rewrite(graph)


@rule(*_CHAINS)
def _chain(rewriter: Rewriter, layer: Layer) -> Replacement:
    if _CHAINS[layer.op] == layer.op and len(layer.inputs) <= 2:
        return None
    if layer.op == "Mean" and layer.output.dtype.kind != "f":
        return None
    result, *others = layer.operands
    for other in others:
        result = rewriter.add(_CHAINS[layer.op], result, other)
    if layer.op == "Mean":
        return rewriter.add("Div", result, float(len(layer.inputs)))
    return result


@rule("Pow")
def _power(rewriter: Rewriter, layer: Layer) -> Replacement:
    if (exponent := scalar(layer.input(1))) not in (2, 3):
        return None
    x = layer.operand(0)
    if x.dtype.kind != "f" or (layer.operand(1).rank and layer.operand(1).rank > x.rank):
        return None
    square = rewriter.add("Mul", x, x)
    return square if exponent == 2 else rewriter.add("Mul", square, x)


@rule("BatchNormalization")
def _batch_normalization(rewriter: Rewriter, layer: Layer) -> Replacement:
    if layer.attributes["training_mode"] or any(map(rewriter.is_read, layer.outputs[1:])):
        return None
    x, *parameters = layer.operands
    if len({each.array.shape for each in parameters}) > 1:
        return None
    scale, bias, mean, variance = (each.array.astype(np.float64) for each in parameters)
    factor = scale / np.sqrt(variance + layer.attributes["epsilon"])
    shape = (factor.size,) + (1,) * (x.rank - 2)
    if x.rank < 2 or not np.isfinite(factor).all():
        return None
    steps = {"Mul": factor, "Add": bias - mean * factor}
    if layer.output.exact:
        deviation = np.sqrt(widen(parameters[3].array) + layer.attributes["epsilon"])
        steps = {"Sub": mean, "Div": deviation, "Mul": scale, "Add": bias}
    for op, amounts in steps.items():
        x = rewriter.add(op, x, constant(amounts.reshape(shape), x.dtype))
    return x


@rule("Gemm")
def _gemm(rewriter: Rewriter, layer: Layer) -> Replacement:
    if layer.output.dtype.kind != "f":
        return None
    a, b, c = layer.operand(0), layer.operand(1), layer.input(2)
    if a.rank != 2 or b.rank != 2:
        return None
    if layer.attributes["transB"] and _is_computed(rewriter, b):
        b = rewriter.add("Transpose", b, perm=(1, 0))
    elif layer.attributes["transB"]:
        b = transposed_constant(rewriter, b, (1, 0))
    if layer.attributes["transA"]:
        a = rewriter.add("Transpose", a, perm=(1, 0))
    if (alpha := layer.attributes["alpha"]) != 1 and (layer.output.exact or b.value is None):
        product = rewriter.add("Mul", _product(rewriter, a, b), float(alpha))
    else:
        product = _product(rewriter, a, _scaled(rewriter, b, alpha))
    if c is None or layer.attributes["beta"] == 0:
        return product
    result = rewriter.add("Add", product, _scaled(rewriter, c, layer.attributes["beta"]))
    if result.dims != product.dims:
        raise Unknown
    return result


def _is_computed(rewriter: Rewriter, tensor: Tensor) -> bool:
    return tensor.value is None and not quantized_constant(rewriter, tensor)


def _scaled(rewriter: Rewriter, tensor: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return tensor
    if tensor.value is None:
        return rewriter.add("Mul", tensor, float(factor))
    return constant(tensor.array * factor, tensor.dtype, tensor.name)


def _product(rewriter: Rewriter, a: Tensor, b: Tensor) -> Tensor:
    return _turned_round(rewriter, a, b) or rewriter.add("MatMul", a, b)


def _turned_round(rewriter: Rewriter, a: Tensor, b: Tensor) -> Tensor | None:
    """One row times a transposed matrix is that matrix times one column, and nothing moves."""
    transpose = rewriter.producer(b, "Transpose")
    if not transpose or (a.rank, b.rank) != (2, 2) or a.dims[0] != 1:
        return None
    if permutation(transpose) != (1, 0) or not _is_computed(rewriter, transpose.operand(0)):
        return None
    column = rewriter.add("Transpose", a, perm=(1, 0))
    product = rewriter.add("MatMul", transpose.operand(0), column)
    return rewriter.add("Transpose", product, perm=(1, 0))


@rule("MatMul")
def _row_times_transpose(rewriter: Rewriter, layer: Layer) -> Replacement:
    return _turned_round(rewriter, *layer.operands)


@rule("Conv", "ConvTranspose")
def _bias_apart(rewriter: Rewriter, layer: Layer) -> Replacement:
    """Backends pack a bias with the weights, which they can only do if both are constants."""
    x, weights, bias = layer.operand(0), layer.operand(1), layer.input(2)
    if bias is None or not any(_is_computed(rewriter, each) for each in (weights, bias)):
        return None
    (y,) = rewriter.copy(layer, [x, weights])
    is_last = layer.attributes["channels_last"]
    if bias.dims != (y.dims[-1 if is_last else 1],):
        return None
    if not is_last:
        bias = rewriter.add("Unsqueeze", bias, integers(range(1, y.rank - 1)))
    return rewriter.add("Add", y, bias)


@rule(RESHAPES)
def _product_between_reshapes(rewriter: Rewriter, layer: Layer) -> Replacement:
    """MatMul takes leading axes as they are, so they need not be flattened around it."""
    addition = rewriter.private_producer(layer.operand(0), "Add")
    product = rewriter.private_producer((addition or layer).operand(0), "MatMul")
    flatten = rewriter.feeder(product, RESHAPES)
    if not product or not flatten:
        return None
    weights, shape = product.operand(1), layer.output.dims
    if weights.rank != 2 or shape[-1:] != weights.dims[1:]:
        return None
    if addition and addition.operand(1).dims not in ((), (1,), weights.dims[1:]):
        return None
    x = reshaped(rewriter, flatten.operand(0), (*shape[:-1], weights.dims[0]))
    (result,) = rewriter.copy(product, [x, weights])
    return rewriter.copy(addition, [result, addition.operand(1)])[0] if addition else result


_LOWERING = Rules(
    _chain,
    _power,
    _batch_normalization,
    _gemm,
    _row_times_transpose,
    _bias_apart,
    _product_between_reshapes,
)
