"""Arithmetic on vectors, lane by lane.

Python's operators work on vectors. A scalar beside a vector takes the vector's type, so
`x * 0.5` stays in float32. Comparisons give masks. Nothing is reassociated or fused unasked.
"""

from __future__ import annotations

import operator
from typing import Any

from numba.core import types

from manylane.backends.cpu.vectors.primitive import (
    I32,
    LANES,
    TARGET,
    Typed,
    VectorType,
    call,
    coerce,
    element_of,
    is_float,
    is_signed,
    llvm_type,
    overloads,
    primitive,
    shuffle,
    suffix,
)

_PAIRS = [(VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)]


def _unify(code: Any, *operands: Typed) -> tuple[Any, list[Any]]:
    kinds = {operand.type for operand in operands if isinstance(operand.type, VectorType)}
    if len(kinds) != 1:
        raise TypeError(f"expected vectors of one type, got {[each.type for each in operands]}")
    kind = kinds.pop()
    return kind, [coerce(code, operand, kind) for operand in operands]


def _binary(name: str, for_floats: str, for_signed: str, for_unsigned: str = "") -> None:
    @overloads(getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__"), on=_PAIRS)
    def emit(code: Any, a: Typed, b: Typed) -> Typed:
        kind, values = _unify(code, a, b)
        for_integers = for_signed if is_signed(kind) else for_unsigned or for_signed
        return Typed(kind, getattr(code, for_floats if is_float(kind) else for_integers)(*values))


_binary("add", "fadd", "add")
_binary("sub", "fsub", "sub")
_binary("mul", "fmul", "mul")
_binary("truediv", "fdiv", "sdiv", "udiv")  # integers: truncates, and traps on zero
_binary("and", "", "and_")
_binary("or", "", "or_")
_binary("xor", "", "xor")
_binary("lshift", "", "shl")
_binary("rshift", "", "ashr", "lshr")


def _compare(code: Any, sign: str, a: Typed, b: Typed) -> Typed:
    kind, values = _unify(code, a, b)
    if is_float(kind):
        compare = code.fcmp_unordered if sign == "!=" else code.fcmp_ordered
    else:
        compare = code.icmp_signed if is_signed(kind) else code.icmp_unsigned
    return Typed(VectorType(types.boolean, kind.lanes), compare(sign, *values))


def _comparison(name: str, sign: str) -> None:
    overloads(getattr(operator, name), on=_PAIRS)(lambda code, a, b: _compare(code, sign, a, b))


for _name, _sign in dict(lt="<", le="<=", gt=">", ge=">=", eq="==", ne="!=").items():  # noqa: C408
    _comparison(_name, _sign)


@overloads(operator.neg, on=[(VectorType,)])
def _negate(code: Any, x: Typed) -> Typed:
    return Typed(x.type, code.fneg(x.ir) if is_float(x.type) else code.neg(x.ir))


@overloads(operator.invert, on=[(VectorType,)])
def _invert(code: Any, x: Typed) -> Typed:
    return Typed(x.type, code.not_(x.ir))


def _intrinsic(name: str) -> Any:
    def emit(code: Any, *operands: Typed) -> Typed:
        kind, values = _unify(code, *operands)
        return Typed(kind, call(code, f"llvm.{name}.{suffix(kind)}", llvm_type(kind), *values))

    return primitive(emit)


fma = _intrinsic("fmuladd")  # a * b + c
magnitude = _intrinsic("fabs")
with_sign = _intrinsic("copysign")
sqrt = _intrinsic("sqrt")
floor = _intrinsic("floor")
ceil = _intrinsic("ceil")
round_even = _intrinsic("roundeven")
_greater_or_nan, _lesser_or_nan = _intrinsic("maximum"), _intrinsic("minimum")


@primitive
def splat(code: Any, scalar: Typed) -> Typed:
    """The scalar in every lane, in its own type: write `splat(np.float32(0))`."""
    kind = VectorType(element_of(scalar.type))
    return Typed(kind, coerce(code, scalar, kind))


@primitive
def convert(code: Any, x: Typed, dtype: Typed) -> Typed:
    """Each lane as a `dtype`, by C's rules: floats truncate and integers wrap."""
    kind = VectorType(dtype.type.instance_type, x.type.lanes)
    return Typed(kind, coerce(code, x, kind))


@primitive
def reinterpret(code: Any, x: Typed, dtype: Typed) -> Typed:
    """The same bits as a vector of `dtype`."""
    element = dtype.type.instance_type
    kind = VectorType(element, x.type.lanes * x.type.element.bitwidth // element.bitwidth)
    return Typed(kind, code.bitcast(x.ir, llvm_type(kind)))


def _select(code: Any, mask: Typed, a: Typed, b: Typed) -> Typed:
    kind, values = _unify(code, a, b)
    return Typed(kind, code.select(mask.ir, *values))


where = primitive(_select)


@primitive
def maximum(code: Any, a: Typed, b: Typed) -> Typed:
    """Gives `b` where either is NaN, which makes it one instruction on x86."""
    return _select(code, _compare(code, ">", a, b), a, b)


@primitive
def minimum(code: Any, a: Typed, b: Typed) -> Typed:
    """Gives `b` where either is NaN, which makes it one instruction on x86."""
    return _select(code, _compare(code, "<", a, b), a, b)


@primitive
def clamp(code: Any, x: Typed, low: Typed, high: Typed) -> Typed:
    """A NaN stays a NaN."""
    if TARGET.is_neon and is_float(x.type):
        return _lesser_or_nan(code, high, _greater_or_nan(code, low, x))
    return minimum(code, high, maximum(code, low, x))


def _reduction(combine: Any) -> Any:
    def emit(code: Any, x: Typed) -> Typed:
        """Folds the halves together until one lane is left, so the order is fixed."""
        while (half := x.type.lanes // 2) > 0:
            kind = VectorType(x.type.element, half)
            low, high = (shuffle(code, x.ir, x.ir, range(at, at + half)) for at in (0, half))
            x = combine(code, Typed(kind, low), Typed(kind, high))
        return Typed(x.type.element, code.extract_element(x.ir, I32(0)))

    return primitive(emit)


def _add(code: Any, a: Typed, b: Typed) -> Typed:
    return Typed(a.type, (code.fadd if is_float(a.type) else code.add)(a.ir, b.ir))


reduce_sum = _reduction(_add)
reduce_max = _reduction(maximum)
reduce_min = _reduction(minimum)
reduce_any = _reduction(lambda code, a, b: Typed(a.type, code.or_(a.ir, b.ir)))


@primitive
def transpose(code: Any, square: Typed) -> None:
    """Transposes LANES vectors in place, within a `local`."""
    places = [code.gep(square.ir, [I32(row)]) for row in range(LANES)]
    rows = [code.load(place) for place in places]
    # Rows are zipped within groups of four lanes first, then whole groups are swapped, because
    # x86 shuffles within 128 bits are the cheap ones.
    groups = range(0, LANES, 4)
    for _ in range(2):
        zipped = []
        for first in groups:
            for row in (first, first + 1):
                for half in (0, 2):
                    lanes = [
                        g + half + i + side for g in groups for i in (0, 1) for side in (0, LANES)
                    ]
                    zipped.append(shuffle(code, rows[row], rows[row + 2], lanes))
        rows = zipped
    distance = 4
    while distance < LANES:
        low = [i + LANES - distance if i & distance else i for i in range(LANES)]
        high = [i + distance for i in low]
        for row in range(LANES):
            if not row & distance:
                pair = rows[row], rows[row + distance]
                rows[row], rows[row + distance] = (shuffle(code, *pair, m) for m in (low, high))
        distance *= 2
    for place, vector in zip(places, rows, strict=True):
        code.store(vector, place)
