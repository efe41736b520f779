"""The one signature that all kernels share, and how named parameters come out of it.

The tape calls `kernel(parameters, bases, scratch, item)`. A kernel's author declares a function
whose annotated arguments are its parameters, plus `item`, `lap` and `scratch` if it wants them:

    @kernel
    def scale(item: int, x: Floats, y: Floats, factor: float) -> None: ...

`float` is float32. A `NamedTuple` of ints arrives whole. A kernel that checks its data gives an
int on every path: zero, or `fault(value)` to stop the run. A list of operands arrives as `Ints`,
which `resolve` turns into pointers with the help of an argument named `bases`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias, get_args

from llvmlite import ir
from numba.core import cgutils, types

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
from manylane.executable.layout import ITEM_BITS, MAX_ITEMS, OFFSET_BITS

Vector: TypeAlias = Any
Pointer: TypeAlias = Annotated[Any, "uint8"]
"""As a parameter, it points to bytes, and `typed` gives it another type."""
Floats: TypeAlias = Annotated[Any, "float32"]
Ints: TypeAlias = Annotated[Any, "int64"]


@dataclass(frozen=True)
class Entry:
    """A function of so many `words`, and the kind of each parameter that it reads from the tape."""

    function: Any
    words: int
    parameters: dict[str, str]


def kernel(function: Callable[..., int | None]) -> Entry:
    hints = _hints(function)
    named = [name for name in hints if name not in ("item", "lap", "scratch", "bases")]

    @primitive
    def arguments(code: Any, given: Typed) -> Typed:
        table, bases, scratch, item = cgutils.unpack_tuple(code, given.ir)
        words = {"scratch": scratch, "bases": bases}
        words["lap"] = code.lshr(item, WORD(ITEM_BITS))
        words["item"] = code.and_(item, WORD(MAX_ITEMS))
        for index, name in enumerate(named):
            word = _word_at(code, table, WORD(index))
            words[name] = word if hints[name] in (int, float) else _resolve(code, word, bases)
        return _decode_all(code, [words[name] for name in hints], hints)

    kinds = {int: "int", float: "float"}
    return Entry(
        _entry(function, arguments), 4, {name: kinds.get(hints[name], "pointer") for name in named}
    )


def routine(function: Callable[..., int | None]) -> Entry:
    """A function for Python or for `call_routine` to call, with a word for each argument."""
    hints = _hints(function)

    @primitive
    def arguments(code: Any, words: Typed) -> Typed:
        return _decode_all(code, cgutils.unpack_tuple(code, words.ir), hints)

    return Entry(_entry(function, arguments), len(hints), {})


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
    if isinstance(value.type, types.BaseTuple):
        return code.ptrtoint(cgutils.alloca_once_value(code, value.ir), WORD)
    if isinstance(value.type, PointerType):
        return code.ptrtoint(value.ir, WORD)
    wide = types.float64 if is_float(value.type) else types.int64
    return code.bitcast(coerce(code, value, wide), WORD)


def _decode_all(code: Any, words: list[Any], hints: dict[str, Any]) -> Typed:
    values = [_decode(code, *pair) for pair in zip(words, hints.values(), strict=True)]
    return _aggregate(code, types.Tuple([value.type for value in values]), values)


def _decode(code: Any, word: Any, hint: Any) -> Typed:
    if hint is int:
        return Typed(types.int64, word)
    if hint is float:
        return Typed(
            types.float32, code.fptrunc(code.bitcast(word, ir.DoubleType()), ir.FloatType())
        )
    if fields := getattr(hint, "_fields", ()):
        values = [Typed(types.int64, _word_at(code, word, WORD(i))) for i in range(len(fields))]
        return _aggregate(code, types.NamedUniTuple(types.int64, len(fields), hint), values)
    kind = PointerType(getattr(types, get_args(hint)[1]))
    return Typed(kind, code.inttoptr(word, llvm_type(kind)))


def _aggregate(code: Any, kind: Any, values: list[Typed]) -> Typed:
    whole = ir.Constant(llvm_type(kind), ir.Undefined)
    for index, value in enumerate(values):
        whole = code.insert_value(whole, value.ir, index)
    return Typed(kind, whole)
