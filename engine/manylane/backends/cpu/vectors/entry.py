"""The one signature that all kernels share, and how named parameters come out of it.

The tape calls `kernel(parameters, bases, scratch, item)`. A kernel's author declares its parameters
as a record, which the lowering fills in, and a function of `p`, and of `item`, `lap` and `scratch`:

    class ScaleStep(NamedTuple):
        x: Floats
        factor: float

    @kernel
    def scale(item: int, p: ScaleStep) -> None: ...

`float` is float32. A record may have records in it. A kernel that checks its data gives an int on
every path: zero, or `fault(value)` to stop the run. A list of operands arrives as `Ints`, which
`resolve` turns into pointers with the help of an argument named `bases`. A step that joins
does its item for each `member` of the argument `party`, of which `p` is the first.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, get_args, get_type_hints

from llvmlite import ir
from numba.core import cgutils, types

from manylane.backends.cpu.parameters import Routine
from manylane.backends.cpu.vectors.primitive import (
    WORD,
    PointerType,
    Typed,
    coerce,
    inline,
    is_float,
    llvm_type,
    primitive,
)
from manylane.executable.layout import ITEM_BITS, MAX_ITEMS, MEMBERS, OFFSET_BITS, PARTY_BYTES

Vector: TypeAlias = Any
_WHOLE = (int, Routine)


@dataclass(frozen=True)
class Entry:
    """A function of so many `words`. A kernel reads a `record` of this name from the tape."""

    function: Any
    words: int
    record: str = ""


def kernel(function: Callable[..., int | None]) -> Entry:
    hints = _hints(function)

    @primitive
    def arguments(code: Any, given: Typed) -> Typed:
        table, bases, scratch, turn = cgutils.unpack_tuple(code, given.ir)
        item, lap = code.and_(turn, WORD(MAX_ITEMS)), code.lshr(turn, WORD(ITEM_BITS))
        words = {"p": table, "scratch": scratch, "bases": bases, "item": item, "lap": lap}
        words["party"] = code.sub(scratch, WORD(PARTY_BYTES))
        return _tuple(code, [_decode(code, words[x], hint, bases) for x, hint in hints.items()])

    return Entry(_entry(function, arguments), 4, hints["p"].__name__)


def routine(function: Callable[..., int | None]) -> Entry:
    """A function for Python or for `call_routine` to call, with a word for each argument."""
    hints = _hints(function)

    @primitive
    def arguments(code: Any, words: Typed) -> Typed:
        pairs = zip(cgutils.unpack_tuple(code, words.ir), hints.values(), strict=True)
        return _tuple(code, [_decode(code, word, hint, None) for word, hint in pairs])

    return Entry(_entry(function, arguments), len(hints))


def _entry(function: Callable[..., int | None], arguments: Any) -> Any:
    body = inline(function)
    return lambda words: _status(body(*arguments(words)))


@primitive
def call_routine(code: Any, routine: Typed, *arguments: Typed) -> Typed:
    """Calls an address. The arguments must be what the routine's annotations say."""
    words = [_encode(code, each) for each in arguments]
    function = code.inttoptr(routine.ir, ir.FunctionType(WORD, [WORD] * len(words)).as_pointer())
    return Typed(types.int64, code.call(function, words))


@inline
def item_range(item: int, chunk: int, total: int) -> range:
    return range(item * chunk, min(total, (item + 1) * chunk))


@inline
def fault(value: int) -> int:
    """The status that reports `value`, of which the top bit is lost."""
    return value << 1 | 1


@primitive
def resolve(code: Any, reference: Typed, bases: Typed) -> Typed:
    """A pointer to the bytes of one operand of a list."""
    kind = PointerType(types.uint8)
    place = _resolve(code, reference.ir, code.ptrtoint(bases.ir, WORD))
    return Typed(kind, code.inttoptr(place, llvm_type(kind)))


@primitive
def resolve_record(code: Any, reference: Typed, kind: Typed, bases: Typed) -> Typed:
    """One of a list of records, of the class `kind`."""
    start = code.ptrtoint(bases.ir, WORD)
    return _decode(code, _resolve(code, reference.ir, start), kind.type.instance_class, start)


@primitive
def member(code: Any, party: Typed, number: Typed, like: Typed) -> Typed:
    """The parameters of one of a party, as a record of the same type as `like`."""
    row = code.add(WORD(MEMBERS), code.shl(coerce(code, number, types.int64), WORD(1)))
    start = code.ptrtoint(party.ir, WORD)
    table, bases = _word_at(code, start, row), _word_at(code, start, code.add(row, WORD(1)))
    return _decode(code, table, like.type.instance_class, bases)


@primitive
def _status(code: Any, result: Typed) -> Typed:
    return Typed(types.int64, WORD(0) if result.type == types.none else result.ir)


def _word_at(code: Any, start: Any, index: Any) -> Any:
    return code.load(code.gep(code.inttoptr(start, WORD.as_pointer()), [index]))


def _resolve(code: Any, reference: Any, bases: Any) -> Any:
    base = _word_at(code, bases, code.lshr(reference, WORD(OFFSET_BITS)))
    return code.add(base, code.and_(reference, WORD((1 << OFFSET_BITS) - 1)))


def _hints(function: Callable[..., Any]) -> dict[str, Any]:
    hints = inspect.get_annotations(function, eval_str=True)
    del hints["return"]
    return hints


def _encode(code: Any, value: Typed) -> Any:
    if isinstance(value.type, types.BaseNamedTuple) and len(value.type) < len(value.type.fields):
        raise TypeError(f"{value.type} lacks fields, for which the routine would read anything")
    if isinstance(value.type, types.BaseTuple):
        fields = map(Typed, value.type, cgutils.unpack_tuple(code, value.ir))
        words = cgutils.pack_array(code, [_encode(code, each) for each in fields])
        return code.ptrtoint(cgutils.alloca_once_value(code, words), WORD)
    if isinstance(value.type, PointerType):
        return code.ptrtoint(value.ir, WORD)
    wide = types.float64 if is_float(value.type) else types.int64
    return code.bitcast(coerce(code, value, wide), WORD)


def _decode(code: Any, word: Any, hint: Any, bases: Any) -> Typed:
    if hint in _WHOLE:
        return Typed(types.int64, word)
    if hint is float:
        return Typed(
            types.float32, code.fptrunc(code.bitcast(word, ir.DoubleType()), ir.FloatType())
        )
    if hasattr(hint, "_fields"):
        fields = []
        for index, own in enumerate(get_type_hints(hint, include_extras=True).values()):
            field = _word_at(code, word, WORD(index))
            if bases is not None and own not in (*_WHOLE, float):
                field = _resolve(code, field, bases)
            fields.append(_decode(code, field, own, bases))
        return _tuple(code, fields, hint)
    kind = PointerType(getattr(types, get_args(hint)[1]))
    return Typed(kind, code.inttoptr(word, llvm_type(kind)))


def _tuple(code: Any, values: list[Typed], record: type | None = None) -> Typed:
    kind = types.BaseTuple.from_types([value.type for value in values], record)
    whole = ir.Constant(llvm_type(kind), ir.Undefined)
    for index, value in enumerate(values):
        whole = code.insert_value(whole, value.ir, index)
    return Typed(kind, whole)
