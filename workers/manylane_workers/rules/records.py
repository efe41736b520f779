"""Records: objects whose fields Python and machine code can both read and write."""

from __future__ import annotations

import ctypes
import struct
from typing import Any, ClassVar, TypeVar, cast

_NUMBERS: dict[str, Any] = {"int": ctypes.c_int64, "float": ctypes.c_double, "bool": ctypes.c_bool}
_CODES = {"float": "d", "bool": "?"}


class Record(ctypes.Structure):
    """Its fields are numbers and links to other records, all zero at first.

    Machine code sees a link `x` as the address `x_address`, and keeps nothing alive. Python sees
    the record that it last put there itself.
    """

    __slots__ = ()
    kinds: ClassVar[dict[str, str]]
    """The name of each field's type."""
    __hash__ = object.__hash__


R = TypeVar("R", bound=Record)


class Nothing:
    """What a link to no record holds. Unlike None it has a type, which the compiler needs."""

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def __bool__(self) -> bool:
        return False


RECORDS: dict[str, type[Record]] = {}
_nothings: dict[str, Nothing] = {}


def record(kind: type[R]) -> type[R]:
    """Lays out a subclass of `Record` by its annotations."""
    kind.kinds = dict(kind.__annotations__)
    kind._fields_ = [
        (name, _NUMBERS[of]) if of in _NUMBERS else (f"{name}_address", ctypes.c_int64)
        for name, of in kind.kinds.items()
    ]
    for name, of in kind.kinds.items():
        if of not in _NUMBERS:
            setattr(kind, name, _link(name, _nothings.setdefault(of, Nothing(of))))
    RECORDS[kind.__name__] = kind
    return kind


def fields_of(kind: type[Record], first: str, last: str) -> tuple[struct.Struct, int]:
    """How to read or write neighbouring fields in one step, and the offset of the first."""
    names, codes = [*kind.kinds], [_CODES.get(of, "q") for of in kind.kinds.values()]
    start, end = names.index(first), names.index(last) + 1
    offset = struct.calcsize("".join(codes[:start]) + "0" + codes[start])
    return struct.Struct("".join(codes[start:end])), offset


def no(kind: type[R]) -> R:
    return cast("R", _nothings.setdefault(kind.__name__, Nothing(kind.__name__)))


def _link(name: str, nothing: Nothing) -> property:
    def get(owner: Record) -> Any:
        return vars(owner).get(name, nothing)

    def put(owner: Record, target: Record) -> None:
        vars(owner)[name] = target
        setattr(owner, f"{name}_address", ctypes.addressof(target) if target else 0)

    return property(get, put)
