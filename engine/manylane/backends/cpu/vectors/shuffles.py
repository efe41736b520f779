"""Moving elements between lanes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import types

from manylane.backends.cpu.vectors.primitive import (
    BYTE,
    I32,
    LANES,
    TARGET,
    WORD,
    Typed,
    VectorType,
    call,
    coerce,
    llvm_type,
    primitive,
    shuffle,
)


def block_transposer(rows: int, columns: int, packed: str = "") -> Any:
    """Makes `flip(target, target_stride, source, source_stride)`, for `rows` by `columns`.

    The rows of the side named by `packed` follow each other without gaps, and move as one.
    """

    def flip(code: Any, target: Typed, across: Typed, source: Typed, down: Typed) -> None:
        count = rows * columns
        parts = 1 if packed == "source" else rows
        loaded = [code.load(at, align=1) for at in _rows(code, source, down, parts, count)]
        whole = _join(code, loaded)
        order = [row * columns + column for column in range(columns) for row in range(rows)]
        parts = 1 if packed == "target" else columns
        for part, at in enumerate(_rows(code, target, across, parts, count)):
            lanes = order[part * count // parts : (part + 1) * count // parts]
            code.store(shuffle(code, whole, whole, lanes), at, align=1)

    return primitive(flip)


def rearranger(order: Sequence[int]) -> Any:
    """Makes `rearranged(x)`, whose lanes are these lanes of `x`."""

    def rearranged(code: Any, x: Typed) -> Typed:
        return Typed(VectorType(x.type.element, len(order)), shuffle(code, x.ir, x.ir, order))

    return primitive(rearranged)


@primitive
def pick(code: Any, pointer: Typed, offsets: Typed) -> Typed:
    """The elements at LANES `offsets`, read one by one: few CPUs gather faster than that."""
    kind = VectorType(pointer.type.element)
    vector = ir.Constant(llvm_type(kind), ir.Undefined)
    for lane in range(LANES):
        place = code.gep(pointer.ir, [code.load(code.gep(offsets.ir, [I32(lane)]))])
        vector = code.insert_element(vector, code.load(place, align=1), I32(lane))
    return Typed(kind, vector)


@primitive
def shuffle_bytes(code: Any, row: Typed, indices: Typed) -> Typed:
    """For each of 32 bytes, the entry of a `row` of 16 that its low bits name, or 0 if negative."""
    entries = code.load(code.bitcast(row.ir, ir.VectorType(BYTE, 16).as_pointer()), align=1)
    vector = indices.ir.type
    if TARGET.has("avx2"):
        twice = shuffle(code, entries, entries, [*range(16)] * 2)
        return Typed(indices.type, call(code, "llvm.x86.avx2.pshuf.b", vector, twice, indices.ir))
    result = zeros = vector(None)
    for lane in map(I32, range(vector.count)):
        index = code.and_(code.extract_element(indices.ir, lane), BYTE(15))
        result = code.insert_element(result, code.extract_element(entries, index), lane)
    return Typed(indices.type, code.select(code.icmp_signed("<", indices.ir, zeros), zeros, result))


def _rows(code: Any, start: Typed, stride: Typed, parts: int, count: int) -> list[Any]:
    vector = llvm_type(VectorType(start.type.element, count // parts)).as_pointer()
    step = coerce(code, stride, types.int64)
    places = [code.gep(start.ir, [code.mul(step, WORD(part))]) for part in range(parts)]
    return [code.bitcast(place, vector) for place in places]


def _join(code: Any, vectors: list[Any]) -> Any:
    """One vector that starts with all of these."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [shuffle(code, a, b, range(2 * a.type.count)) for a, b in pairs]
    return vectors[0]
