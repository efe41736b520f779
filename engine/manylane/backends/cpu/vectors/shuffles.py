"""Moving elements between lanes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from manylane.backends.cpu.vectors.memory import load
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


def zipper(unit: int) -> Any:
    """Makes `zipped(a, b)`: two vectors, in which `a` and `b` take turns by so many lanes."""
    order = [
        side + first + at
        for first in range(0, LANES, unit)
        for side in (0, LANES)
        for at in range(unit)
    ]

    def zipped(code: Any, a: Typed, b: Typed) -> Typed:
        halves = [shuffle(code, a.ir, b.ir, order[at : at + LANES]) for at in (0, LANES)]
        return Typed(types.UniTuple(a.type, 2), cgutils.pack_array(code, halves))

    return primitive(zipped)


@primitive
def held(code: Any, x: Typed) -> Typed:
    """On Arm, keeps a vector or a pointer in one register, where LLVM would take it apart."""
    if not TARGET.is_neon:
        return x
    register = "w" if isinstance(x.type, VectorType) else "r"
    nothing = ir.InlineAsm(ir.FunctionType(x.ir.type, [x.ir.type]), "", f"={register},0")
    return Typed(x.type, code.call(nothing, [x.ir], attrs=["readnone", "nounwind"]))


@primitive
def four_at(code: Any, pointer: Typed) -> Typed:
    """Four values to `broadcast`. Arm loads them as one, and x86 leaves them in memory."""
    return held(code, load(code, pointer)) if TARGET.is_neon else pointer


@primitive
def broadcast(code: Any, four: Typed, index: Typed) -> Typed:
    """One of them in every lane. On Arm it costs nothing: what multiplies by it names the lane."""
    kind, at = VectorType(four.type.element), coerce(code, index, types.int64)
    if TARGET.is_neon:
        value = code.extract_element(four.ir, at)
    else:
        value = code.load(code.gep(four.ir, [at]), align=1)
    return Typed(kind, coerce(code, Typed(kind.element, value), kind))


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


@primitive
def look_up_bytes(code: Any, table: Typed, indices: Typed) -> Typed:
    """For each of 16 bytes, its entry in a table of 256. Arm looks into four registers at once."""
    vector = result = indices.ir.type(None)
    rows = code.bitcast(table.ir, vector.type.as_pointer())
    for first in range(0, 16, 4):
        quarter = [code.load(code.gep(rows, [I32(first + row)]), align=1) for row in range(4)]
        within = code.xor(indices.ir, vector.type([16 * first] * 16))
        name, others = ("tbx4", [result]) if first else ("tbl4", [])
        name = f"llvm.aarch64.neon.{name}.v16i8"
        result = call(code, name, vector.type, *others, *quarter, within)
    return Typed(indices.type, result)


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
