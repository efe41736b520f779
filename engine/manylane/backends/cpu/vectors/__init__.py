"""The vector layer: all that a kernel is written with, and the only place that builds LLVM IR.

A vector has `LANES` elements whatever their type, which is 16, 8 or 4 by the target.
"""

from manylane.backends.cpu.parameters import Floats, Ints, Pointer
from manylane.backends.cpu.vectors.arithmetic import (
    ceil,
    clamp,
    convert,
    floor,
    fma,
    magnitude,
    maximum,
    minimum,
    reduce_any,
    reduce_max,
    reduce_min,
    reduce_sum,
    reinterpret,
    round_even,
    splat,
    sqrt,
    transpose,
    where,
    with_sign,
)
from manylane.backends.cpu.vectors.dots import dot_bfloats, dot_bytes, dot_words
from manylane.backends.cpu.vectors.entry import Vector, fault, kernel
from manylane.backends.cpu.vectors.memory import (
    address,
    copy_bytes,
    first_lanes,
    load,
    load_lanes,
    local,
    prefetch,
    store,
    typed,
)
from manylane.backends.cpu.vectors.primitive import LANES, TARGET, inline

__all__ = [
    "LANES",
    "TARGET",
    "Floats",
    "Ints",
    "Pointer",
    "Vector",
    "address",
    "ceil",
    "clamp",
    "convert",
    "copy_bytes",
    "dot_bfloats",
    "dot_bytes",
    "dot_words",
    "fault",
    "first_lanes",
    "floor",
    "fma",
    "inline",
    "kernel",
    "load",
    "load_lanes",
    "local",
    "magnitude",
    "maximum",
    "minimum",
    "prefetch",
    "reduce_any",
    "reduce_max",
    "reduce_min",
    "reduce_sum",
    "reinterpret",
    "round_even",
    "splat",
    "sqrt",
    "store",
    "transpose",
    "typed",
    "where",
    "with_sign",
]
