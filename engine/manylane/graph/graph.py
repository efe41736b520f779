"""The graph: layers in an order in which they can run."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace

from manylane.graph.layer import Layer
from manylane.graph.state import StatePair, StateSlot
from manylane.graph.tensor import Tensor, TensorInfo
from manylane.profiling.profiler import Profiler


@dataclass(eq=False)
class Graph:
    """A network. Every tensor is an input, a constant, or the output of exactly one layer.

    A subgraph (a branch, a loop's body) is a `Graph` among a layer's attributes. It is closed:
    apart from constants, what it needs of the graph around it arrives as trailing inputs, which
    match the last `captures` inputs of that layer.

    `aliases` maps further accepted names to input names. `labels` holds what the model calls the
    dimensions of each output, which is shown where inference finds neither a size nor a name.
    `state` names inputs and outputs that a working memory handle carries from run to run. The
    optimizer moves those to the end, and describes each in `slots`. If asked to, it also sets
    `has_independent_rows`.
    """

    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    name: str = ""
    metadata: dict[str, bytes] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    profiler: Profiler = field(default_factory=Profiler, repr=False)
    labels: dict[str, tuple[str | None, ...]] = field(default_factory=dict)
    state: list[StatePair] = field(default_factory=list)
    slots: list[StateSlot] = field(default_factory=list)
    has_independent_rows: bool = False

    @property
    def output_infos(self) -> tuple[TensorInfo, ...]:
        return tuple(_labelled(each.info, self.labels.get(each.name, ())) for each in self.outputs)

    def has(self, *ops: Container[str]) -> bool:
        """Whether any of its own layers is one of these operators, or has one of these traits."""
        return any(layer.is_a(*ops) for layer in self.layers)

    def walk(self) -> Iterator[Graph]:
        """This graph and all the graphs nested in it, outermost first."""
        yield self
        for layer in self.layers:
            for value in layer.attributes.values():
                if isinstance(value, Graph):
                    yield from value.walk()


def _labelled(info: TensorInfo, labels: tuple[str | None, ...]) -> TensorInfo:
    if info.shape is None or len(info.shape) != len(labels):
        return info
    pairs = zip(info.shape, labels, strict=True)
    return replace(info, shape=tuple(label if dim is None else dim for dim, label in pairs))


def subgraphs(layer: Layer) -> dict[str, Graph]:
    return {key: value for key, value in layer.attributes.items() if isinstance(value, Graph)}
