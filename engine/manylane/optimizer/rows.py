"""Proves that a graph treats each row of a batch alone, so that requests can be merged.

A tensor is *batched* if it depends on the inputs' data or on their number of rows. Such a tensor
must have one axis whose length is a multiple of that number, with the rows one after another
along it. The symbolic shapes tell which axis that is. What is left to show, for each layer, is
that it does not work along that axis.
"""

from __future__ import annotations

import math
from collections import defaultdict

from manylane.errors import UnsupportedError
from manylane.graph import Dim, Graph, Layer, Shape, Tensor, Unknown, dims
from manylane.operators import OPERATORS
from manylane.operators.traits import (
    ALONG_AXIS,
    ELEMENTWISE,
    QUANTIZERS,
    REDUCTIONS,
    RESHAPES,
    ROW_BY_ROW,
)
from manylane.optimizer.axes import axis_of, padding, reduced_axes, sliced_axes
from manylane.optimizer.quantized import is_per_tensor

_COUNT_SLOTS = {"ConstantOfShape": [0], "Expand": [1], "Reshape": [1], "Resize": [3]}
"""Where a list of dimensions only says what shape the output has."""


def prove_rows_independent(graph: Graph) -> None:
    """Raises `UnsupportedError`, with the reason, if merging requests might change an answer.

    Requests are joined along axis 0 of every input, and split along axis 0 of every output. The
    passes must have run.
    """
    proof = _Proof(graph)
    for layer in graph.layers:
        try:
            proof.follow(layer)
        except Unknown:
            raise _refusal(f"{layer} has shapes that are not known until it runs") from None
    for tensor in graph.outputs:
        if proof.axes.get(tensor) != 0 or proof.shape(tensor)[0] != proof.rows:
            raise _refusal(f"axis 0 of output {tensor.name!r} is not the batch")


def _refusal(reason: str) -> UnsupportedError:
    return UnsupportedError(f"the rows may not be independent: {reason}")


class _Proof:
    def __init__(self, graph: Graph) -> None:
        self.rows = dims.unknown("batch")
        self.axes: dict[Tensor, int] = {}
        """Where each batched tensor has its rows."""
        self._counts: set[Tensor] = set()
        """The lists of dimensions that mention the number of rows."""
        self._symbols: set[dims.Symbol] = set(dims.symbols(self.rows))
        self._others: defaultdict[dims.Symbol, Dim] = defaultdict(dims.unknown)
        for tensor in graph.inputs:
            if not tensor.shape:
                raise _refusal(f"input {tensor.name!r} has no axis 0")
            if isinstance(tensor.shape[0], int):
                raise _refusal(f"axis 0 of input {tensor.name!r} is fixed at {tensor.shape[0]}")
            self._symbols.update(dims.symbols(tensor.shape[0]))
            self.axes[tensor] = 0

    def shape(self, tensor: Tensor) -> Shape:
        """A tensor's shape, in which all the inputs have the same number of rows."""
        return tuple(dims.substitute(dim, self._stand_in) for dim in tensor.dims)

    def follow(self, layer: Layer) -> None:
        if not OPERATORS[layer.op].pure:
            raise _refusal(f"{layer} is random")
        if layer.op == "Dimensions":
            if any(map(self._mentions_rows, layer.attributes["expressions"])):
                self._counts.add(layer.output)
            return
        if not any(tensor in self.axes or tensor in self._counts for tensor in layer.operands):
            return
        if layer.op == "DynamicQuantizeLinear":
            raise _refusal(f"{layer} takes one scale from all the rows")
        counted = [slot for slot, tensor in enumerate(layer.inputs) if tensor in self._counts]
        if counted not in ([], _COUNT_SLOTS.get(layer.op)):
            raise _refusal(f"{layer} computes with the number of rows")
        self.axes.update({tensor: self._batch_axis(layer, tensor) for tensor in layer.outputs})
        if not self._keeps_rows_apart(layer):
            raise _refusal(f"{layer} may mix them")

    def _stand_in(self, symbol: dims.Symbol) -> Dim:
        return self.rows if symbol in self._symbols else self._others[symbol]

    def _mentions_rows(self, dim: Dim) -> bool:
        return not self._symbols.isdisjoint(dims.symbols(dim))

    def _batch_axis(self, layer: Layer, tensor: Tensor) -> int:
        shape = self.shape(tensor)
        found = [axis for axis, dim in enumerate(shape) if self._mentions_rows(dim)]
        if len(found) != 1 or self._mentions_rows(shape[found[0]] // self.rows):
            raise _refusal(f"{layer} does not keep them along one axis")
        return found[0]

    def _keeps_rows_apart(self, layer: Layer) -> bool:
        batched = [slot for slot, tensor in enumerate(layer.inputs) if tensor in self.axes]
        if layer.op in ELEMENTWISE or layer.op in ("ConstantOfShape", "Expand"):
            return self._aligned(*layer.operands, layer.output)
        if layer.op == "Concat":
            axes = {self.axes.get(tensor) for tensor in layer.operands}
            return axes == {self.axes[layer.output]} and axis_of(layer) not in axes
        if layer.op == "MatMul":
            a, b = layer.operands
            sums_rows = self.axes.get(a) == a.rank - 1 or self.axes.get(b) == max(b.rank - 2, 0)
            return not sums_rows and self._aligned(a, b)
        if layer.op in ("GRU", "LSTM", "RNN"):
            return self._recurrence_keeps_rows_apart(layer)
        if layer.op == "Gather" and batched == [1]:
            return True
        return batched == [0] and self._leaves_axis_alone(layer, self.axes[layer.operand(0)])

    def _aligned(self, *tensors: Tensor) -> bool:
        """Whether broadcasting pairs each row with itself."""
        return len({self.axes[x] - x.rank for x in tensors if x in self.axes}) == 1

    def _recurrence_keeps_rows_apart(self, layer: Layer) -> bool:
        axis = 1 - layer.attributes["layout"]
        expected = {0: axis, 4: 0, 5: axis, 6: axis}
        return all(
            tensor is None or self.axes.get(tensor) == expected.get(slot)
            for slot, tensor in enumerate(layer.inputs)
        )

    def _leaves_axis_alone(self, layer: Layer, axis: int) -> bool:
        """For a layer whose first input alone is batched."""
        x, op = layer.operand(0), layer.op
        before, after = self.shape(x), self.shape(layer.output)
        if op in RESHAPES:
            return math.prod(before[:axis]) == math.prod(after[: self.axes[layer.output]])
        if op in ROW_BY_ROW:
            return axis == 0 and x.rank > 1
        if op in ALONG_AXIS or op == "Gather":
            return axis != axis_of(layer)
        if op in REDUCTIONS:
            return axis not in reduced_axes(layer)
        if op in QUANTIZERS:
            return is_per_tensor(layer) or (axis != axis_of(layer) and layer.operand(1).rank == 1)
        match op:
            case "Transpose":
                return True
            case "LayerNormalization" | "RMSNormalization" | "tflite.QuantizeRows":
                return axis < axis_of(layer)
            case "CumSum":
                return axis != layer.operand(1).array.item() % x.rank
            case "Slice":
                return axis not in sliced_axes(layer)
            case "Pad":
                return padding(layer)[axis] == (0, 0)
            case "Resize" | "Tile":
                crops = "tf_crop_and_resize" in layer.attributes.values()
                return before[axis] == after[axis] and not crops
        return False
