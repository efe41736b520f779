"""A node on its way to becoming a layer."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from manylane.errors import ModelError
from manylane.graph import Tensor
from manylane.operators.emitter import Emitter


@dataclass(eq=False, kw_only=True)
class Node(Emitter):
    """A translation edits the node until it is a valid layer, and may `add` layers ahead of it.

    version: the opset of its domain.
    """

    op: str
    version: int
    inputs: list[Tensor | None] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)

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

    def become(self, op: str, *inputs: Tensor | None, **attributes: Any) -> None:
        self.op, self.inputs, self.attributes = op, list(inputs), attributes

    def finish(self) -> list[Tensor]:
        """Makes the node's last layer. An output without a name is one that nothing reads."""
        names = [each or f"{self.name}:{slot}" for slot, each in enumerate(self.outputs)]
        return self.write(self.op, self.inputs, self.attributes, names, self.name).outputs

    def __str__(self) -> str:
        return f"{self.op} {self.name!r}"
