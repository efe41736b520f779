"""Pointers, and vectors to and from memory.

`pointer + n` moves by elements, and `pointer[i]` reads or writes one. Nothing is aligned, and
nothing is checked.
"""

from __future__ import annotations

import operator
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from manylane.backends.cpu.vectors.primitive import (
    BYTE,
    I32,
    LANES,
    WORD,
    PointerType,
    Typed,
    VectorType,
    call,
    coerce,
    llvm_type,
    overloads,
    primitive,
    suffix,
)

_INDEXED = [(PointerType, types.Integer)]


@overloads(operator.add, operator.iadd, on=_INDEXED)
def _advance(code: Any, pointer: Typed, count: Typed) -> Typed:
    return Typed(pointer.type, _at(code, pointer, count))


@overloads(operator.sub, operator.isub, on=_INDEXED)
def _retreat(code: Any, pointer: Typed, count: Typed) -> Typed:
    return Typed(pointer.type, code.gep(pointer.ir, [code.neg(coerce(code, count, types.int64))]))


@overloads(operator.getitem, on=_INDEXED)
def _read(code: Any, pointer: Typed, index: Typed) -> Typed:
    return Typed(pointer.type.element, code.load(_at(code, pointer, index), align=1))


@overloads(operator.setitem, on=[(PointerType, types.Integer, types.Any)])
def _write(code: Any, pointer: Typed, index: Typed, value: Typed) -> None:
    code.store(coerce(code, value, pointer.type.element), _at(code, pointer, index), align=1)


@primitive
def typed(code: Any, place: Typed, dtype: Typed) -> Typed:
    """A pointer or an address as a pointer to `dtype`, such as `np.int8`."""
    kind = PointerType(dtype.type.instance_type)
    convert = code.bitcast if isinstance(place.type, PointerType) else code.inttoptr
    return Typed(kind, convert(place.ir, llvm_type(kind)))


@primitive
def address(code: Any, pointer: Typed) -> Typed:
    """The pointer as a number: zero for an operand that was left out."""
    return Typed(types.int64, code.ptrtoint(pointer.ir, WORD))


@primitive
def local(code: Any, like: Typed, count: Typed) -> Typed:
    """Room for a constant `count` of values of the type of `like`, not initialised.

    If every index is a constant once loops are unrolled, they live in registers.
    """
    kind = PointerType(types.unliteral(like.type))
    room = cgutils.alloca_once(code, ir.ArrayType(like.ir.type, count.type.literal_value))
    room.align = 64
    return Typed(kind, code.bitcast(room, llvm_type(kind)))


@primitive
def load(code: Any, pointer: Typed, count: Typed | None = None) -> Typed:
    """LANES elements. With a `count` below that, the other lanes are zero and are not read."""
    kind = VectorType(pointer.type.element)
    vector = llvm_type(kind)
    place = code.bitcast(pointer.ir, vector.as_pointer())
    if count is None:
        return Typed(kind, code.load(place, align=1))
    result = cgutils.alloca_once(code, vector)
    with code.if_else(_is_whole(code, count), likely=True) as (whole, part):
        with whole:
            code.store(code.load(place, align=1), result)
        with part:
            name, zeros = f"llvm.masked.load.{suffix(kind)}.p0", ir.Constant(vector, None)
            code.store(call(code, name, vector, place, I32(1), _mask(code, count), zeros), result)
    return Typed(kind, code.load(result))


@primitive
def store(code: Any, pointer: Typed, value: Typed, count: Typed | None = None) -> None:
    """Writes a vector, converted to the pointer's type, or only its first `count` lanes."""
    kind = VectorType(pointer.type.element, getattr(value.type, "lanes", LANES))
    vector = coerce(code, value, kind)
    place = code.bitcast(pointer.ir, vector.type.as_pointer())
    if count is None:
        code.store(vector, place, align=1)
        return
    with code.if_else(_is_whole(code, count), likely=True) as (whole, part):
        with whole:
            code.store(vector, place, align=1)
        with part:
            name = f"llvm.masked.store.{suffix(kind)}.p0"
            call(code, name, ir.VoidType(), vector, place, I32(1), _mask(code, count))


@primitive
def load_lanes(code: Any, pointer: Typed, lanes: Typed) -> Typed:
    """A vector of a constant number of `lanes`, for elements narrower or wider than float32."""
    kind = VectorType(pointer.type.element, lanes.type.literal_value)
    return Typed(kind, code.load(code.bitcast(pointer.ir, llvm_type(kind).as_pointer()), align=1))


@primitive
def first_lanes(code: Any, count: Typed) -> Typed:
    """A mask that is true in the first `count` lanes."""
    return Typed(VectorType(types.boolean), _mask(code, count))


@primitive
def prefetch(code: Any, pointer: Typed) -> None:
    """Asks for a cache line. Any address is safe."""
    place = code.bitcast(pointer.ir, BYTE.as_pointer())
    call(code, "llvm.prefetch.p0", ir.VoidType(), place, I32(0), I32(2), I32(1))


@primitive
def copy_bytes(code: Any, target: Typed, source: Typed, count: Typed) -> None:
    """The C library's `memcpy`: best for long runs, and a plain move for a constant `count`."""
    places = [code.bitcast(pointer.ir, BYTE.as_pointer()) for pointer in (target, source)]
    size = coerce(code, count, types.int64)
    call(code, "llvm.memcpy.p0.p0.i64", ir.VoidType(), *places, size, ir.IntType(1)(0))


def _at(code: Any, pointer: Typed, index: Typed) -> Any:
    return code.gep(pointer.ir, [coerce(code, index, types.int64)])


def _is_whole(code: Any, count: Typed) -> Any:
    return code.icmp_signed(">=", coerce(code, count, types.int64), WORD(LANES))


def _mask(code: Any, count: Typed) -> Any:
    lanes = ir.Constant(ir.VectorType(I32, LANES), list(range(LANES)))
    return code.icmp_signed("<", lanes, coerce(code, count, VectorType(types.int32)))
