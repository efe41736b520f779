"""Variables as state: an input and an output of the graph for each that a run can change."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from manylane.errors import ModelError
from manylane.formats.tflite.emitter import Scope
from manylane.formats.tflite.tensors import Declared, initial_value, stored_zero
from manylane.formats.tflite.usage import Resource, Variable, VariableTensor
from manylane.formats.tflite.variables import check_alike, declarations
from manylane.graph import Array, Graph, StatePair, Tensor
from manylane.graph.dims import symbol
from manylane.operators.emitter import Emitter


class Carried(NamedTuple):
    variable: Variable
    input: Tensor
    initial: Array | None


def open_state(scope: Scope, subgraph: int, graph: Graph) -> list[Carried]:
    """Does what `CALL_ONCE` would, and then gives `graph` the inputs that take over from it."""
    usage = scope.store.survey.usage([subgraph])
    for index, earlier in usage.once.items():
        for variable, is_changed in scope.store.survey.usage([index]).used.items():
            if variable in earlier and (is_changed or usage.used[variable]):
                raise _refusal(variable, "it is used before the CALL_ONCE that also uses it")
        scope.call_once(index)
    taken = {*graph.aliases, *(tensor.name for tensor in graph.inputs)}
    carried = [_carry(scope, each, _unique(each.name, taken)) for each in usage.changed]
    for variable, tensor, _ in carried:
        if isinstance(variable, Resource) and variable not in scope.variables:
            scope.store.unassigned.add(variable)
        scope.variables[variable] = tensor
        graph.inputs.append(tensor)
    return carried


def close_state(
    scope: Scope, carried: list[Carried], graph: Graph, results: dict[str, Tensor]
) -> None:
    """Adds each variable's last value to `results`, and its pair to `graph`."""
    taken = {*results, *(tensor.name for tensor in graph.inputs)}
    for variable, first, initial in carried:
        last, name = scope.variables[variable], _unique(f"{first.name}/next", taken)
        check_alike(variable, first, last)
        emit = Emitter(name, scope.layers, scope.foresight)
        sizes = [dim for dim in first.dims if isinstance(dim, int)]
        if len(sizes) == first.rank and last.shape != first.shape:
            # A loop forgets sizes. This restores them, and fails a run that has changed them.
            last = emit("Reshape", last, sizes, allowzero=1)
        else:
            last = emit("Identity", last)
        last.quantization = first.quantization
        results[name] = last
        graph.state.append(StatePair(first.name, name, initial))


def _carry(scope: Scope, variable: Variable, name: str) -> Carried:
    declared = declarations(scope.store.survey, variable)
    dtype, quantization = declared[0].dtype, declared[0].quantization
    if dtype in (object, np.void):
        raise _refusal(variable, "it does not hold numbers")
    if isinstance(variable, VariableTensor):
        start = _stored(scope, variable, declared[0])
        shape = _agreed(variable, [each.shape for each in declared], start.ndim)
        if shape[:1] == (None,) and (start == start[:1]).all():
            start = start[:1]  # which is spread over the batch of the first run
    elif assigned := scope.variables.get(variable):
        if (value := scope.foresight.value(assigned)) is None:
            raise _refusal(variable, "what CALL_ONCE assigns to it cannot be computed at load")
        start = value
        shape = _agreed(variable, [start.shape, *(each.shape for each in declared)], start.ndim)
    else:
        rank = max(len(each.shape) for each in declared + scope.store.survey.writes[variable])
        shape = _agreed(variable, [each.shape for each in declared], rank)
        start = np.broadcast_to(stored_zero(dtype, quantization), [dim or 0 for dim in shape])
    dims = tuple(symbol(name, axis) if dim is None else dim for axis, dim in enumerate(shape))
    tensor = Tensor(name, dtype, dims, quantization=quantization)
    check_alike(variable, Tensor.constant(start), tensor)
    start = start.copy()  # It may be a view of the file, or of one element.
    is_plain = None not in shape and not start.reshape(-1).view(np.uint8).any()
    return Carried(variable, tensor, None if is_plain else start)


def _stored(scope: Scope, variable: VariableTensor, declared: Declared) -> Array:
    table = scope.model.subgraphs[variable.subgraph].tensors[variable.index]
    value = initial_value(scope.model, table, declared)
    assert value is not None, "a variable tensor of numbers has one"
    return value.array


def _agreed(
    variable: Variable, shapes: list[tuple[int | None, ...]], rank: int
) -> tuple[int | None, ...]:
    """The sizes that all of `shapes` have. A file declares an unknown rank as it does a scalar."""
    if ranks := {len(shape) for shape in shapes} - {0, rank}:
        raise _refusal(variable, f"its rank is both {rank} and {min(ranks)}")
    columns = zip(*(shape or (None,) * rank for shape in shapes), strict=True)
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in columns)


def _unique(name: str, taken: set[str]) -> str:
    names = itertools.chain([name], (f"{name}#{number}" for number in itertools.count(2)))
    taken.add(free := next(each for each in names if each not in taken))
    return free


def _refusal(variable: Variable, cause: str) -> ModelError:
    return ModelError(f"variable {variable.name!r} cannot be state: {cause}")
