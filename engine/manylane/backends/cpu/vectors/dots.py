"""Dot products of the values in each 32-bit lane, which are added to that lane of a total.

Those of x86 have a portable form too, so that any CPU can check the kernels of any width.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.core import types

from manylane.backends.cpu.vectors.arithmetic import fma
from manylane.backends.cpu.vectors.primitive import (
    I32,
    LANES,
    TARGET,
    Typed,
    VectorType,
    call,
    coerce,
    llvm_type,
    primitive,
    shuffle,
)

_BITS, _NEON = 32 * LANES, "llvm.aarch64.neon"
_INTS = ir.VectorType(I32, LANES)
_PAIRS = {
    128: ("sse4.2", "ssse3.pmadd.ub.sw.128"),
    256: ("avx2", "avx2.pmadd.ub.sw"),
    512: ("avx512bw", "avx512.pmaddubs.w.512"),
}[_BITS]
"""The instruction that multiplies bytes and adds them in pairs, after the feature that has it."""


class _Bfloat(ir.Type):  # type: ignore[misc]
    def __str__(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bfloat)

    def __hash__(self) -> int:
        return hash(_Bfloat)


@primitive
def dot_words(code: Any, a: Typed, b: Typed, total: Typed) -> Typed:
    """total + the two products in each lane, of vectors that hold int16 pairs."""
    feature, name = {
        128: ("sse4.2", "sse2.pmadd.wd"),
        256: ("avx2", "avx2.pmadd.wd"),
        512: ("avx512bw", "avx512.pmaddw.d.512"),
    }[_BITS]
    words = _as(code, a, types.int16), _as(code, b, types.int16)
    if TARGET.has(feature):
        products = call(code, f"llvm.x86.{name}", _INTS, *_irs(words))
        return Typed(total.type, code.add(total.ir, products))
    return _portable_dot(code, *words, total)


@primitive
def dot_bytes(code: Any, unsigned: Typed, signed: Typed, total: Typed) -> Typed:
    """total + the four products in each lane, of vectors that hold uint8 and int8 quads."""
    quads = _as(code, unsigned, types.uint8), _as(code, signed, types.int8)
    if TARGET.has("avx512vnni" if _BITS == 512 else "avxvnni"):
        name = f"llvm.x86.avx512.vpdpbusd.{_BITS}"
        return Typed(total.type, call(code, name, _INTS, total.ir, *_irs(quads)))
    if not TARGET.has(_PAIRS[0]):
        return _portable_dot(code, *quads, total)
    for bits in (0x7F, 0x80):  # Neither part of a byte can saturate its pair.
        part = code.and_(quads[0].ir, quads[0].ir.type([bits] * quads[0].type.lanes))
        total = dot_small_bytes(code, Typed(quads[0].type, part), signed, total)
    return total


@primitive
def dot_small_bytes(code: Any, unsigned: Typed, signed: Typed, total: Typed) -> Typed:
    """The same, where each pair is known not to saturate 16 bits."""
    if not TARGET.has(_PAIRS[0]):
        quads = _as(code, unsigned, types.uint8), _as(code, signed, types.int8)
        return _portable_dot(code, *quads, total)
    pairs = pair_sums(code, unsigned, signed)
    return dot_words(code, pairs, Typed(pairs.type, pairs.ir.type([1] * pairs.type.lanes)), total)


@primitive
def pair_sums(code: Any, unsigned: Typed, signed: Typed) -> Typed:
    """The products of uint8 and int8, added in pairs as int16, which they must not saturate."""
    quads = _as(code, unsigned, types.uint8), _as(code, signed, types.int8)
    words = VectorType(types.int16, _BITS // 16)
    if TARGET.has(_PAIRS[0]):
        return Typed(words, call(code, f"llvm.x86.{_PAIRS[1]}", llvm_type(words), *_irs(quads)))
    count = 2 * words.lanes
    products = code.mul(*(coerce(code, each, VectorType(types.int16, count)) for each in quads))
    halves = (shuffle(code, products, products, range(first, count, 2)) for first in (0, 1))
    return Typed(words, code.add(*halves))


@primitive
def quad_sums(code: Any, words: Typed) -> Typed:
    """Each four int16 as one int32. Neighbours must add up within 16 bits. Arm alone has it."""
    halves = [shuffle(code, words.ir, words.ir, range(at, at + 8)) for at in (0, 8)]
    pairs = call(code, f"{_NEON}.addp.v8i16", halves[0].type, *halves)
    return Typed(VectorType(types.int32), call(code, f"{_NEON}.saddlp.v4i32.v8i16", _INTS, pairs))


@primitive
def dot_bfloats(code: Any, a: Typed, b: Typed, total: Typed) -> Typed:
    """total + the two products in each lane, of int32 vectors that hold bfloat16 pairs."""
    floats, result = total.ir.type, total.ir
    if TARGET.has("avx512bf16"):
        pairs = [code.bitcast(each.ir, ir.VectorType(_Bfloat(), 2 * LANES)) for each in (a, b)]
        name = f"llvm.x86.avx512bf16.dpbf16ps.{_BITS}"
        return Typed(total.type, call(code, name, floats, result, *pairs))
    for widen, operand in ((code.and_, -1 << 16), (code.shl, 16)):
        x, y = (code.bitcast(widen(each.ir, _INTS([operand] * LANES)), floats) for each in (a, b))
        result = code.fadd(result, code.fmul(x, y))
    return Typed(total.type, result)


@primitive
def dot_signed_bytes(code: Any, a: Typed, b: Typed, total: Typed) -> Typed:
    """total + the four products in each lane, of vectors that hold int8 quads. Arm alone has it."""
    if TARGET.has("dotprod"):
        quads = _irs((_as(code, b, types.int8), _as(code, a, types.int8)))
        return Typed(total.type, call(code, f"{_NEON}.sdot.v4i32.v16i8", _INTS, total.ir, *quads))
    result, pairs = total.ir, _irs((_as(code, a, types.int16), _as(code, b, types.int16)))
    eight_bytes, words = (llvm_type(VectorType(each, 8)) for each in (types.int8, types.int16))
    for first in (0, 1):  # Two products may pass 16 bits, so each pair is widened as it is added.
        halves = [code.bitcast(shuffle(code, x, x, range(first, 8, 2)), eight_bytes) for x in pairs]
        products = call(code, f"{_NEON}.smull.v8i16", words, *halves)
        result = code.add(result, call(code, f"{_NEON}.saddlp.v4i32.v8i16", _INTS, products))
    return Typed(total.type, result)


@primitive
def square_of_bytes(code: Any, rows: Typed, columns: Typed, total: Typed) -> Typed:
    """total + the 2 by 2 product of two rows and two columns, each of which is eight int8."""
    operands = _irs((_as(code, rows, types.int8), _as(code, columns, types.int8)))
    return Typed(total.type, call(code, f"{_NEON}.smmla.v4i32.v16i8", _INTS, total.ir, *operands))


@primitive
def square_of_bfloats(code: Any, rows: Typed, columns: Typed, total: Typed) -> Typed:
    """The same, of four bfloat16 each."""
    operands = [code.bitcast(each.ir, ir.VectorType(_Bfloat(), 8)) for each in (rows, columns)]
    return Typed(total.type, call(code, f"{_NEON}.bfmmla", total.ir.type, total.ir, *operands))


def _as(code: Any, vector: Typed, element: Any) -> Typed:
    kind = VectorType(element, _BITS // element.bitwidth)
    return Typed(kind, code.bitcast(vector.ir, llvm_type(kind)))


def _irs(vectors: tuple[Typed, ...]) -> list[Any]:
    return [vector.ir for vector in vectors]


def _portable_dot(code: Any, a: Typed, b: Typed, total: Typed) -> Typed:
    count = a.type.lanes
    products = code.mul(*(coerce(code, each, VectorType(types.int32, count)) for each in (a, b)))
    sums = _INTS(None)
    for first in range(group := count // LANES):
        sums = code.add(sums, shuffle(code, products, products, range(first, count, group)))
    return Typed(total.type, code.add(total.ir, sums))


DOTS = {each.__name__: each for each in (dot_bfloats, dot_bytes, dot_small_bytes, dot_words)}
DOTS |= {each.__name__: each for each in (dot_signed_bytes, square_of_bfloats, square_of_bytes)}
DOTS["dot_floats"] = fma
