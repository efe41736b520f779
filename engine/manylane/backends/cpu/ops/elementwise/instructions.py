"""Which elementwise layers a chain can compute, and the instructions for each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from manylane.backends.cpu.ops.elementwise.chain import HALF, Chain, Value, constant
from manylane.backends.cpu.ops.elementwise.signatures import FLOATS, INTEGERS, QUANTIZED
from manylane.backends.cpu.workload import FLOAT
from manylane.graph import Layer

QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")

_BOOL, _INT64 = np.dtype(bool), np.dtype(np.int64)
_SINGLES = {"float16", "float32"}
_FLOATS, _INTEGERS, _QUANTIZED = {*_SINGLES, *FLOATS}, {*INTEGERS}, {*QUANTIZED}
_ALL = {*_FLOATS, *_INTEGERS, "bool"}
_MOST_INPUTS = 64

_PREDICATES = "Equal Greater GreaterOrEqual Less LessOrEqual IsInf IsNaN"
_OPS_BY_TYPES = [
    (_SINGLES, "Celu Cos Elu Erf Exp Expm1 Gelu HardSigmoid HardSwish LeakyRelu Log Log1p Mish"),
    (_SINGLES, "Selu Shrink Sigmoid Sin Softplus Softsign Swish Tanh ThresholdedRelu"),
    (_SINGLES, "GeGLU SwiGLU"),
    (_FLOATS, "Acos Acosh Asin Asinh Atan Atanh Cosh Sinh Tan"),
    (_FLOATS, "Ceil Floor IsInf IsNaN Mean Reciprocal Round Sqrt"),
    (_FLOATS | _INTEGERS, "Abs Add Clip Div Max Min Mod Mul Neg Pow PRelu Relu Sign Sub Sum"),
    (_INTEGERS, "BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor"),
    ({"bool"}, "And Not Or Xor"),
    (_ALL, "Cast Equal Greater GreaterOrEqual Less LessOrEqual Where"),
    (_QUANTIZED | _SINGLES, " ".join(QUANTIZERS)),
]
TYPES = {op: types for types, ops in _OPS_BY_TYPES for op in ops.split()}

_ATTRIBUTE_OPERANDS = {
    **dict.fromkeys(("Celu", "Elu", "LeakyRelu", "Swish", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "IsInf": ("detect_negative", "detect_positive"),
    "Selu": ("alpha", "gamma"),
    "Shrink": ("bias", "lambd"),
}


def is_elementwise(layer: Layer) -> bool:
    types = TYPES.get(layer.op)
    if not types or len(layer.inputs) > _MOST_INPUTS:
        return False
    source, target = layer.operand(0).dtype, layer.output.dtype
    if target.name not in _ALL or any(each.dtype.name not in types for each in layer.operands):
        return False
    if layer.op in QUANTIZERS:
        stored = target if layer.op == "QuantizeLinear" else source
        precision = layer.attributes.get("precision")
        single = layer.operand(1).dtype == FLOAT and (precision is None or precision == FLOAT)
        return single and stored.name in _QUANTIZED and not layer.attributes["block_size"]
    return source != np.float64 or target != HALF  # by way of float32, it would round twice


def translate(chain: Chain, layer: Layer, operands: Sequence[Value | None]) -> Value:
    """Adds a layer's instructions. float16 is computed in float32, as the reference does."""
    wide: list[Any] = [chain.cast(x, FLOAT) if x and x.dtype == HALF else x for x in operands]
    if layer.op in _PREDICATES.split():  # to NumPy, any byte but zero is the same True
        wide = [chain.apply("Not", chain.apply("Not", x)) if x.dtype == _BOOL else x for x in wide]
    if special := _SPECIAL.get(layer.op):
        result = special(chain, layer, *wide)
    else:
        names = _ATTRIBUTE_OPERANDS.get(layer.op, ())
        wide += [constant(layer.attributes[name], wide[0].dtype) for name in names]
        result = chain.apply(layer.op, *wide, to=_BOOL if layer.op in _PREDICATES.split() else None)
    return chain.cast(result, layer.output.dtype)


def _fold(operation: str) -> Callable[..., Value]:
    return lambda chain, _, *xs: functools.reduce(functools.partial(chain.apply, operation), xs)


def _mean(chain: Chain, layer: Layer, *xs: Value) -> Value:
    return chain.apply("Div", _fold("Add")(chain, layer, *xs), constant(len(xs), xs[0].dtype))


def _clip(
    chain: Chain, _: Layer, x: Value, low: Value | None = None, high: Value | None = None
) -> Value:
    if (
        low
        and high
        and all(b.constant is not None and b.constant == b.constant for b in (low, high))
    ):
        return chain.apply("Clip", x, low, high)
    x = chain.apply("Max", x, low) if low else x
    return chain.apply("Min", x, high) if high else x


def _power(chain: Chain, _: Layer, base: Value, exponent: Value) -> Value:
    fixed = None if exponent.constant is None else exponent.constant.item()
    if base.dtype.kind == "f" and fixed in (1, 2, 3, 4):
        return functools.reduce(functools.partial(chain.apply, "Mul"), [base] * int(fixed))
    if base.dtype.kind == "f" and fixed in (0.5, -1):
        return chain.apply("Sqrt" if fixed > 0 else "Reciprocal", base)
    integers = base.dtype.kind != "f" and exponent.dtype.kind != "f"
    common = _INT64 if integers else np.result_type(base.dtype, exponent.dtype)
    return chain.apply("Pow", chain.cast(base, common), chain.cast(exponent, common))


def _gelu(chain: Chain, layer: Layer, x: Value) -> Value:
    return chain.apply("GeluTanh" if layer.attributes["approximate"] == "tanh" else "Gelu", x)


def _swiglu(chain: Chain, layer: Layer, gate: Value, x: Value) -> Value:
    return chain.apply("Mul", chain.apply("Swish", gate, constant(layer.attributes["alpha"])), x)


def _quantize(
    chain: Chain, layer: Layer, x: Value, scale: Value, zero: Value | None = None
) -> Value:
    to = layer.output.dtype
    exact = FLOAT if to.itemsize < 4 else np.dtype(np.float64)
    offset = chain.cast(zero or constant(0), exact)
    return chain.apply("QuantizeLinear", chain.cast(x, FLOAT), scale, offset, to=to)


def _dequantize(chain: Chain, _: Layer, x: Value, scale: Value, zero: Value | None = None) -> Value:
    return chain.apply("DequantizeLinear", x, scale, chain.cast(zero or constant(0), FLOAT))


_SPECIAL: dict[str, Callable[..., Value]] = {
    "BitShift": lambda chain, layer, *xs: chain.apply(f"Shift{layer.attributes['direction']}", *xs),
    "Cast": lambda chain, layer, x: x,
    "Clip": _clip,
    "DequantizeLinear": _dequantize,
    "GeGLU": lambda chain, layer, gate, x: chain.apply("Mul", _gelu(chain, layer, gate), x),
    "Gelu": _gelu,
    "Max": _fold("Max"),
    "Mean": _mean,
    "Min": _fold("Min"),
    "Mod": lambda chain, layer, *xs: chain.apply(
        "Remainder" if layer.attributes["fmod"] else "Mod", *xs
    ),
    "Pow": _power,
    "PRelu": lambda chain, layer, *xs: chain.apply("LeakyRelu", *xs),
    "QuantizeLinear": _quantize,
    "Sum": _fold("Add"),
    "SwiGLU": _swiglu,
}
