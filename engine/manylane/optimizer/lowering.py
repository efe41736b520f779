"""Says in a few common operators what models say in many, so that backends need fewer kernels."""

from __future__ import annotations

import numpy as np

from manylane.graph import Graph, Layer, Tensor, Unknown, scalar
from manylane.operators.arguments import widen
from manylane.operators.traits import RESHAPES
from manylane.optimizer.quantized import quantized_constant, transposed_constant
from manylane.optimizer.rewriter import Replacement, Rewriter, Rules, constant, rule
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
    if a.rank != 2 or (b.value is None and not quantized_constant(rewriter, b)):
        return None
    if layer.attributes["transB"]:
        b = transposed_constant(rewriter, b, (1, 0))
    if layer.attributes["transA"]:
        a = rewriter.add("Transpose", a, perm=(1, 0))
    if (alpha := layer.attributes["alpha"]) != 1 and layer.output.exact:
        product = rewriter.add("Mul", rewriter.add("MatMul", a, b), float(alpha))
    else:
        product = rewriter.add("MatMul", a, _scaled(b, alpha))
    if c is None or layer.attributes["beta"] == 0:
        return product
    result = rewriter.add("Add", product, _scaled(c, layer.attributes["beta"]))
    if result.dims != product.dims:
        raise Unknown
    return result


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else constant(tensor.array * factor, tensor.dtype, tensor.name)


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


_LOWERING = Rules(_chain, _power, _batch_normalization, _gemm, _product_between_reshapes)
