"""Removes layers that do nothing, or that do what another has done."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from manylane.derivations import derivation
from manylane.graph import Array, Graph, Layer, Tensor, dims, scalar
from manylane.operators import OPERATORS
from manylane.operators.traits import ELEMENTWISE, RESHAPES
from manylane.optimizer.axes import axis_of, padding, permutation
from manylane.optimizer.quantized import remove_requantization
from manylane.optimizer.rewriter import Replacement, Rewriter, Rule, Rules, rule
from manylane.optimizer.shapes import reshaped, to_dimensions

_SMALL_BYTES = 1024
"""Constants up to this size count as the same if their contents are."""
_MOST_COMPARED = 16


def clean_up(graph: Graph) -> bool:
    has_symbols = any(y.symbolic is not None for layer in graph.layers for y in layer.outputs)
    is_simpler = (_MEASURING if has_symbols else _SIMPLIFYING).rewrite(graph)
    kinds = {(x.op, *[t for t in x.inputs if t and t.value is None]) for x in graph.layers}
    may_repeat = len(kinds) < len(graph.layers)
    return (may_repeat and Rewriter(graph).sweep(Duplicates())) or is_simpler


def transposed(rewriter: Rewriter, x: Tensor, order: tuple[int, ...]) -> Tensor:
    """`x` with its axes in another order, in at most one step from where they were last moved."""
    if earlier := rewriter.producer(x, "Transpose"):
        before = permutation(earlier)
        x, order = earlier.operand(0), tuple(before[axis] for axis in order)
    return x if order == tuple(sorted(order)) else rewriter.add("Transpose", x, perm=order)


class Duplicates:
    """A change that merges layers which compute the same thing."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, list[Layer]] = {}

    def __call__(self, rewriter: Rewriter, layer: Layer) -> Replacement:
        if not OPERATORS[layer.op].pure:
            return None
        attributes = tuple(map(_attribute_key, layer.attributes.values()))
        key = (layer.op, len(layer.outputs), attributes, *map(_tensor_key, layer.inputs))
        alike = self._seen.setdefault(key, [])
        for earlier in alike[-_MOST_COMPARED:]:
            if rewriter.producer(earlier.output) and all(map(_same, earlier.inputs, layer.inputs)):
                return earlier.outputs
        alike.append(layer)
        return None


def _tensor_key(tensor: Tensor | None) -> Hashable:
    if tensor is None or tensor.value is None or tensor.value.nbytes > _SMALL_BYTES:
        return tensor
    # What may be weights is compared in pairs, so that a template needs to know only the outcome.
    is_weight = tensor.dtype != np.int64 and not tensor.dtype.hasobject
    return (tensor.dtype, tensor.value.shape) if is_weight else _attribute_key(tensor.value)


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    """For tensors of one key."""
    return a is b or bool(a and b and _same_bits(a.array, b.array))


@derivation
def _same_bits(a: Array, b: Array) -> bool:
    return a.tobytes() == b.tobytes()


def _attribute_key(value: Any) -> Hashable:
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, np.ndarray):
        if value.nbytes > _SMALL_BYTES or value.dtype.hasobject:
            return id(value)
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, float):
        return value.hex()  # tells 0.0 from -0.0
    if isinstance(value, list | tuple):
        return tuple(map(_attribute_key, value))
    return value if isinstance(value, Hashable) else id(value)


@rule("Identity", "Concat", "Max", "Mean", "Min", "Sum")
def _of_one_input(_: Rewriter, layer: Layer) -> Replacement:
    return layer.operand(0) if len(layer.inputs) == 1 else None


@rule("Dropout")
def _idle_dropout(rewriter: Rewriter, layer: Layer) -> Replacement:
    training = scalar(layer.input(2), False) is not False
    return None if training or any(map(rewriter.is_read, layer.outputs[1:])) else layer.operand(0)


@rule("Cast")
def _to_same_type(_: Rewriter, layer: Layer) -> Replacement:
    """A cast to an 8-bit float saturates infinities, even from the same type."""
    x = layer.operand(0)
    return x if x.dtype == layer.output.dtype and "float8" not in x.dtype.name else None


