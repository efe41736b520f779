"""Branches, loops and calls.

A layer's subgraphs are closed, so the variables that they use go in and out as further operands.
Handles do not, since the variable that each stands for is known at load.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from manylane.errors import ModelError, UnsupportedError
from manylane.formats.tflite.emitter import Emitter, translates
from manylane.formats.tflite.model import pick
from manylane.formats.tflite.usage import Variable
from manylane.formats.tflite.variables import check_alike, check_type, shared_with
from manylane.graph import Graph, Tensor
from manylane.graph.dims import unknown


@translates("STABLEHLO_COMPOSITE")
def call(emit: Emitter, *inputs: Tensor, index: int = 0) -> list[Tensor]:
    return emit.inline(index, inputs)


@translates("IF")
def if_(
    emit: Emitter, condition: Tensor, *inputs: Tensor, then_index: int = 0, else_index: int = 0
) -> list[Tensor]:
    used, changed = shared_with(emit, [then_index, else_index], inputs)
    captured = _operands(emit, inputs, used)

    def branch(index: int) -> tuple[Graph, list[Tensor]]:
        inner, parameters = emit.nested(), [parameter(tensor) for tensor in captured]
        for inside, outside in zip(parameters, captured, strict=True):
            emit.foresight.note_same(inside, outside)
        results = inner.inline(index, _bind(inner, parameters, inputs, used))
        if len(results) != len(emit.outputs):
            raise ModelError(f"its branches must give {len(emit.outputs)} tensors")
        return inner.finish(parameters, _operands(inner, results, changed)), results

    (then_branch, results), (else_branch, others) = branch(then_index), branch(else_index)
    _check_handles(emit, results, others)
    for at, variable in enumerate(changed, -len(changed)):
        check_type(variable, then_branch.outputs[at], else_branch.outputs[at])
    count, condition = len(then_branch.outputs), emit.reshape(condition)
    if not count:
        return results
    branches = {"then_branch": then_branch, "else_branch": else_branch}
    outputs = emit.several("If", count, condition, *captured, captures=len(captured), **branches)
    return _bind(emit, outputs, results, changed)


@translates("WHILE")
def while_(
    emit: Emitter, *initial: Tensor, condition_index: int = 0, body_index: int = 0
) -> list[Tensor]:
    """ONNX's loop takes its first condition as an input, and each later one from the body."""

    def holds(within: Emitter, values: Sequence[Tensor]) -> Tensor:
        if len(results := within.inline(condition_index, values)) != 1:
            raise ModelError(f"its condition has {len(results)} outputs")
        return within.reshape(results[0])

    step = pick(emit.scope.model.subgraphs, body_index, "subgraph")
    if not len(step.inputs) == len(step.outputs) == len(initial):
        raise ModelError(f"its body must take and give {len(initial)} tensors")
    starts = holds(emit, initial)
    used, changed = shared_with(emit, [condition_index, body_index], initial)
    inner, operands = emit.nested(), _operands(emit, initial, used)
    carried = [parameter(tensor) for tensor in operands]
    # Converters pass weights into a loop as tensors that its body gives back as they are.
    slots = [slot for slot, tensor in enumerate(initial) if not _is_handle(tensor)]
    stays = [step.inputs[slot] == step.outputs[slot] for slot in slots]
    stays += [variable not in changed for variable in used]
    for inside, outside, is_same in zip(carried, operands, stays, strict=True):
        if is_same:
            emit.foresight.note_same(inside, outside)
        else:  # its size may change from one iteration to the next
            inside.shape = inside.shape and tuple(unknown() for _ in inside.shape)
    updated = inner.inline(body_index, _bind(inner, carried, initial, used))
    _check_handles(emit, initial, updated)
    again = holds(inner, updated)
    for variable, before in zip(used, carried[len(slots) :], strict=True):
        check_alike(variable, before, inner.scope.variables[variable])
    counters = [
        Tensor("iteration", np.dtype(np.int64), ()),
        Tensor("condition", np.dtype(bool), ()),
    ]
    body = inner.finish(counters + carried, [again, *_operands(inner, updated, used)])
    outputs = emit.several("Loop", len(operands), None, starts, *operands, body=body)
    # A variable that is only read keeps the value that it had, which may be a constant.
    finals = [y for y, x in zip(outputs[len(slots) :], used, strict=True) if x in changed]
    return _bind(emit, outputs[: len(slots)] + finals, initial, changed)


def parameter(argument: Tensor) -> Tensor:
    """The input of a subgraph that `argument` is passed to."""
    return Tensor(argument.name, argument.dtype, argument.shape, quantization=argument.quantization)


def _operands(emit: Emitter, tensors: Sequence[Tensor], variables: list[Variable]) -> list[Tensor]:
    """The tensors that are not handles, and then the values of the variables."""
    values = [emit.scope.variables[variable] for variable in variables]
    return [tensor for tensor in tensors if not _is_handle(tensor)] + values


def _bind(
    emit: Emitter, operands: list[Tensor], tensors: Sequence[Tensor], variables: list[Variable]
) -> list[Tensor]:
    """Undoes `_operands`: gives what stands for `tensors`, and assigns the rest to `variables`."""
    rest, values = iter(operands), emit.scope.variables
    results = [tensor if _is_handle(tensor) else next(rest) for tensor in tensors]
    for variable, value in zip(variables, rest, strict=True):
        if variable in values:
            value.quantization = values[variable].quantization
        values[variable] = value
    return results


def _check_handles(emit: Emitter, some: Sequence[Tensor], others: Sequence[Tensor]) -> None:
    handles = emit.scope.store.handles
    for one, other in zip(some, others, strict=True):
        if _is_handle(one) != _is_handle(other) or handles.get(one) != handles.get(other):
            raise UnsupportedError("a handle whose variable depends on the run")


def _is_handle(tensor: Tensor) -> bool:
    return tensor.dtype == np.void
