"""Layers: the nodes of a graph."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from manylane.graph.tensor import Tensor


@dataclass(frozen=True, slots=True)
class LayerInfo:
    """A layer of a loaded network, as users and logs see it."""

    id: int
    name: str
    op: str
    backend: str


@dataclass(eq=False, slots=True)
class Layer:
    """One operator applied to tensors. None stands for an optional input that is left out.

    `attributes` holds every attribute of the operator, defaults included. `sources` names the
    model's nodes that this layer stands for. `payload` belongs to the backend that made the layer
    in a substitution, and carries whatever that backend needs to build the workload.

    A composite has an `expansion`: plainer layers that read its inputs and write its outputs.
    """

    op: str
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    attributes: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    sources: tuple[str, ...] = ()
    backend: str | None = None
    payload: Any = None
    expansion: Sequence[Layer] = ()

    def input(self, slot: int) -> Tensor | None:
        """The tensor in an optional slot."""
        return self.inputs[slot] if slot < len(self.inputs) else None

    def operand(self, slot: int) -> Tensor:
        """The tensor in a required slot."""
        tensor = self.inputs[slot]
        assert tensor is not None
        return tensor

    @property
    def operands(self) -> list[Tensor]:
        """The inputs that are present."""
        return [*filter(None, self.inputs)]

    @property
    def is_constant(self) -> bool:
        """Whether all its inputs are."""
        return all(tensor.value is not None for tensor in self.inputs if tensor)

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    def is_a(self, *kinds: str | Container[str]) -> bool:
        """Whether its operator is one of these, or has one of these traits."""
        for kind in kinds:  # noqa: SIM110 (a generator takes three times as long)
            if self.op == kind if isinstance(kind, str) else self.op in kind:
                return True
        return False

    def substitute(self, tensors: Mapping[Tensor, Tensor]) -> None:
        """Has it read other tensors."""
        self.inputs = [tensor and tensors.get(tensor, tensor) for tensor in self.inputs]
        for layer in self.expansion:
            layer.substitute(tensors)

    def __repr__(self) -> str:
        return f"{self.op} {self.name!r}"


def expanded(layers: Iterable[Layer]) -> list[Layer]:
    """The layers, with each composite's expansion in its place."""
    return [each for layer in layers for each in layer.expansion or (layer,)]
