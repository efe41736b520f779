"""What a backend implements. `docs/backends.md` walks through an example."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from manylane.graph import Layer, Tensor, TensorInfo, Value

Workload: TypeAlias = Callable[..., Sequence[Value]]
"""Runs one layer: input values in slot order to output values in slot order.

Several threads may call it at once. It neither writes nor keeps its inputs.
"""


@dataclass(frozen=True)
class Subgraph:
    """Layers that were assigned to one backend, in running order, and their boundary.

    `inputs` are the tensors, constants aside, that come from elsewhere. `outputs` are those that
    are needed elsewhere.
    """

    layers: tuple[Layer, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


@dataclass(frozen=True)
class Substitution:
    """`part` becomes `replacement`, which writes every tensor of `part` that is needed later."""

    part: Sequence[Layer]
    replacement: Sequence[Layer]


@dataclass(frozen=True)
class Failure:
    """`part` is offered to the next backend."""

    part: Sequence[Layer]
    reason: str


@dataclass
class OptimizationViews:
    """A backend's answer for a subgraph. Each of its layers appears exactly once."""

    substitutions: list[Substitution] = field(default_factory=list)
    failed: list[Failure] = field(default_factory=list)
    untouched: list[Layer] = field(default_factory=list)


class Backend(ABC):
    """One instance serves one load."""

    name: str

    @abstractmethod
    def supports(self, layer: Layer) -> bool:
        """Whether this backend wants the layer. It may still fail it in `optimize`."""

    def optimize(self, subgraph: Subgraph) -> OptimizationViews:
        return OptimizationViews(untouched=list(subgraph.layers))

    @abstractmethod
    def create_workload(
        self, layer: Layer, inputs: Sequence[TensorInfo | None], outputs: Sequence[TensorInfo]
    ) -> Workload:
        """Builds what runs a layer that was left untouched or is part of a replacement."""
