"""Keeps NumPy's matrix products on the calling thread, so that `threads` caps the cores in use.

BLAS has one thread count for the whole process, and it is the application's. So it is lowered only
while some layer is being computed, and the last thread out puts it back.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from manylane.graph import Value

_FEW_ELEMENTS = 256
"""No product of so few elements is worth a second thread to a BLAS library."""


@functools.cache
def _libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers


class _Hold:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._lowered: list[tuple[Any, int]] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                counts = [(library, library.get_num_threads()) for library in _libraries()]
                self._lowered = [(library, count) for library, count in counts if count != 1]
                for library, _ in self._lowered:
                    library.set_num_threads(1)
            self._holders += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                for library, count in self._lowered:
                    # Any other figure is one that the application has chosen meanwhile.
                    if library.get_num_threads() == 1:
                        library.set_num_threads(count)


_HOLD = _Hold()


def one_blas_thread(values: Sequence[Value]) -> AbstractContextManager[None]:
    """A context in which to compute on `values`."""
    elements = sum(getattr(value, "size", 0) for value in values)
    return _HOLD if elements > _FEW_ELEMENTS else nullcontext()
