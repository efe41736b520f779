"""Looking at lanes one by one: masks as bits, folds, and the C library's functions."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.core import types

from manylane.backends.cpu.vectors.primitive import (
    I32,
    LANES,
    WORD,
    Typed,
    call,
    inline,
    primitive,
    shuffle,
    suffix,
)


@primitive
def mask_bits(code: Any, mask: Typed) -> Typed:
    """A number with a bit for each lane, which is zero if none is true."""
    bits = code.bitcast(mask.ir, ir.IntType(mask.type.lanes))
    return Typed(types.int64, code.zext(bits, WORD))


@primitive
def lowest_bit(code: Any, bits: Typed) -> Typed:
    """The position of the lowest bit that is set. There must be one."""
    return Typed(types.int64, code.cttz(bits.ir, ir.IntType(1)(1)))


@primitive
def highest_bit(code: Any, bits: Typed) -> Typed:
    """The position of the highest bit that is set. There must be one."""
    return Typed(types.int64, code.sub(WORD(63), code.ctlz(bits.ir, ir.IntType(1)(1))))


@primitive
def least(code: Any, x: Typed) -> Typed:
    """The least lane of an unsigned vector. For uint16, x86 has an instruction that finds it."""
    name = f"llvm.vector.reduce.umin.{suffix(x.type)}"
    return Typed(x.type.element, call(code, name, x.ir.type.element, x.ir))


def across_lanes(combine: Any) -> Any:
    """Makes `fold(x)`, which combines the lanes of a vector, always in the same order."""

    def fold(x: Any) -> Any:
        if LANES > 8:
            x = combine(x, _swapped(x, 8))
        if LANES > 4:
            x = combine(x, _swapped(x, 4))
        x = combine(x, _swapped(x, 2))
        return _first_lane(combine(x, _swapped(x, 1)))

    return inline(fold)


@primitive
def _swapped(code: Any, x: Typed, distance: Typed) -> Typed:
    partners = [lane ^ distance.type.literal_value for lane in range(x.type.lanes)]
    return Typed(x.type, shuffle(code, x.ir, x.ir, partners))


@primitive
def _first_lane(code: Any, x: Typed) -> Typed:
    return Typed(x.type.element, code.extract_element(x.ir, I32(0)))


def from_libm(name: str) -> Any:
    """The function of that name for vectors of float32 or float64: exact, and slow."""

    def emit(code: Any, first: Typed, *others: Typed) -> Typed:
        symbol, result = f"{name}f" if first.type.element.bitwidth == 32 else name, first.ir
        for lane in map(I32, range(first.type.lanes)):
            arguments = [code.extract_element(each.ir, lane) for each in (first, *others)]
            value = call(code, symbol, arguments[0].type, *arguments)
            result = code.insert_element(result, value, lane)
        return Typed(first.type, result)

    return primitive(emit)
