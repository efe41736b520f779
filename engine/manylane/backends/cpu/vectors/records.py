"""The pool's records, as machine code has them: an address with typed fields, false if zero."""

from __future__ import annotations

import operator
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.core.imputils import lower_constant
from numba.core.typing import templates
from numba.extending import (
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    typeof_impl,
)

from manylane.backends.cpu.vectors.primitive import BYTE, WORD, Typed, coerce, declare, primitive
from manylane_workers.rules.records import RECORDS, Nothing

_NUMBERS = {"int": types.int64, "float": types.float64, "bool": types.boolean}


class RecordType(types.Type):  # type: ignore[misc]
    def field(self, name: str) -> tuple[Any, int]:
        """Its type and its offset."""
        record = RECORDS[self.name]
        if (kind := record.kinds[name]) in _NUMBERS:
            return _NUMBERS[kind], getattr(record, name).offset
        return RecordType(kind), getattr(record, f"{name}_address").offset


@primitive
def at(code: Any, address: Typed, like: Typed) -> Typed:
    """The record at an address. `like` is any of its type, such as `NO_JOB`."""
    return Typed(like.type, address.ir)


@primitive
def address_of(code: Any, record: Typed) -> Typed:
    return Typed(types.int64, record.ir)


class _Fields(templates.AttributeTemplate):  # type: ignore[misc]
    key = RecordType

    def generic_resolve(self, kind: RecordType, name: str) -> Any:
        return kind.field(name)[0]


def _place(code: Any, kind: RecordType, record: Any, name: str) -> Any:
    field, offset = kind.field(name)
    stored = {types.boolean: BYTE, types.float64: ir.DoubleType()}.get(field, WORD)
    return code.inttoptr(code.add(record, WORD(offset)), stored.as_pointer())


def _read(_: Any, code: Any, kind: RecordType, record: Any, name: str) -> Any:
    value = code.load(_place(code, kind, record, name))
    return code.trunc(value, ir.IntType(1)) if value.type == BYTE else value


def _write(_: Any, code: Any, call: Any, operands: Any, name: str) -> None:
    place, (kind, given) = _place(code, call.args[0], operands[0], name), call.args
    field = kind.field(name)[0]
    if given != field and RecordType in (type(given), type(field)):
        raise TypeError(f"{kind}.{name} is {field}, not {given}")
    value = coerce(code, Typed(given, operands[1]), field)
    code.store(code.zext(value, BYTE) if field == types.boolean else value, place)


def _define_test(key: Any, comparison: str, *operands: Any) -> None:
    """Compares two records' addresses, or one's with zero."""

    def generic(_: Any, arguments: tuple[Any, ...], keywords: Any) -> Any:
        is_ours = all(isinstance(each, RecordType) for each in arguments)
        return types.boolean(*arguments) if is_ours else None

    def lower(context: Any, code: Any, call: Any, values: Any) -> Any:
        return code.icmp_unsigned(comparison, *[*values, WORD(0)][:2])

    declare(key, generic, prefer_literal=False)
    lower_builtin(key, *operands)(lower)


class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: RecordType) -> None:
        super().__init__(manager, kind, WORD)


register_model(RecordType)(_Model)
templates.infer_getattr(_Fields)
lower_getattr_generic(RecordType)(_read)
lower_setattr_generic(RecordType)(_write)
typeof_impl.register(Nothing)(lambda nothing, _: RecordType(nothing.kind))
lower_constant(RecordType)(lambda *_: WORD(0))
_define_test(bool, "!=", RecordType)
_define_test(operator.not_, "==", RecordType)
_define_test(operator.is_, "==", RecordType, RecordType)
