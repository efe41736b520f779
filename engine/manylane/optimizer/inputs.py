"""Fixes the dimensions that a load's `input_shapes` gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import TypeAlias

from manylane.errors import ModelError, UsageError
from manylane.graph import Dim, Graph, Shape, Tensor, dims
from manylane.operators.application import check_size

InputShapes: TypeAlias = Mapping[str, Sequence[int | str | None]]
"""A size fixes a dimension. A name or None leaves it as the model has it."""


def apply_input_shapes(graph: Graph, shapes: InputShapes) -> None:
    if not isinstance(shapes, Mapping):
        raise UsageError(f"input_shapes must map input names to shapes, and is {shapes!r}")
    inputs = {tensor.name: tensor for tensor in graph.inputs}
    for name, shape in shapes.items():
        tensor = inputs.get(name) or inputs.get(graph.aliases.get(name, name))
        if tensor is None:
            raise UsageError(f"input_shapes names {name!r}, and the inputs are {list(inputs)}")
        try:
            tensor.shape = _narrowed(tensor, shape)
            check_size(tensor.shape, tensor.dtype.itemsize)
        except ModelError as error:
            raise UsageError(f"input_shapes gives {name!r} {shape!r}: {error}") from None


def _narrowed(tensor: Tensor, shape: Sequence[int | str | None]) -> Shape:
    if tensor.kind != "tensor":
        raise ModelError(f"that input is a {tensor.kind}")
    if not isinstance(shape, list | tuple):
        raise ModelError("a shape is a tuple of sizes")
    declared = tensor.shape
    if declared is None:
        declared = tuple(dims.symbol(tensor.name, axis) for axis in range(len(shape)))
    result = tuple(map(_dimension, declared, shape))
    if len(shape) != len(declared) or any(map(dims.differ, declared, result)):
        raise ModelError(f"the model has {list(map(dims.label, declared))}")
    return result


def _dimension(declared: Dim, given: object) -> Dim:
    if given is None or isinstance(given, str):
        return declared
    if isinstance(given, bool) or not isinstance(given, Integral):
        raise ModelError(f"{given!r} is not a size")
    return int(given)
