"""Removes layers that do nothing, or that do what another has done."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from manylane.graph import Dim, Graph, Layer, Tensor, dims
from manylane.operators import OPERATORS
from manylane.operators.traits import RESHAPES
from manylane.optimizer.axes import axis_of, padding, permutation
from manylane.optimizer.quantized import remove_requantization
from manylane.optimizer.rewriter import Replacement, Rewriter, Rule, rewrite, scalar
from manylane.optimizer.shapes import reshaped, to_dimensions

_SMALL_BYTES = 1024
"""Constants up to this size count as the same if their contents are."""


def clean_up(graph: Graph) -> None:
    rewrite(graph, to_dimensions, *SIMPLIFICATIONS)
    rewrite(graph, Duplicates())


def transposed(rewriter: Rewriter, x: Tensor, order: tuple[int, ...]) -> Tensor:
    """`x` with its axes in another order, in at most one step from where they were last moved."""
    if earlier := rewriter.producer(x, "Transpose"):
        before = permutation(earlier)
        x, order = earlier.operand(0), tuple(before[axis] for axis in order)
    return x if order == tuple(sorted(order)) else rewriter.add("Transpose", x, perm=order)


class Duplicates:
    """A rule that merges layers which compute the same thing."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, Layer] = {}

    def __call__(self, rewriter: Rewriter, layer: Layer) -> Replacement:
        if not OPERATORS[layer.op].pure:
            return None
        attributes = tuple(map(_attribute_key, layer.attributes.values()))
        key = (layer.op, len(layer.outputs), attributes, *map(_tensor_key, layer.inputs))
        earlier = self._seen.get(key)
        if earlier and rewriter.producer(earlier.output):
            return earlier.outputs
        self._seen[key] = layer
        return None


def _tensor_key(tensor: Tensor | None) -> Hashable:
    if tensor is None or tensor.value is None or tensor.value.nbytes > _SMALL_BYTES:
        return tensor
    return _attribute_key(tensor.value)


def _attribute_key(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        if value.nbytes > _SMALL_BYTES or value.dtype.hasobject:
            return id(value)
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, float):
        return value.hex()  # tells 0.0 from -0.0
    if isinstance(value, list | tuple):
        return tuple(map(_attribute_key, value))
    return value if isinstance(value, Hashable) else id(value)


def _remove_no_op(rewriter: Rewriter, layer: Layer) -> Replacement:
    return layer.operand(0) if _does_nothing(rewriter, layer) else None


def _does_nothing(rewriter: Rewriter, layer: Layer) -> bool:
    match layer.op:
        case "Identity":
            return True
        case "Dropout":
            training = layer.input(2) is not None and scalar(layer.input(2)) is not False
            return not training and not any(map(rewriter.is_read, layer.outputs[1:]))
        case "Cast":
            # A cast to an 8-bit float saturates infinities, even from the same type.
            same = layer.operand(0).dtype == layer.output.dtype
            return same and "float8" not in layer.output.dtype.name
        case "Concat" | "Max" | "Mean" | "Min" | "Sum":
            return len(layer.inputs) == 1
        case _ if layer.is_a(RESHAPES, "Expand", "Tile"):
            return layer.operand(0).dims == layer.output.dims
        case "Slice":
            forwards = layer.input(4) is None or bool((layer.operand(4).array == 1).all())
            return forwards and layer.operand(0).dims == layer.output.dims
        case "Pad":
            return all(pair == (0, 0) for pair in padding(layer))
        case "Mul" | "Div":
            return scalar(layer.input(1)) == 1 and layer.operand(0).dims == layer.output.dims
    return False


def _merge_transposes(rewriter: Rewriter, layer: Layer) -> Replacement:
    if layer.op != "Transpose":
        return None
    x, order = layer.operand(0), permutation(layer)
    if rewriter.producer(x, "Transpose") or order == tuple(sorted(order)):
        return transposed(rewriter, x, order)
    return None


def _merge_reshapes(rewriter: Rewriter, layer: Layer) -> Replacement:
    """Also gives a Reshape a constant target in place of one that is computed from shapes."""
    if layer.op not in RESHAPES:
        return None
    if earlier := rewriter.producer(layer.operand(0), RESHAPES):
        return reshaped(rewriter, earlier.operand(0), layer.output.dims)
    if layer.op == "Reshape" and layer.operand(1).symbolic is not None:
        return reshaped(rewriter, layer.operand(0), layer.output.dims)
    return None


def _transpose_between_reshapes(rewriter: Rewriter, layer: Layer) -> Replacement:
    """Leading axes that a Transpose leaves in place need not be regrouped around it."""
    if layer.op not in RESHAPES:
        return None
    transpose = rewriter.private_producer(layer.operand(0), "Transpose")
    earlier = rewriter.feeder(transpose, RESHAPES)
    if not transpose or not earlier:
        return None
    x, order = earlier.operand(0), permutation(transpose)
    moved = len(order) - next((axis for axis, old in enumerate(order) if axis != old), 0)
    if x.rank < moved or not all(
        map(_same_unless_empty, x.dims[-moved:], earlier.output.dims[-moved:])
    ):
        return None
    order = (*range(x.rank - moved), *(axis + x.rank - len(order) for axis in order[-moved:]))
    if layer.output.dims != tuple(x.dims[axis] for axis in order):
        return None
    return transposed(rewriter, x, order)


def _same_unless_empty(dim: Dim, other: Dim) -> bool:
    """Whether they are equal if `dim` is not 0. If it is, there are no elements to misplace."""
    return dims.vanishes_with(other - dim, dims.maximum(1 - dim, 0))


def _softmax_between_transposes(rewriter: Rewriter, layer: Layer) -> Replacement:
    if layer.op != "Transpose":
        return None
    softmax = rewriter.private_producer(layer.operand(0), "LogSoftmax", "Softmax")
    earlier = rewriter.feeder(softmax, "Transpose")
    if (
        not softmax
        or not earlier
        or permutation(earlier)[axis_of(softmax)] != layer.output.rank - 1
    ):
        return None
    (result,) = rewriter.copy(softmax, earlier.inputs, axis=-1)
    order = tuple(permutation(earlier)[axis] for axis in permutation(layer))
    return transposed(rewriter, result, order)


def _cast_to_known_type(rewriter: Rewriter, layer: Layer) -> Replacement:
    if layer.op != "CastLike":
        return None
    return rewriter.add("Cast", layer.operand(0), to=layer.output.dtype, **layer.attributes)


def _drop_unread_outputs(rewriter: Rewriter, layer: Layer) -> Replacement:
    """Kernels have no use for the indices of a maximum or the statistics of a normalization."""
    if layer.op not in ("LayerNormalization", "MaxPool") or len(layer.outputs) == 1:
        return None
    if any(map(rewriter.is_read, layer.outputs[1:])):
        return None
    return rewriter.add(layer.op, *layer.inputs, **layer.attributes)


SIMPLIFICATIONS: tuple[Rule, ...] = (
    _remove_no_op,
    _merge_transposes,
    _transpose_between_reshapes,
    _merge_reshapes,
    _softmax_between_transposes,
    _cast_to_known_type,
    _drop_unread_outputs,
    remove_requantization,
)
