"""Whose fault an exception is. What the engine did not raise on purpose is the engine's bug."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from manylane.errors import InternalError, ManylaneError, ModelError, OverloadedError
from manylane.graph.dims import Unknown

T = TypeVar("T")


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


@contextmanager
def locating(where: object, *signals: type[Exception]) -> Iterator[None]:
    """Names `where` in a bug. `signals` are raised on purpose, for a handler further out."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (ManylaneError, Foreign, *signals)):
            raise
        raise classify(where, error) from error


@contextmanager
def blame(layer: object, error_type: type[ManylaneError]) -> Iterator[None]:
    """Names the layer in a rule's or a meaning's refusal, which becomes `error_type`, or bug."""
    with locating(layer, Unknown):
        try:
            yield
        except ModelError as error:
            raise error_type(f"{layer}: {error}") from error


@contextmanager
def foreign() -> Iterator[None]:
    """Surrounds a call of the application's code. It also serves as a decorator."""
    try:
        yield
    except ManylaneError:
        raise
    except Exception as error:
        raise Foreign(error) from error
