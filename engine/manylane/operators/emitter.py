"""Making layers. Importers, expansions, passes and `GraphBuilder` all do it through here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from manylane.errors import ModelError, UnsupportedError
from manylane.faults import blame
from manylane.graph import Array, Layer, Tensor, Unknown
from manylane.operators.application import infer
from manylane.operators.definition import OPERATORS
from manylane.operators.elements import REALS, Elements, family
from manylane.operators.foresight import Foresight
from manylane.operators.signature import check_arguments

Operand: TypeAlias = Tensor | Array | Sequence[int] | float | None

_NO_TYPE_YET = np.dtype(np.void)


def make_layer(
    op: str,
    inputs: Sequence[Tensor | None],
    attributes: Mapping[str, Any] | None = None,
    *,
    outputs: int | Sequence[str] = 1,
    name: str = "",
    certain: bool = True,
    foresight: Foresight | None = None,
) -> Layer:
    """A checked layer with new output tensors, whose types and shapes are inferred."""
    if (definition := OPERATORS.get(op)) is None:
        raise UnsupportedError(f"operator {op}")
    names = [f"{name}:{i}" for i in range(outputs)] if isinstance(outputs, int) else outputs
    if not names:
        raise ModelError(f"{op} {name!r}: it has 0 outputs")
    layer = Layer(
        op, list(inputs), [], {**definition.defaults, **(attributes or {})}, name, (name,)
    )
    if "output_count" in definition.defaults:
        layer.attributes["output_count"] = len(names)
    while layer.inputs and layer.inputs[-1] is None:
        layer.inputs.pop()
    check_arguments(layer, definition)
    if definition.is_composite:
        _expand(layer, names, Emitter(name, [], foresight or Foresight(), certain, len(names)))
        return layer
    layer.outputs = [Tensor(each, _NO_TYPE_YET) for each in names]
    (foresight.infer if foresight else infer)(layer, certain=certain)
    return layer


@dataclass(eq=False)
class Emitter:
    """Adds to `layers` those that stand for the model's node `name`.

    Among a layer's inputs, a float becomes a constant of the type of the last tensor among them,
    and an int, or a list of ints, a constant of int64.

    certain: False inside a subgraph, which may be guarded against shapes that do not fit it.
    output_count: how many outputs an expansion is asked for.
    """

    name: str = ""
    layers: list[Layer] = field(default_factory=list)
    foresight: Foresight = field(default_factory=Foresight)
    certain: bool = True
    output_count: int = 1

    def add(self, op: str, /, *inputs: Operand, **attributes: Any) -> Tensor:
        """The output of a new layer."""
        return self.several(op, 1, *inputs, **attributes)[0]

    __call__ = add

    def several(self, op: str, count: int, /, *inputs: Operand, **attributes: Any) -> list[Tensor]:
        """The `count` outputs of a new layer."""
        tensors = [self._as_tensor(each, inputs) for each in inputs]
        return self._emit(op, tensors, attributes, count)

    def write(
        self,
        op: str,
        inputs: Sequence[Tensor | None],
        attributes: Mapping[str, Any],
        outputs: int | Sequence[str],
        name: str,
    ) -> Layer:
        """A new layer, for a caller that chooses the names."""
        context: dict[str, Any] = {"certain": self.certain, "foresight": self.foresight}
        layer = make_layer(op, inputs, attributes, outputs=outputs, name=name, **context)
        layer.sources = (self.name or name,)
        self.layers.append(layer)
        return layer

    def own(self, results: Sequence[Tensor], names: Sequence[str]) -> list[Tensor]:
        """Results as outputs: each has its name, and one of `layers` writes it for it alone."""
        unclaimed = {tensor for layer in self.layers for tensor in layer.outputs}
        outputs = []
        for result, name in zip(results, names, strict=False):
            if result in unclaimed:
                unclaimed.remove(output := result)
            else:
                output = self.write("Identity", [result], {}, 1, name).output
            output.name, output.quantization = name, result.quantization
            outputs.append(output)
        return outputs

    def cast(self, x: Tensor, dtype: DTypeLike = np.int64) -> Tensor:
        return x if x.dtype == dtype else self.add("Cast", x, to=np.dtype(dtype))

    def plus(self, x: Tensor, addend: Tensor | None) -> Tensor:
        return x if addend is None else self("Add", x, addend)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else self("Mul", x, float(factor))

    def length(self, x: Tensor, axis: int) -> Tensor:
        """The length of an axis, as a scalar."""
        return self.add("Gather", self.add("Shape", x), np.array(axis, np.int64))

    def indices(self, x: Tensor, axis: int) -> Tensor:
        """0, 1, 2, ... along an axis."""
        return self.add("Range", 0, self.length(x, axis), 1)

    def _emit(
        self, op: str, inputs: list[Tensor | None], attributes: dict[str, Any], count: int
    ) -> list[Tensor]:
        name = f"{self.name}/{op}_{len(self.layers)}"
        return self.write(op, inputs, attributes, count, name).outputs

    def _as_tensor(self, operand: Operand, inputs: Sequence[Operand]) -> Tensor | None:
        if operand is None or isinstance(operand, Tensor):
            return operand
        if isinstance(operand, np.ndarray):
            return Tensor.constant(operand)
        if isinstance(operand, Sequence):
            return Tensor.constant(integers(operand, np.int64))
        return Tensor.constant(self._number(operand, [x for x in inputs if isinstance(x, Tensor)]))

    def _number(self, number: float, beside: list[Tensor]) -> Array:
        if not isinstance(number, float):
            return integers(number, np.int64)
        if (family(like := beside[-1].dtype) or Elements.STRINGS) not in REALS:
            raise ModelError(f"{beside[-1]!r} must hold numbers")
        return np.array(number).astype(like)


def integers(values: Any, dtype: DTypeLike) -> Array:
    try:
        return np.array(values, dtype)
    except OverflowError:
        raise ModelError(f"one of {values!r:.80} is out of range for {np.dtype(dtype)}") from None


def _expand(layer: Layer, names: Sequence[str], emit: Emitter) -> None:
    """Gives a composite its expansion, whose layers tell the types and shapes of its outputs."""
    try:
        with blame(layer, ModelError), np.errstate(all="ignore"):
            results = OPERATORS[layer.op].compute(emit, *layer.inputs, **layer.attributes)
    except Unknown:
        given = ", ".join(map(repr, layer.operands))
        message = f"{layer.op} with a rank or size that only a run tells: {given}"
        raise UnsupportedError(message) from None
    results = results if isinstance(results, tuple) else (results,)
    if len(results) < len(names):
        raise UnsupportedError(f"output {len(names) - 1} of {layer.op}")
    layer.outputs, layer.expansion = emit.own(results, names), emit.layers
    if len(emit.layers) == 1:
        emit.layers[0].name = layer.name
