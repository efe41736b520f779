"""Moving elements between lanes."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.core import types

from manylane.backends.cpu.vectors.primitive import (
    I32,
    LANES,
    WORD,
    Typed,
    VectorType,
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


@primitive
def pick(code: Any, pointer: Typed, offsets: Typed) -> Typed:
    """The elements at LANES `offsets`, read one by one: few CPUs gather faster than that."""
    kind = VectorType(pointer.type.element)
    vector = ir.Constant(llvm_type(kind), ir.Undefined)
    for lane in range(LANES):
        place = code.gep(pointer.ir, [code.load(code.gep(offsets.ir, [I32(lane)]))])
        vector = code.insert_element(vector, code.load(place, align=1), I32(lane))
    return Typed(kind, vector)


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