@rule(RESHAPES, "Div", "Expand", "Mul", "Slice", "Tile")
def _to_same_shape(_: Rewriter, layer: Layer) -> Replacement:
    if layer.op in ("Div", "Mul") and not ((by := layer.operand(1).array).size == 1 and by == 1):
        return None
    if layer.op == "Slice" and (steps := layer.input(4)) and (steps.array != 1).any():
        return None
    return x if (x := layer.operand(0)).dims == layer.output.dims else None


@rule("Pad")
def _without_padding(_: Rewriter, layer: Layer) -> Replacement:
    return None if any(map(any, padding(layer))) else layer.operand(0)


@rule(ELEMENTWISE)
def _mask_before_its_cut(rewriter: Rewriter, layer: Layer) -> Replacement:
    """Each layer of a decoder cuts the mask to its own keys, which are all, and makes a bias of it.

    Biases that are made first are duplicates.
    """
    cut = rewriter.producer(layer.operand(0), "Slice")
    if not cut or cut.output.dtype != np.bool_ or cut.output.dims != layer.output.dims:
        return None
    is_alone = all(x.value is not None and x.size == 1 for x in layer.operands[1:])
    if not is_alone or not dims.look_alike(cut.operand(0).dims, cut.output.dims):
        return None
    (whole,) = rewriter.copy(layer, [cut.operand(0), *layer.inputs[1:]])
    return rewriter.copy(cut, [whole, *cut.inputs[1:]])


@rule("Transpose")
def _merge_transposes(rewriter: Rewriter, layer: Layer) -> Replacement:
    x, order = layer.operand(0), permutation(layer)
    if rewriter.producer(x, "Transpose") or order == tuple(sorted(order)):
        return transposed(rewriter, x, order)
    return None


@rule(RESHAPES)
def _merge_reshapes(rewriter: Rewriter, layer: Layer) -> Replacement:
    """Also gives a Reshape a constant target in place of one that is computed from shapes."""
    if earlier := rewriter.producer(layer.operand(0), RESHAPES):
        return reshaped(rewriter, earlier.operand(0), layer.output.dims)
    if layer.op == "Reshape" and layer.operand(1).symbolic is not None:
        return reshaped(rewriter, layer.operand(0), layer.output.dims)
    return None


@rule(RESHAPES)
def _transpose_between_reshapes(rewriter: Rewriter, layer: Layer) -> Replacement:
    """Leading axes that a Transpose leaves in place need not be regrouped around it."""
    transpose = rewriter.private_producer(layer.operand(0), "Transpose")
    earlier = rewriter.feeder(transpose, RESHAPES)
    if not transpose or not earlier:
        return None
    x, order = earlier.operand(0), permutation(transpose)
    moved = len(order) - next((axis for axis, old in enumerate(order) if axis != old), 0)
    if x.rank < moved or not all(
        map(dims.same_unless_empty, x.dims[-moved:], earlier.output.dims[-moved:])
    ):
        return None
    order = (*range(x.rank - moved), *(axis + x.rank - len(order) for axis in order[-moved:]))
    if layer.output.dims != tuple(x.dims[axis] for axis in order):
        return None
    return transposed(rewriter, x, order)


@rule("Transpose")
def _softmax_between_transposes(rewriter: Rewriter, layer: Layer) -> Replacement:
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


@rule("LayerNormalization", "MaxPool")
def _drop_unread_outputs(rewriter: Rewriter, layer: Layer) -> Replacement:
    """Kernels have no use for the indices of a maximum or the statistics of a normalization."""
    if len(layer.outputs) == 1 or any(map(rewriter.is_read, layer.outputs[1:])):
        return None
    return rewriter.add(layer.op, *layer.inputs, **layer.attributes)


SIMPLIFICATIONS: tuple[Rule, ...] = (
    _of_one_input,
    _idle_dropout,
    _to_same_type,
    _to_same_shape,
    _without_padding,
    _mask_before_its_cut,
    _merge_transposes,
    _transpose_between_reshapes,
    _merge_reshapes,
    _softmax_between_transposes,
    _drop_unread_outputs,
    remove_requantization,
)
_SIMPLIFYING = Rules(*SIMPLIFICATIONS)
_MEASURING = Rules(to_dimensions, *SIMPLIFICATIONS)
