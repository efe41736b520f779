"""Calling backends that other people wrote, whose exceptions are not the engine's bugs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from manylane.backends.interface import Backend, Workload
from manylane.backends.native.workload import NativeBackend
from manylane.errors import ModelError
from manylane.faults import foreign
from manylane.graph import Layer
from manylane.operators.flow.sequences import settled


def is_built_in(backend: Backend) -> bool:
    return type(backend).__module__.startswith("manylane.")


def create_workload(backend: Backend, layer: Layer) -> Workload:
    inputs = [tensor.info if tensor else None for tensor in layer.inputs]
    outputs = [tensor.info for tensor in layer.outputs]
    if is_built_in(backend) or isinstance(backend, NativeBackend):
        return backend.create_workload(layer, inputs, outputs)
    with _third_party():
        workload = backend.create_workload(layer, inputs, outputs)
    return _third_party()(lambda *values: workload(*map(settled, values)))


@contextmanager
def _third_party() -> Iterator[None]:
    """Such code may leave it to Python and NumPy to refuse arguments that do not fit."""
    with foreign():
        try:
            yield
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise ModelError(str(error)) from error
