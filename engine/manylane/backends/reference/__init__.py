"""The `reference` backend: every operator's own meaning, in NumPy."""

from __future__ import annotations

from collections.abc import Sequence

from manylane.backends.interface import Backend, Workload
from manylane.backends.reference.blas import one_blas_thread
from manylane.errors import InputError
from manylane.faults import blame
from manylane.graph import Layer, TensorInfo, Value
from manylane.operators import OPERATORS, compute

__all__ = ["ReferenceBackend"]


class ReferenceBackend(Backend):
    name = "reference"

    def supports(self, layer: Layer) -> bool:
        return layer.op in OPERATORS and not layer.expansion

    def create_workload(
        self, layer: Layer, inputs: Sequence[TensorInfo | None], outputs: Sequence[TensorInfo]
    ) -> Workload:
        # The workload holds no tensor, so that it keeps no second copy of the weights alive.
        definition, attributes = OPERATORS[layer.op], layer.attributes
        description, count = repr(layer), len(outputs)

        def run(*values: Value) -> Sequence[Value]:
            with blame(description, InputError), one_blas_thread(values):
                return compute(definition, values, attributes)[:count]

        return run
