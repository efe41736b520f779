"""Operators that are defined as a few standard layers, and so need no meaning and no kernel.

An expansion is written like a meaning: inputs by position, attributes as keywords with defaults.
Its first parameter makes the layers, and it gives a tensor, or a tuple for several outputs.

    @composite("com.microsoft.BiasGelu")
    def bias_gelu(emit: Emitter, x: Tensor, bias: Tensor) -> Tensor:
        return emit("Gelu", emit("Add", x, bias))
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from manylane.errors import ModelError, UnsupportedError
from manylane.faults import blame
from manylane.graph import Array, Layer, Tensor, Unknown
from manylane.operators.application import compute, make_layer
from manylane.operators.definition import OPERATORS, Catalogue, Meaning, Operator
from manylane.operators.elements import REALS, Elements, family
from manylane.operators.foresight import Foresight
from manylane.operators.signature import check_arguments

Operand: TypeAlias = Tensor | Array | Sequence[int] | float | None
Flag: TypeAlias = Literal[0, 1]
Results: TypeAlias = tuple[Tensor | None, ...]


class Emitter:
    """Collects the layers of one expansion.

    Among a layer's inputs, a float becomes a constant of the type of the last tensor among them,
    and an int, or a list of ints, a constant of int64.
    """

    def __init__(
        self, name: str, outputs: Sequence[str], certain: bool, foresight: Foresight
    ) -> None:
        self.layers: list[Layer] = []
        self._name, self._outputs, self._certain = name, outputs, certain
        self._foresight = foresight

    def __call__(self, op: str, *inputs: Operand, **attributes: Any) -> Tensor:
        return self.several(1, op, *inputs, **attributes)[0]

    def several(self, count: int, op: str, *inputs: Operand, **attributes: Any) -> list[Tensor]:
        tensors = [each for each in inputs if isinstance(each, Tensor)]
        operands = [_as_tensor(each, tensors) for each in inputs]
        name = f"{self._name}/{op}_{len(self.layers)}"
        layer = make_layer(
            op, operands, attributes, outputs=count, name=name, certain=self._certain
        )
        layer.sources = (self._name,)
        self.layers.append(layer)
        self._foresight.note(layer)
        return layer.outputs

    def decoded(self, op: str, *inputs: Tensor | None, **attributes: Any) -> Tensor:
        """Unpacks weights, at once if they are constants: they grow more than folding allows."""
        result = self(op, *inputs, **attributes)
        layer = self.layers[-1]
        if any(self._foresight.value(each) is None for each in layer.operands):
            return result
        values = [each and self._foresight.value(each) for each in layer.inputs]
        return Tensor.constant(compute(OPERATORS[op], values, self.layers.pop().attributes)[0])

    def wants(self, slot: int) -> bool:
        """Whether the model asks for an optional output."""
        return slot < len(self._outputs) and bool(self._outputs[slot])

    def cast(self, x: Tensor, dtype: Any) -> Tensor:
        return x if x.dtype == dtype else self("Cast", x, to=np.dtype(dtype))

    def add(self, x: Tensor, addend: Tensor | None) -> Tensor:
        return x if addend is None else self("Add", x, addend)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else self("Mul", x, float(factor))

    def length(self, x: Tensor, axis: int) -> Tensor:
        """The length of an axis, as a scalar."""
        return self("Gather", self("Shape", x), axis)

    def indices(self, x: Tensor, axis: int) -> Tensor:
        """0, 1, 2, ... along an axis."""
        return self("Range", 0, self.length(x, axis), 1)


class Composite(Operator):
    """An operator whose `compute` is an expansion."""

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return dict(list(inspect.signature(self.compute).parameters.items())[1:])


COMPOSITES = Catalogue()
"""Importers look here first: a name that `OPERATORS` has too is narrowed to what that takes."""


def composite(*names: str) -> Callable[[Meaning], Meaning]:
    """Adds the decorated expansion to `COMPOSITES`."""

    def define(expansion: Meaning) -> Meaning:
        COMPOSITES.defined.update({name: Composite(name, expansion) for name in names})
        return expansion

    return define


def integers(values: Any, dtype: DTypeLike) -> Array:
    try:
        return np.array(values, dtype)
    except OverflowError:
        raise ModelError(f"one of {values!r:.80} is out of range for {np.dtype(dtype)}") from None


def refuse(op: str, **inputs: Tensor | None) -> None:
    """For the optional inputs that an expansion does not implement."""
    if given := [name for name, tensor in inputs.items() if tensor is not None]:
        raise UnsupportedError(f"input {', '.join(given)} of {op}")


def slots(inputs: Sequence[Tensor | None], count: int) -> list[Tensor | None]:
    """An expansion's trailing inputs, with None for those that are left out."""
    if len(inputs) > count:
        raise ModelError(f"it has {len(inputs) - count} inputs more than it takes")
    return [*inputs, *[None] * (count - len(inputs))]


def expand(
    op: str,
    inputs: Sequence[Tensor | None],
    attributes: Mapping[str, Any],
    *,
    outputs: Sequence[str],
    foresight: Foresight,
    name: str = "",
    certain: bool = True,
) -> tuple[list[Layer], list[Tensor | None]]:
    """The layers that stand for a composite, and a tensor for each of `outputs` that has a name."""
    definition, emit = COMPOSITES[op], Emitter(name, outputs, certain, foresight)
    node = Layer(op, list(inputs), [], definition.defaults | dict(attributes), name)
    while node.inputs and node.inputs[-1] is None:
        node.inputs.pop()
    check_arguments(node, definition)
    try:
        with blame(node, ModelError), np.errstate(all="ignore"):
            results = definition.compute(emit, *node.inputs, **node.attributes)
    except Unknown:
        given = ", ".join(map(repr, node.operands))
        raise UnsupportedError(f"{op} with a rank or size that only a run tells: {given}") from None
    results = results if isinstance(results, tuple) else (results,)
    tensors: list[Tensor | None] = [None] * len(outputs)
    for slot in filter(emit.wants, range(len(outputs))):
        if slot >= len(results) or results[slot] is None:
            raise UnsupportedError(f"output {slot} of {op}")
        made = any(results[slot] in layer.outputs for layer in emit.layers)
        tensor = results[slot] if made and results[slot] not in tensors else None
        tensors[slot] = tensor = tensor or emit("Identity", results[slot])
        tensor.name = outputs[slot]
    if len(emit.layers) == 1:
        emit.layers[0].name = name
    return emit.layers, tensors


def _as_tensor(operand: Operand, tensors: list[Tensor]) -> Tensor | None:
    if operand is None or isinstance(operand, Tensor):
        return operand
    if isinstance(operand, np.ndarray):
        return Tensor.constant(operand)
    if not isinstance(operand, float):
        return Tensor.constant(integers(operand, np.int64))
    if (family(like := tensors[-1].dtype) or Elements.STRINGS) not in REALS:
        raise ModelError(f"{tensors[-1]!r} must hold numbers")
    return Tensor.constant(np.array(operand).astype(like))
