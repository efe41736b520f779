"""Builds a graph in Python, layer by layer. `docs/graphs.md` shows how."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeAlias, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from manylane.errors import ModelError, UsageError
from manylane.faults import blame
from manylane.graph import Dim, DType, Graph, Layer, Tensor, dims
from manylane.limits import MAX_LAYERS
from manylane.operators import OPERATORS, make_layer
from manylane.operators.application import check_size
from manylane.operators.elements import family
from manylane.operators.signature import TYPE_ATTRIBUTES, fits
from manylane.operators.traits import ELEMENTWISE

Operand: TypeAlias = Tensor | ArrayLike | None


class GraphBuilder:
    """Each layer is checked as it is added, and its outputs know their `dtype` and `shape`."""

    def __init__(self, name: str = "graph") -> None:
        self._name = name
        self._inputs: dict[str, Tensor] = {}
        self._layers: list[Layer] = []
        self._own: set[Tensor] = set()

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str | None]) -> Tensor:
        """A new input. A name or None in `shape` leaves that dimension open."""
        if not isinstance(name, str) or not name or name in self._inputs:
            raise UsageError(f"an input needs a name of its own, and {name!r} is not one")
        with blame(f"input {name!r}", ModelError):
            if isinstance(shape, str) or not isinstance(shape, Iterable):
                raise ModelError(f"its shape is {shape!r}, and must be a tuple")
            sizes = tuple(_dimension(name, axis, size) for axis, size in enumerate(shape))
            tensor = Tensor(name, _element_type(dtype), sizes)
            check_size(sizes, tensor.dtype.itemsize)
        self._inputs[name] = tensor
        self._own.add(tensor)
        return tensor

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        """A copy of `value`, which layers can share. Python's floats become float32."""
        with blame("a constant", ModelError):
            try:
                array = np.array(value, dtype)
            except (OverflowError, TypeError, ValueError) as error:
                raise ModelError(f"NumPy makes no array of it: {error}") from error
            if dtype is None and array.dtype == np.float64 and not hasattr(value, "dtype"):
                array = array.astype(np.float32)
            array = array.astype(_element_type(array.dtype), copy=False)
            if array.dtype.hasobject and not all(isinstance(each, str) for each in array.flat):
                raise ModelError("it must hold numbers or strings, and nothing else")
        tensor = Tensor.constant(array)
        self._own.add(tensor)
        return tensor

    @overload
    def add(
        self, op: str, /, *inputs: Operand, outputs: int, **attributes: Any
    ) -> list[Tensor]: ...
    @overload
    def add(self, op: str, /, *inputs: Operand, **attributes: Any) -> Tensor: ...

    def add(
        self,
        op: str,
        /,
        *inputs: Operand,
        outputs: int | None = None,
        name: str | None = None,
        **attributes: Any,
    ) -> Tensor | list[Tensor]:
        """Adds an ONNX operator, or a custom one. Gives its output, or a list of `outputs`."""
        if not isinstance(op, str):
            raise UsageError(f"an operator is given by its name, not as {op!r}")
        if len(self._layers) >= MAX_LAYERS:
            raise ModelError(f"a graph may have at most {MAX_LAYERS:,} layers")
        if outputs is not None and not (isinstance(outputs, int) and outputs <= MAX_LAYERS):
            raise UsageError(f"outputs is {outputs!r}, and must be the number of outputs")
        name = name or f"{op}_{len(self._layers)}"
        with blame(f"{op} {name!r}", ModelError):
            attributes = {key: _attribute(op, key, value) for key, value in attributes.items()}
        tensors = self._tensors(op, inputs)
        count = 1 if outputs is None else outputs
        layer = make_layer(op, tensors, attributes, outputs=count, name=name)
        self._layers.append(layer)
        self._own.update(layer.outputs)
        return layer.output if outputs is None else list(layer.outputs)

    def build(self, outputs: Mapping[str, Tensor]) -> Graph:
        """The graph that computes `outputs`, a source for `load`. The builder can go on."""
        if not isinstance(outputs, Mapping) or not outputs:
            raise UsageError(f"build takes the outputs by name, as in {{'y': y}}, not {outputs!r}")
        ends = []
        for name, tensor in outputs.items():
            if not isinstance(name, str) or not name or name in self._inputs:
                raise UsageError(f"an output needs a name of its own, and {name!r} is not one")
            ends.append(make_layer("Identity", [self._checked(tensor)], outputs=[name], name=name))
        results = [layer.output for layer in ends]
        return Graph(list(self._inputs.values()), results, self._layers + ends, self._name)

    def _tensors(self, op: str, operands: Sequence[Operand]) -> list[Tensor | None]:
        """In elementwise arithmetic, Python's numbers take the type of the tensor beside them."""
        types = [x.dtype for x in operands if isinstance(x, Tensor) and x.dtype != np.bool_]
        tensors: list[Tensor | None] = []
        for operand in operands:
            if operand is None or isinstance(operand, Tensor):
                tensors.append(operand and self._checked(operand))
                continue
            tensor = self.constant(operand)
            adapts = op in ELEMENTWISE and not hasattr(operand, "dtype") and types
            if adapts and tensor.dtype.kind in ("if" if "float" in types[0].name else "i"):
                tensor = self.constant(operand, types[0])
            tensors.append(tensor)
        return tensors

    def _checked(self, tensor: object) -> Tensor:
        if not isinstance(tensor, Tensor) or tensor not in self._own:
            raise UsageError(f"{tensor!r} is not a tensor of this builder")
        return tensor


def _dimension(name: str, axis: int, size: object) -> Dim:
    if size is None or isinstance(size, str):
        return dims.symbol(name, axis, size)
    if not isinstance(size, Integral):
        raise ModelError(f"{size!r} is not a size, a name or None")
    return int(size)


def _element_type(dtype: DTypeLike) -> DType:
    try:
        result = np.dtype(dtype)
    except (TypeError, ValueError) as error:
        raise ModelError(f"{dtype!r} is not an element type") from error
    result = np.dtype(object) if result.kind == "U" else result.newbyteorder("=")
    if family(result) is None:
        raise ModelError(f"{result} is not an element type that a tensor can have")
    return result


def _attribute(op: str, key: str, value: Any) -> Any:
    """`value` as a model's file would have it."""
    hint = OPERATORS[op].hints.get(key) if op in OPERATORS else None
    if key in TYPE_ATTRIBUTES and value is not None:
        return _element_type(value)
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and not fits(value, hint)):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return tuple(_attribute(op, key, each) for each in value)
    if isinstance(value, int) and hint is not None and value.bit_length() > 64:
        raise ModelError(f"attribute {key} does not fit 64 bits")
    if isinstance(value, int) and hint in (float, float | None):
        return float(value)
    return value.copy() if isinstance(value, np.ndarray) else value
