"""Computing layers of constants at load, within the limits on folding."""

from __future__ import annotations

import math
from collections.abc import Iterable

from manylane.errors import ModelError
from manylane.faults import blame
from manylane.graph import Layer, Tensor, subgraphs
from manylane.limits import MAX_FOLDED_BYTES, MAX_FOLDED_OPERATIONS, MAX_TENSOR_BYTES
from manylane.operators.application import evaluate
from manylane.operators.definition import OPERATORS
from manylane.operators.traits import DECODERS, WINDOWED


class Allowance:
    """Bounds the bytes and the arithmetic that one pass of folding over a model may take."""

    def __init__(self) -> None:
        self._bytes = 4 * MAX_FOLDED_BYTES
        self._operations = MAX_FOLDED_OPERATIONS
        self._granted: set[Tensor] = set()

    def grant(self, tensors: Iterable[Tensor]) -> None:
        """Makes room in proportion to the constants among `tensors`, which are the model's own."""
        for tensor in tensors:
            if tensor.value is not None and tensor not in self._granted:
                self._granted.add(tensor)
                self._bytes += 4 * tensor.value.nbytes

    def fold(self, layer: Layer, growth: int = MAX_FOLDED_BYTES) -> list[Tensor] | None:
        """The outputs as constants, if the inputs are, unless they add more than `growth` bytes."""
        if not layer.is_constant or not is_foldable(layer):
            return None
        given = sum(tensor.array.nbytes for tensor in layer.operands)
        # Widening half-precision weights always fits.
        room = min(given * (2 if layer.op == "Cast" else 1) + growth, self._bytes)
        if layer.op in DECODERS:
            room = MAX_TENSOR_BYTES
        if sum(map(_expected_bytes, layer.outputs)) > room:
            return None
        if (operations := _operations(layer)) > self._operations:
            return None
        self._operations -= operations
        values = [None if tensor is None else tensor.value for tensor in layer.inputs]
        with blame(layer, ModelError):
            results = evaluate(layer.op, values, layer.attributes)[: len(layer.outputs)]
            if len(results) < len(layer.outputs):
                raise ModelError(f"it has {len(layer.outputs)} outputs, and gives {len(results)}")
        constants = [
            Tensor.constant(r, t.name) for r, t in zip(results, layer.outputs, strict=True)
        ]
        if layer.op in DECODERS:
            self.grant(constants)
            return constants
        size = sum(result.nbytes for result in results)
        self._bytes -= size
        return constants if size <= room else None


def is_foldable(layer: Layer) -> bool:
    """Whether constant inputs would make the outputs constants. A subgraph may run for ever."""
    plain = all(tensor.kind == "tensor" for tensor in layer.outputs)
    return plain and OPERATORS[layer.op].pure and not subgraphs(layer)


def _expected_bytes(tensor: Tensor) -> int:
    known = [dim for dim in tensor.shape or () if isinstance(dim, int)]
    return math.prod(known) * tensor.dtype.itemsize


def _operations(layer: Layer) -> int:
    """An upper bound, for the layers whose work can far outgrow their bytes."""
    sizes = [tensor.array.size for tensor in layer.operands]
    results = _expected_bytes(layer.outputs[0]) // layer.outputs[0].dtype.itemsize
    if layer.op in ("Gemm", "MatMul", "MatMulInteger"):
        depth = max(layer.operand(0).array.shape[-2 if layer.op == "Gemm" else -1 :])
        return results * depth
    if layer.op == "Einsum":
        return math.prod(sizes)
    return results * max(sizes) if layer.op in WINDOWED else 0
