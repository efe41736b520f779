"""Applying an operator: to tensors, which infers, and to values, which computes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from manylane.derivations import derivation
from manylane.errors import ModelError
from manylane.faults import blame
from manylane.graph import Array, Dim, Layer, Shape, Tensor, Unknown, Value, dims
from manylane.limits import MAX_RANK, MAX_TENSOR_BYTES
from manylane.operators.definition import OPERATORS, Operator

_WIDEST_ELEMENT = 16


def infer(layer: Layer, *, certain: bool = True) -> None:
    """Sets the kinds, types and shapes of a layer's outputs from its inputs.

    For a layer that is not `certain` to run, shapes that do not fit are left open, and fail later.
    """
    if layer.expansion:
        for each in layer.expansion:
            infer(each, certain=certain)
        return
    definition, count = OPERATORS[layer.op], len(layer.outputs)
    with blame(layer, ModelError):
        dtypes = definition.dtype(*layer.inputs, **layer.attributes)
        kinds: Any = definition.kind
        if callable(kinds):
            kinds = kinds(*layer.inputs, **layer.attributes)
        try:
            shapes = _inferred_shapes(definition, layer)
        except ModelError:
            if certain:
                raise
            shapes = None
        for listed in (shapes, dtypes):
            if isinstance(listed, list) and count > len(listed):
                raise ModelError(f"it has {count} outputs, and can have 1 to {len(listed) or 1}")
        for slot, tensor in enumerate(layer.outputs):
            tensor.dtype = np.dtype(_of_output(dtypes, slot))
            tensor.kind = _of_output(kinds, slot)
            tensor.shape = None if shapes is None else shapes[slot]
            check_size(tensor.shape or (), tensor.dtype.itemsize)


def is_misfit(layer: Layer) -> bool:
    """Whether its shapes were left open because its inputs do not fit, so that it cannot run."""
    if layer.outputs and layer.outputs[0].shape is None and not layer.expansion:
        try:
            _inferred_shapes(OPERATORS[layer.op], layer)
        except ModelError:
            return True
    return False


def _inferred_shapes(definition: Operator, layer: Layer) -> Sequence[Shape | None] | None:
    try:
        if definition.outline is not None:
            shapes: Any = definition.outline(*layer.inputs, **layer.attributes)
            return shapes if isinstance(shapes, list) else [shapes]
        return output_shapes(definition, layer.inputs, layer.attributes)
    except Unknown:
        with suppress(Unknown):
            return _shapes_without_values(definition, layer)
    return None


def _shapes_without_values(definition: Operator, layer: Layer) -> Sequence[Shape | None]:
    """What can be told of the shapes when only a run will give the values that decide them."""
    inputs, guesses = list(layer.inputs), set[Any]()
    for slot in definition.shaped_by:
        tensor = layer.input(slot)
        if tensor is None or tensor.shape is None or tensor.dtype.kind not in "iu":
            continue
        hidden = tensor.value is None and tensor.symbolic is None
        if hidden and isinstance(tensor.size, int) and tensor.size <= 2 * MAX_RANK:
            values = np.empty(tensor.size, object)
            # A symbol is a length, whereas these may have either sign.
            values[:] = [dims.unknown() - dims.unknown() for _ in values]
            guesses.update(symbol for value in values for symbol in dims.symbols(value))
            inputs[slot] = replace(tensor, symbolic=values.reshape(tensor.shape))

    def forget(dim: Dim) -> Dim:
        return dim if guesses.isdisjoint(dims.symbols(dim)) else dims.unknown()

    if not guesses:
        raise Unknown
    shapes = output_shapes(definition, inputs, layer.attributes)
    return [shape and tuple(map(forget, shape)) for shape in shapes]


def output_shapes(
    definition: Operator, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any]
) -> Sequence[Any]:
    """The shape (or None) of each output that the operator can have. May raise `Unknown`."""
    shapes = definition.shape(*inputs, **attributes) if definition.shape else None
    if shapes is None:
        raise Unknown
    return shapes if isinstance(shapes, list) else [shapes]


def check_size(shape: Shape, itemsize: int) -> None:
    """Refuses a shape that is invalid or past the limits, however its symbols turn out."""
    nbytes = itemsize
    if len(shape) > MAX_RANK:
        raise ModelError(f"a tensor has {len(shape)} dimensions, and the limit is {MAX_RANK}")
    for dim in shape:
        if isinstance(dim, int) and dim:
            if dim < 0:
                raise ModelError(f"shape {list(shape)} has a negative dimension")
            nbytes *= dim
    if nbytes > MAX_TENSOR_BYTES:
        raise ModelError(f"shape {list(shape)} is past the limit of {MAX_TENSOR_BYTES:,} bytes")


def compute(definition: Operator, values: Sequence[Value], attributes: Mapping[str, Any]) -> Any:
    """The outputs of an operator without subgraphs, as a list. Sizes are checked first."""
    least = definition.arity[0]  # None in a required slot is an empty optional.
    if all(isinstance(v, np.ndarray) or (v is None and at >= least) for at, v in enumerate(values)):
        tensors = [None if value is None else Tensor.constant(value) for value in values]
        with suppress(Unknown):
            _check_outputs(definition, tensors, attributes)
    with np.errstate(all="ignore"):
        results = definition.compute(*map(_with_plain_truth, values), **attributes)
    results = results if isinstance(results, tuple) else (results,)
    return [np.asarray(value) if isinstance(value, np.generic) else value for value in results]


@derivation
def evaluate(op: str, values: Sequence[Value], attributes: Mapping[str, Any]) -> list[Array]:
    """`compute` for constants, at load."""
    return compute(OPERATORS[op], values, attributes)


def _with_plain_truth(value: Value) -> Value:
    """NumPy takes any byte but zero for True, and casts and views of `ml_dtypes` do not."""
    if isinstance(value, np.ndarray) and value.dtype == bool:
        return np.asarray(value.view(np.uint8) != 0)
    return value


def _check_outputs(
    definition: Operator, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any]
) -> None:
    if definition.outline is not None:
        definition.outline(*inputs, **attributes)
    for slot, shape in enumerate(output_shapes(definition, inputs, attributes)):
        check_size(shape or (), 1)
        # The type rule is asked only where its answer can matter.
        if shape and math.prod(shape) * _WIDEST_ELEMENT > MAX_TENSOR_BYTES:
            dtypes = definition.dtype(*inputs, **attributes)
            check_size(shape, np.dtype(_of_output(dtypes, slot)).itemsize)


def _of_output(answers: Any, slot: int) -> Any:
    """A type or kind rule gives one answer for all outputs, or a list."""
    return answers[slot] if isinstance(answers, list) else answers
