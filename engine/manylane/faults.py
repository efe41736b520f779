"""Whose fault an exception is. What the engine did not raise on purpose is the engine's bug."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from manylane.checkpoints import checkpoint
from manylane.errors import InternalError, ManylaneError, ModelError, OverloadedError
from manylane.graph.dims import Unknown

T = TypeVar("T")

_SHORTAGES = errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOMEM


class Foreign(Exception):
    """Carries an exception of the application's own code through the engine, to its caller."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def classify(where: object, error: Exception) -> Exception:
    """What a caller is told of an exception that came out of the engine's work on `where`."""
    if isinstance(error, ManylaneError):
        return error
    if isinstance(error, Foreign):
        return error.error
    if isinstance(error, MemoryError):
        return OverloadedError(f"{where}: the system is out of memory: {error}")
    if getattr(error, "errno", 0) in _SHORTAGES or str(error) == "can't start new thread":
        return OverloadedError(f"{where}: the system refuses: {error}")
    bug = InternalError(f"{where}: a bug in Manylane: {type(error).__name__}: {error}")
    bug.__cause__ = error
    return bug


def reported(where: object, work: Callable[[], T]) -> T:
    """Does the work for a caller, who gets nothing but what `classify` gives."""
    try:
        return work()
    except Exception as error:
        told = classify(where, error)
        raise told from told.__cause__


class locating:
    """Names `where` in a bug. `signals` are raised on purpose, for a handler further out."""

    # A class, since each layer enters several, and a generator would take five times as long.
    def __init__(self, where: object, *signals: type[Exception]) -> None:
        self._where, self._signals = where, signals

    def __enter__(self) -> None:
        checkpoint()  # All stages of a load come by here for each layer.

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception) and not isinstance(
            error, (ManylaneError, Foreign, *self._signals)
        ):
            raise classify(self._where, error) from error


class blame(locating):
    """Names the layer in a rule's or a meaning's refusal, which becomes `error_type`, or bug."""

    def __init__(self, layer: object, error_type: type[ManylaneError]) -> None:
        self._where, self._signals, self._error_type = layer, (Unknown,), error_type

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, ModelError):
            raise self._error_type(f"{self._where}: {error}") from error
        if error is not None:
            super().__exit__(_, error, __)


@contextmanager
def foreign() -> Iterator[None]:
    """Surrounds a call of the application's code. It also serves as a decorator."""
    try:
        yield
    except ManylaneError:
        raise
    except Exception as error:
        raise Foreign(error) from error
