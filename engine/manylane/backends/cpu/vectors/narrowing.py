"""From float32 to the narrow types that quantized and bfloat16 kernels store."""

from __future__ import annotations

from typing import Any

from numba.core import types

from manylane.backends.cpu.vectors.arithmetic import maximum, minimum, round_even
from manylane.backends.cpu.vectors.primitive import (
    TARGET,
    Typed,
    VectorType,
    call,
    coerce,
    llvm_type,
    primitive,
    shuffle,
    suffix,
)


@primitive
def nearest_int(code: Any, x: Typed) -> Typed:
    """Rounds to int32, halves to even. What is out of range gives any value."""
    kind = VectorType(types.int32, x.type.lanes)
    if TARGET.is_neon:  # Both together are one `fcvtns`.
        name = f"llvm.fptosi.sat.{suffix(kind)}.{suffix(x.type)}"
        return Typed(kind, call(code, name, llvm_type(kind), round_even(code, x).ir))
    name = f"llvm.lrint.{suffix(kind)}.{suffix(x.type)}"
    return Typed(kind, call(code, name, llvm_type(kind), x.ir))


@primitive
def join(code: Any, a: Typed, b: Typed) -> Typed:
    """One vector of twice the lanes."""
    lanes = 2 * a.type.lanes
    return Typed(VectorType(a.type.element, lanes), shuffle(code, a.ir, b.ir, range(lanes)))


@primitive
def saturate(code: Any, x: Typed, dtype: Typed) -> Typed:
    """Signed integers as a narrower `dtype`, clamped to its range: one instruction."""
    element = dtype.type.instance_type
    low, high = (
        Typed(types.int64, llvm_type(types.int64)(v)) for v in (element.minval, element.maxval)
    )
    kind = VectorType(element, x.type.lanes)
    return Typed(kind, coerce(code, minimum(code, maximum(code, x, low), high), kind))
