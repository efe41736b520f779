"""Resource variables. Assigning one writes no layer: it only changes what later reads stand for."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from manylane.errors import ModelError, UnsupportedError
from manylane.formats.tflite.emitter import Emitter, translates
from manylane.formats.tflite.tensors import Declared, stored_zero
from manylane.formats.tflite.usage import Resource, Survey, Variable
from manylane.graph import Tensor


@translates("CALL_ONCE")
def call_once(emit: Emitter, *, index: int = 0) -> list[Tensor]:
    emit.scope.call_once(index)
    return []


@translates("VAR_HANDLE")
def variable_handle(emit: Emitter, *, container: str = "", name: str = "") -> Tensor:
    variable = Resource(container, name)
    handle = Tensor(variable.name, np.dtype(np.void))
    emit.scope.store.handles[handle] = variable
    return handle


@translates("ASSIGN_VARIABLE")
def assign_variable(emit: Emitter, handle: Tensor, value: Tensor) -> list[Tensor]:
    variable = _resource(emit, handle)
    if value.dtype == np.void:
        raise UnsupportedError("a resource variable as a value")
    emit.scope.variables[variable] = value
    emit.scope.store.unassigned.discard(variable)
    return []


@translates("READ_VARIABLE")
def read_variable(emit: Emitter, handle: Tensor) -> Tensor:
    variable, scope = _resource(emit, handle), emit.scope
    # A branch may wait for a later iteration, or a later run, to read what is assigned below.
    is_early = not scope.is_nested and variable in scope.store.unassigned
    if is_early or variable not in scope.variables:
        raise ModelError(f"variable {variable.name!r} is read before it is assigned")
    return scope.variables[variable]


def _resource(emit: Emitter, handle: Tensor) -> Resource:
    if handle.dtype != np.void:
        raise ModelError(f"its handle is of type {handle.dtype}")
    if handle not in emit.scope.store.handles:
        raise UnsupportedError("a handle that no VAR_HANDLE gives")
    return emit.scope.store.handles[handle]


def shared_with(
    emit: Emitter, subgraphs: Sequence[int], arguments: Sequence[Tensor]
) -> tuple[list[Variable], list[Variable]]:
    """The variables that a branch or a loop must be given, and those that it must give back."""
    store, values = emit.scope.store, emit.scope.variables
    usage = store.survey.usage(subgraphs, (*map(store.handles.get, arguments),))
    for variable in usage.changed:
        if isinstance(variable, Resource) and variable not in values:
            values[variable] = _blank(declarations(store.survey, variable)[0])
    used = [variable for variable in usage.used if variable in values]
    return used, [variable for variable in used if usage.used[variable]]


def _blank(declared: Declared) -> Tensor:
    """Stands for a variable on the paths that have not assigned it."""
    zero = stored_zero(declared.dtype, declared.quantization)
    return Tensor.constant(np.broadcast_to(zero, [dim or 0 for dim in declared.shape]))


def declarations(survey: Survey, variable: Variable) -> list[Declared]:
    """LiteRT takes a variable's type and shape from the tensors that it is read into."""
    return survey.reads.get(variable) or survey.writes[variable]


def check_type(variable: Variable, one: Tensor, other: Tensor) -> None:
    if one.dtype != other.dtype:
        raise ModelError(f"variable {variable.name!r} holds both {one.dtype} and {other.dtype}")


def check_alike(variable: Variable, before: Tensor, after: Tensor) -> None:
    """For a value that comes round again, to layers that were written for the one before."""
    check_type(variable, before, after)
    if before.shape is not None and after.shape is not None:
        fits = before.rank == after.rank and all(
            m == n
            for m, n in zip(before.shape, after.shape, strict=True)
            if isinstance(m, int) and isinstance(n, int)
        )
        if not fits:
            first, second = (list(x.info.shape or ()) for x in (before, after))
            raise ModelError(f"variable {variable.name!r} changes shape from {first} to {second}")
