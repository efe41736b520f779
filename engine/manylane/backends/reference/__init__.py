"""The `reference` backend: every operator's own meaning, in NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from manylane.backends.interface import Backend, Workload
from manylane.backends.reference.blas import one_blas_thread
from manylane.errors import InputError
from manylane.executable import Block, Call, Segment
from manylane.faults import blame
from manylane.graph import Layer, TensorInfo, Value
from manylane.operators import OPERATORS, compute
from manylane.operators.traits import RESHAPES

__all__ = ["ReferenceBackend", "workloads_of"]


class ReferenceBackend(Backend):
    name = "reference"

    def supports(self, layer: Layer) -> bool:
        return layer.op in OPERATORS and not layer.expansion

    def create_workload(
        self, layer: Layer, inputs: Sequence[TensorInfo | None], outputs: Sequence[TensorInfo]
    ) -> Workload:
        return _workload(layer.op, layer.name, layer.attributes, len(outputs))


def workloads_of(body: Segment | Block) -> dict[Call, Workload]:
    """For an executable that has no graph, and all of whose calls are this backend's."""
    workloads: dict[Call, Workload] = {}
    for stage in body.stages if isinstance(body, Block) else ():
        if isinstance(call := stage.instruction, Call):
            for block in call.blocks.values():
                workloads |= workloads_of(block)
            if not call.blocks:
                op, name = call.layer.op, call.layer.name
                workloads[call] = _workload(op, name, call.attributes, len(stage.outputs))
    return workloads


def _workload(op: str, name: str, attributes: dict[str, Any], count: int) -> Workload:
    """It holds no tensor, so that it keeps no second copy of the weights alive."""
    definition, description = OPERATORS[op], f"{op} {name!r}"
    if definition.bind:
        meaning, blamed = definition.bind(**attributes), blame(description, InputError)

        def run_bound(*values: Value) -> Sequence[Value]:
            with blamed:
                results = meaning(*values)
            return results[:count] if isinstance(results, tuple) else [results]

        return run_bound

    def run(*values: Value) -> Sequence[Value]:
        with blame(description, InputError), one_blas_thread(values):
            return compute(definition, values, attributes)[:count]

    return _remembering_shape(run) if op in RESHAPES else run


def _remembering_shape(reshape: Workload) -> Workload:
    """Text pipelines reshape their strings, and the rule takes far longer than the view."""
    last: tuple[object, tuple[int, ...]] = None, ()

    def run(x: Value, *others: Value) -> Sequence[Value]:
        nonlocal last
        if not x.dtype.hasobject:
            return reshape(x, *others)
        question = x.shape, [each is None or each.tolist() for each in others]
        asked, shape = last
        if question == asked:
            return [x.reshape(shape)]
        results = reshape(x, *others)
        last = question, results[0].shape
        return results

    return run
