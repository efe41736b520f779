"""A node on its way to becoming a layer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from manylane.errors import ModelError
from manylane.graph import Layer, Tensor
from manylane.operators import make_layer
from manylane.operators.composite import COMPOSITES, expand
from manylane.operators.foresight import Foresight


@dataclass
class Node:
    """A translation edits the node until it is a valid layer, and may `add` layers ahead of it.

    version: the opset of its domain.
    layers: where its layers go.
    certain: False inside a subgraph, which may be guarded against shapes that do not fit it.
    """

    op: str
    version: int
    name: str
    inputs: list[Tensor | None]
    outputs: list[str]
    attributes: dict[str, Any]
    layers: list[Layer]
    certain: bool
    foresight: Foresight

    def input(self, slot: int) -> Tensor | None:
        return self.inputs[slot] if slot < len(self.inputs) else None

    def operand(self, slot: int) -> Tensor:
        tensor = self.input(slot)
        if tensor is None:
            raise ModelError(f"{self}: input {slot} is missing")
        return tensor

    def attribute(self, name: str) -> Any:
        if name not in self.attributes:
            raise ModelError(f"{self}: attribute {name} is missing")
        return self.attributes[name]

    def take(self, name: str) -> Any:
        """Removes a required attribute, and gives its value."""
        value = self.attribute(name)
        del self.attributes[name]
        return value

    def constant(self, value: Any, dtype: DTypeLike = np.int64) -> Tensor:
        with np.errstate(all="ignore"):
            return Tensor.constant(np.array(value).astype(dtype), f"{self.name}/constant")

    def move_to_input(self, attribute: str, slot: int, dtype: DTypeLike = np.int64) -> None:
        if attribute in self.attributes:
            self.inputs += [None] * (slot + 1 - len(self.inputs))
            self.inputs[slot] = self.constant(self.attributes.pop(attribute), dtype)

    def add(self, op: str, *inputs: Tensor | None, **attributes: Any) -> Tensor:
        name = f"{self.name}/{op}_{len(self.layers)}"
        return self._append(op, list(inputs), attributes, [name], name).output

    def become(self, op: str, *inputs: Tensor | None, **attributes: Any) -> None:
        self.op, self.inputs, self.attributes = op, list(inputs), attributes

    def finish(self) -> Sequence[Tensor | None]:
        """Makes the node's last layers. An output without a name is one that nothing reads."""
        if self.op in COMPOSITES:
            layers, tensors = expand(
                self.op,
                self.inputs,
                self.attributes,
                outputs=self.outputs,
                foresight=self.foresight,
                name=self.name,
                certain=self.certain,
            )
            self.layers += layers
            return tensors
        names = [each or f"{self.name}:{slot}" for slot, each in enumerate(self.outputs)]
        return self._append(self.op, self.inputs, self.attributes, names, self.name).outputs

    def _append(
        self,
        op: str,
        inputs: list[Tensor | None],
        attributes: dict[str, Any],
        outputs: list[str],
        name: str,
    ) -> Layer:
        layer = make_layer(op, inputs, attributes, outputs=outputs, name=name, certain=self.certain)
        layer.sources = (self.name,)
        self.layers.append(layer)
        self.foresight.note(layer)
        return layer

    def __str__(self) -> str:
        return f"{self.op} {self.name!r}"
