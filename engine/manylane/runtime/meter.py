"""Counting the memory that NumPy allocates for a piece of work, through its own hook for that."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable
from contextvars import copy_context
from ctypes import c_char_p, c_int64, c_void_p, py_object
from typing import Any, TypeVar

import numpy as np

from manylane.executable.layout import (
    ALLOCATOR,
    METER_ASK,
    METER_LIMIT,
    METER_ROUND,
    METER_UNPOOLS,
    METER_USED,
    METER_WORDS,
)

T = TypeVar("T")

_SET_HANDLER, _DEFAULT_HANDLER = 304, 306  # places in NumPy's table of C functions
_CAPSULE_NAME = b"mem_handler"


class _Handler(ctypes.Structure):
    """NumPy's `PyDataMem_Handler`. The words are a context and four functions."""

    _fields_ = (("name", ctypes.c_char * 127), ("version", ctypes.c_uint8), ("words", c_int64 * 5))


def _python_function(name: str, *types: Any) -> Any:
    return ctypes.PYFUNCTYPE(*types)((name, ctypes.pythonapi))


@functools.cache
def prepare_meters() -> tuple[Any, list[int], list[int]]:
    """NumPy's way to set a handler, its own allocator, and ours. The first call may compile."""
    from manylane.backends.cpu.toolchain.linker import link

    opened = _python_function("PyCapsule_GetPointer", c_void_p, py_object, c_char_p)
    table = ctypes.cast(opened(np._core.multiarray._ARRAY_API, None), ctypes.POINTER(c_void_p))  # type: ignore[attr-defined]
    default = py_object.from_address(table[_DEFAULT_HANDLER]).value
    inner = _Handler.from_address(opened(default, _CAPSULE_NAME)).words[:]
    return ctypes.PYFUNCTYPE(py_object, py_object)(table[_SET_HANDLER]), inner, link(ALLOCATOR)


class Meter:
    """Arrays keep using it for as long as they live, so it is used again and never freed."""

    _spare: list[Meter] = []  # noqa: RUF012

    def __init__(self) -> None:
        self._set_handler, inner, routines = prepare_meters()
        self._words = (c_int64 * METER_WORDS)(*inner)
        self._callback = ctypes.CFUNCTYPE(c_int64, c_int64)(self._answer)
        self._words[METER_ASK] = ctypes.cast(self._callback, c_void_p).value or 0
        self._handler = _Handler(b"manylane", 1, (ctypes.addressof(self._words), *routines))
        self._name = _CAPSULE_NAME
        make = _python_function("PyCapsule_New", py_object, c_void_p, c_char_p, c_void_p)
        self._capsule = make(ctypes.addressof(self._handler), self._name, None)
        self._asker: tuple[int, Callable[[int], int]] | None = None
        self._refusal: BaseException | None = None
        _python_function("Py_IncRef", None, py_object)(self)

    @classmethod
    def take(cls, unpools: bool) -> Meter:
        try:
            meter = cls._spare.pop()
        except IndexError:
            meter = cls()
        meter._words[METER_ROUND] += 1
        meter._words[METER_USED] = meter._words[METER_LIMIT] = 0
        meter._words[METER_UNPOOLS] = unpools
        return meter

    def put_back(self) -> None:
        self._spare.append(self)

    @property
    def used(self) -> int:
        return int(self._words[METER_USED])

    def set_limit(self, nbytes: int) -> None:
        self._words[METER_LIMIT] = nbytes

    def call(self, work: Callable[[], T], ask: Callable[[int], int]) -> T:
        """Does the work, counting. Past the limit, `ask` is told the total and gives a new limit.

        If `ask` raises, the allocation fails, and if the work then does, it is with that exception.
        `ask` is called from C, which would swallow a Ctrl-C, so this is not for the main thread.
        """
        self._asker = threading.get_ident(), ask
        try:
            return copy_context().run(self._call_counting, work)
        except Exception:
            if self._refusal is None:
                raise
            raise self._refusal from None
        finally:
            self._asker = self._refusal = None

    def _call_counting(self, work: Callable[[], T]) -> T:
        self._set_handler(self._capsule)
        return work()

    def _answer(self, wanted: int) -> int:
        thread, ask = self._asker or (None, int)
        try:
            # A copy of the work's context may have reached another thread, which is let through.
            self.set_limit(ask(wanted) if thread == threading.get_ident() else wanted)
        except BaseException as error:
            self._refusal = error
        return 0
