"""The types for which each formula is compiled."""

from __future__ import annotations

from collections.abc import Iterator

FLOATS = ("float32", "float64")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
NUMBERS = (*FLOATS, *INTEGERS)
QUANTIZED = ("int8", "uint8", "int16", "uint16", "int32")
_SINGLE, _ALL = ("float32",), (*NUMBERS, "bool")

# The types that T stands for, the operands, the result, and the formulas.
_TABLE = [
    (_SINGLE, "T", "T", "Cos Erf Exp Expm1 Gelu GeluTanh HardSwish Log Log1p Mish Sigmoid Sin"),
    (_SINGLE, "T", "T", "Softplus Softsign Tanh"),
    (_SINGLE, "T T", "T", "Celu Elu Swish ThresholdedRelu"),
    (_SINGLE, "T T T", "T", "HardSigmoid Selu Shrink"),
    (_SINGLE, "float16", "T", "FromHalf"),
    (_SINGLE, "T", "float16", "ToHalf"),
    (FLOATS, "T", "T", "Acos Acosh Asin Asinh Atan Atanh Cosh Sinh Tan"),
    (FLOATS, "T", "T", "Ceil Floor Reciprocal Round Sqrt"),
    (FLOATS, "T", "bool", "IsNaN"),
    (FLOATS, "T T T", "bool", "IsInf"),
    ((*FLOATS, "int64"), "T T", "T", "Pow"),
    (NUMBERS, "T", "T", "Abs Neg Relu Sign"),
    (NUMBERS, "T T", "T", "Add Div LeakyRelu Max Min Mod Mul Remainder Sub"),
    (NUMBERS, "T T T", "T", "Clip"),
    (INTEGERS, "T", "T", "BitwiseNot"),
    (INTEGERS, "T T", "T", "BitwiseAnd BitwiseOr BitwiseXor ShiftLEFT ShiftRIGHT"),
    (("bool",), "T", "T", "Not"),
    (("bool",), "T T", "T", "And Or Xor"),
    (_ALL, "T T", "bool", "Equal Greater GreaterOrEqual Less LessOrEqual"),
    (_ALL, "bool T T", "T", "Where"),
    ((*_ALL, "float16"), "T", "T", "Identity"),
    ((*QUANTIZED, "float32"), "T float32 float32", "float32", "DequantizeLinear"),
    (QUANTIZED[:-1], "float32 float32 float32", "T", "QuantizeLinear"),
    (QUANTIZED[-1:], "float32 float32 float64", "T", "QuantizeLinear"),
    *[([each for each in _ALL if each != to], "T", to, "Cast") for to in _ALL],
]


def signatures() -> Iterator[tuple[str, str, str]]:
    """Each formula with the types of its operands, which have spaces between, and of its result."""
    for types, operands, result, formulas in _TABLE:
        for each in types:
            for formula in formulas.split():
                yield formula, operands.replace("T", each), result.replace("T", each)
