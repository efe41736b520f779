"""The instructions of elementwise chains. Each runs over one block of at least STEP elements.

The last step overlaps the one before it, so a result never shares a register with an operand.
"""

from typing import Any

import numpy as np

from manylane.backends.cpu.ops.elementwise.kernels.formulas import formula
from manylane.backends.cpu.ops.elementwise.records import (
    MASK,
    OPERANDS,
    PLACE,
    REGISTER_WORDS,
    RESULT,
    STEP,
)
from manylane.backends.cpu.vectors import (
    LANES,
    Vector,
    convert,
    inline,
    load,
    maximum,
    minimum,
    reinterpret,
    store,
    typed,
)
from manylane.backends.cpu.vectors.entry import Entry, routine

_ROUNDER = 1.5 * 2**23
"""Adding it rounds to the nearest even integer, and leaves that in the lowest bits."""


def _stored(dtype: str) -> Any:
    return getattr(np, {"bool": "uint8", "float16": "uint16"}.get(dtype, dtype))


@inline
def _register(instruction: int, registers: int, field: int, element: Any) -> tuple[Any, int]:
    words = typed(registers, np.int64) + typed(instruction, np.int64)[field] * REGISTER_WORDS
    return typed(words[PLACE], element), words[MASK]


@inline
def _read(register: tuple[Any, int], at: int, part: int) -> Vector:
    return load(register[0] + ((at & register[1]) + part))


def apply(operation: str, operands: str, result: str) -> Entry:
    """One formula. `operands` names one to three types, with spaces between."""
    types = operands.split()
    function, arity, target = formula(operation, types[0], result), len(types), _stored(result)
    first, second, third = map(_stored, (types * 3)[:3])
    spread = [
        lambda a, b, c: function(a),
        lambda a, b, c: function(a, b),
        lambda a, b, c: function(a, b, c),
    ]
    compute = inline(spread[arity - 1])

    @routine
    def apply(instruction: int, registers: int, count: int, _: int) -> int:
        y = _register(instruction, registers, RESULT, target)[0]
        a = _register(instruction, registers, OPERANDS, first)
        b = _register(instruction, registers, OPERANDS + 1 % arity, second)
        c = _register(instruction, registers, OPERANDS + 2 % arity, third)
        for start in range(0, count, STEP):
            at = min(start, count - STEP)
            for part in range(0, STEP, LANES):
                value = compute(_read(a, at, part), _read(b, at, part), _read(c, at, part))
                store(y + (at + part), value)
        return 0

    return apply


@inline
def _constant(instruction: int, registers: int, operand: int) -> Vector:
    return load(_register(instruction, registers, OPERANDS + operand, np.float32)[0])


def requantize(operation: str, operands: str, result: str) -> Entry:
    """Dequantizes, combines and quantizes 8-bit values in registers, rounding as each step would.

    It reads the result's scale, the least and the greatest quotient and the zero point, then the
    values, scale and zero point of each of the two `operands`.
    """
    types = operands.split()
    first, second, target = _stored(types[0]), _stored(types[1]), _stored(result)
    dequantize = formula("DequantizeLinear", types[0], "float32")
    combine = formula(operation, "float32", "float32")

    @routine
    def requantize(instruction: int, registers: int, count: int, _: int) -> int:
        code = instruction, registers
        y = _register(*code, RESULT, target)[0]
        a, b = _register(*code, OPERANDS + 4, first), _register(*code, OPERANDS + 7, second)
        scale, low, high = _constant(*code, 0), _constant(*code, 1), _constant(*code, 2)
        zero = convert(_constant(*code, 3), np.int32)
        a_scale, a_zero = _constant(*code, 5), _constant(*code, 6)
        b_scale, b_zero = _constant(*code, 8), _constant(*code, 9)
        for start in range(0, count, STEP):
            at = min(start, count - STEP)
            for part in range(0, STEP, LANES):
                real = combine(
                    dequantize(_read(a, at, part), a_scale, a_zero),
                    dequantize(_read(b, at, part), b_scale, b_zero),
                )
                level = minimum(maximum(real / scale, low), high) + _ROUNDER
                store(y + (at + part), reinterpret(level, np.int32) + zero)
        return 0

    return requantize
