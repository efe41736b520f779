"""Loads and stores that run past the end of a short run whenever that is harmless.

`room` counts the elements that may be touched from the pointer on. A kernel that writes in
ascending order gives the room up to the end of its item's output, since it overwrites the excess
later. Only the very last vector then pays for being partial, and it may be of any type and width.
"""

from __future__ import annotations

from typing import Any

from numba.core import cgutils, types

from manylane.backends.cpu.vectors.arithmetic import clamp
from manylane.backends.cpu.vectors.memory import copy_bytes
from manylane.backends.cpu.vectors.narrowing import nearest_int, saturate
from manylane.backends.cpu.vectors.primitive import (
    WORD,
    Typed,
    VectorType,
    coerce,
    is_float,
    llvm_type,
    primitive,
)


@primitive
def spread(code: Any, scalar: Typed, lanes: Typed) -> Typed:
    """The scalar in each of a constant number of `lanes`."""
    kind = VectorType(scalar.type, lanes.type.literal_value)
    return Typed(kind, coerce(code, scalar, kind))


@primitive
def lanes_of(code: Any, vector: Typed) -> Typed:
    return Typed(types.int64, WORD(vector.type.lanes))


@primitive
def load_like(code: Any, pointer: Typed, like: Typed, room: Typed | None = None) -> Typed:
    """A vector as wide as `like`, converted to its type. Lanes beyond the room are zero."""
    kind = VectorType(pointer.type.element, like.type.lanes)
    place = code.bitcast(pointer.ir, llvm_type(kind).as_pointer())
    if room is None:
        return Typed(like.type, coerce(code, Typed(kind, code.load(place, align=1)), like.type))
    result, spare = (cgutils.alloca_once(code, llvm_type(kind)) for _ in range(2))
    with _if_room(code, room, kind) as (whole, part):
        with whole:
            code.store(code.load(place, align=1), result)
        with part:
            code.store(llvm_type(kind)(None), spare)
            _copy(code, spare, place, room, kind)
            code.store(code.load(spare), result)
    return Typed(like.type, coerce(code, Typed(kind, code.load(result)), like.type))


@primitive
def store_within(code: Any, pointer: Typed, value: Typed, room: Typed) -> None:
    kind = VectorType(pointer.type.element, value.type.lanes)
    vector, spare = coerce(code, value, kind), cgutils.alloca_once(code, llvm_type(kind))
    place = code.bitcast(pointer.ir, vector.type.as_pointer())
    with _if_room(code, room, kind) as (whole, part):
        with whole:
            code.store(vector, place, align=1)
        with part:
            code.store(vector, spare)
            _copy(code, place, spare, room, kind)


@primitive
def rounded_for(code: Any, pointer: Typed, value: Typed, low: Typed, high: Typed) -> Typed:
    """For a pointer to bytes, the nearest integers from `low` to `high`; otherwise `value` itself.

    The values must be below 2**31.
    """
    if is_float(pointer.type.element):
        return value
    element = Typed(types.NumberClass(pointer.type.element), None)
    return clamp(code, saturate(code, nearest_int(code, value), element), low, high)


def _if_room(code: Any, room: Typed, kind: VectorType) -> Any:
    fits = code.icmp_signed(">=", coerce(code, room, types.int64), WORD(kind.lanes))
    return code.if_else(fits, likely=True)


def _copy(code: Any, target: Any, source: Any, count: Typed, kind: VectorType) -> None:
    size = code.mul(coerce(code, count, types.int64), WORD(kind.element.bitwidth // 8))
    copy_bytes(code, Typed(None, target), Typed(None, source), Typed(types.int64, size))
