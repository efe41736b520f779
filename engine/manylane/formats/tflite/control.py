"""Branches, loops, calls and resource variables."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from manylane.errors import ModelError, UnsupportedError
from manylane.formats.tflite.emitter import Emitter, translates
from manylane.formats.tflite.model import pick
from manylane.graph import Graph, Tensor
from manylane.graph.dims import unknown


@translates("STABLEHLO_COMPOSITE", "CALL_ONCE")
def call(emit: Emitter, *inputs: Tensor, index: int = 0) -> list[Tensor]:
    """Every run starts fresh, so what is called once is called in each run."""
    return emit.inline(index, inputs)


@translates("IF")
def if_(
    emit: Emitter, condition: Tensor, *inputs: Tensor, then_index: int = 0, else_index: int = 0
) -> list[Tensor]:
    def branch(index: int) -> Graph:
        inner = emit.nested()
        parameters = [parameter(tensor) for tensor in inputs]
        for inside, outside in zip(parameters, inputs, strict=True):
            emit.foresight.note_same(inside, outside)
        return inner.finish(parameters, inner.inline(index, parameters))

    branches = {"then_branch": branch(then_index), "else_branch": branch(else_index)}
    count, condition = len(emit.outputs), emit.reshape(condition)
    return emit.several("If", count, condition, *inputs, captures=len(inputs), **branches)


@translates("WHILE")
def while_(
    emit: Emitter, *initial: Tensor, condition_index: int = 0, body_index: int = 0
) -> list[Tensor]:
    """ONNX's loop takes its first condition as an input, and each later one from the body."""

    def holds(within: Emitter, values: Sequence[Tensor]) -> Tensor:
        if len(results := within.inline(condition_index, values)) != 1:
            raise ModelError(f"its condition has {len(results)} outputs")
        return within.reshape(results[0])

    inner = emit.nested()
    carried = [parameter(tensor) for tensor in initial]
    step = pick(emit.scope.model.subgraphs, body_index, "subgraph")
    if not len(step.inputs) == len(step.outputs) == len(initial):
        raise ModelError(f"its body must take and give {len(initial)} tensors")
    for slot, tensor in enumerate(carried):
        if step.inputs[slot] == step.outputs[slot]:  # as converters pass weights into a loop
            emit.foresight.note_same(tensor, initial[slot])
        else:  # its size may change from one iteration to the next
            tensor.shape = tensor.shape and tuple(unknown() for _ in tensor.shape)
    updated = inner.inline(body_index, carried)
    counters = [
        Tensor("iteration", np.dtype(np.int64), ()),
        Tensor("condition", np.dtype(bool), ()),
    ]
    body = inner.finish(counters + carried, [holds(inner, updated), *updated])
    return emit.several("Loop", len(initial), None, holds(emit, initial), *initial, body=body)


def parameter(argument: Tensor) -> Tensor:
    """The input of a subgraph that `argument` is passed to."""
    return Tensor(argument.name, argument.dtype, argument.shape, quantization=argument.quantization)


@translates("VAR_HANDLE")
def variable_handle(emit: Emitter, *, container: str = "", name: str = "") -> Tensor:
    return Tensor(f"{container}/{name}", np.dtype(np.void))


@translates("ASSIGN_VARIABLE")
def assign_variable(emit: Emitter, handle: Tensor, value: Tensor) -> list[Tensor]:
    _variables(emit)[_key(handle)] = value
    return []


@translates("READ_VARIABLE")
def read_variable(emit: Emitter, handle: Tensor) -> Tensor:
    if _key(handle) not in _variables(emit):
        raise ModelError(f"variable {handle.name!r} is read before it is assigned")
    return _variables(emit)[handle.name]


def _key(handle: Tensor) -> str:
    if handle.dtype != np.void:
        raise ModelError(f"its handle is of type {handle.dtype}")
    return handle.name


def _variables(emit: Emitter) -> dict[str, Tensor]:
    if emit.scope.variables is None:
        raise UnsupportedError("inside a branch or a loop")
    return emit.scope.variables
