"""Private copies of a request's inputs, in the layout that kernels read."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from manylane.graph import Array, Value
from manylane.runtime.conversion import obstacle
from manylane.runtime.pages import unpooled_array
from manylane.vm.plan import data_address

SHARED_BYTES = 16 << 10
"""From this size on, waiting requests for one array share one copy of it."""
GIL_BYTES = 1 << 20
"""Up to this size a copy keeps the GIL, which an event loop might wait far longer to get back."""

_MEMCMP = ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
_compare = ctypes.PYFUNCTYPE(*_MEMCMP)(("memcmp", ctypes.CDLL(None)))
_compare_without_gil = ctypes.CFUNCTYPE(*_MEMCMP)(("memcmp", ctypes.CDLL(None)))


class Copies:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._latest: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()

    def usable(self, value: Value, detach: bool, reserve: Callable[[int], Any] | None) -> Value:
        """With `detach`, the result shares no memory with `value`.

        `reserve` is told the size of each new copy first, and gives a token to live as long.
        """
        if isinstance(value, list):
            return [self.usable(each, detach, reserve) for each in value]
        if not isinstance(value, np.ndarray):
            return value
        is_plain = obstacle(value) is None
        if is_plain and not detach:
            return value
        is_shared = is_plain and value.nbytes >= SHARED_BYTES and not value.dtype.hasobject
        if is_shared and (copy := self._latest.get(id(value))) is not None and _same(copy, value):
            return copy
        token = reserve and reserve(value.nbytes)
        if is_plain and value.nbytes <= GIL_BYTES and not (value.dtype.hasobject or token):
            copy = np.ndarray(value.shape, value.dtype, value.tobytes())
        else:
            native = value.dtype if value.dtype.isnative else value.dtype.newbyteorder()
            copy = (unpooled_array if token else np.empty)(value.shape, native)
            np.copyto(copy, value)
        if token:
            weakref.finalize(copy, id, token).atexit = False
        if is_shared:
            self._latest[id(value)] = copy
        return copy


def _same(copy: Array, value: Array) -> bool:
    if copy.shape != value.shape or copy.dtype != value.dtype:
        return False
    compare = _compare if value.nbytes <= GIL_BYTES else _compare_without_gil
    return not compare(data_address(copy), data_address(value), value.nbytes)
