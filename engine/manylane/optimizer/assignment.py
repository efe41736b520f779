"""Gives every layer to the first backend that supports it and does not fail it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from manylane.backends.interface import Backend, Subgraph
from manylane.backends.third_party import is_built_in
from manylane.errors import ManylaneError, UnsupportedError, UsageError
from manylane.faults import classify
from manylane.graph import Graph, Layer, Tensor
from manylane.optimizer.views import InvalidViews, apply_views


@dataclass(frozen=True)
class Fallback:
    """`backend` declined or failed the layers so named, and they went `to` another."""

    layers: tuple[str, ...]
    reason: str
    backend: str
    to: str


def assign(
    graph: Graph, backends: Sequence[Backend], expand: Callable[[Layer], list[Layer]]
) -> list[Fallback]:
    """Sets `backend` on every layer, those of subgraphs too, and makes the substitutions.

    For a composite that no backend keeps, they are offered the layers that `expand` gives.
    """
    assignment = _Assignment()
    for each in graph.walk():
        for layer in each.layers:
            layer.backend = None
        for backend in backends:
            assignment.offer(each, backend)
        if any(layer.expansion and layer.backend is None for layer in each.layers):
            assignment.expand_refused(each, expand)
            for backend in backends:
                assignment.offer(each, backend)
    assignment.check_complete([backend.name for backend in backends])
    return [Fallback(tuple(names), *cause) for cause, names in assignment.moved.items()]


def supports(backend: Backend, layer: Layer) -> bool:
    with _answering(backend):
        return backend.supports(layer)


class _Assignment:
    def __init__(self) -> None:
        self.refused: dict[Layer, tuple[str, str]] = {}
        """The layers that are without a backend: why, and on whose word."""
        self.moved: defaultdict[tuple[str, str, str], list[str]] = defaultdict(list)

    def offer(self, graph: Graph, backend: Backend) -> None:
        """Lets a backend take what it wants of the layers that have no backend yet."""
        with _answering(backend):
            wanted = {
                layer
                for layer in graph.layers
                if layer.backend is None and self._accepts(backend, layer)
            }
            if not wanted:
                return
            layers: list[Layer] = []
            for stage in _stages(graph, wanted):
                layers += self._hand(stage, backend) if stage.layers[0] in wanted else stage.layers
        graph.layers = _without_dead(layers, graph.outputs)
        for idle in set(layers).difference(graph.layers):
            self.refused.pop(idle, None)

    def expand_refused(self, graph: Graph, expand: Callable[[Layer], list[Layer]]) -> None:
        layers = []
        for layer in graph.layers:
            if layer.expansion and layer.backend is None:
                parts = expand(layer)
                self.refused.update(dict.fromkeys(parts, self.refused.pop(layer)))
                layers += parts
            else:
                layers.append(layer)
        graph.layers = layers

    def check_complete(self, backends: Sequence[str]) -> None:
        by_reason: defaultdict[str, list[str]] = defaultdict(list)
        for layer, (reason, _) in self.refused.items():
            by_reason[reason].append(repr(layer))
        if by_reason:
            listed = "; ".join(f"{why} ({', '.join(which)})" for why, which in by_reason.items())
            raise UnsupportedError(f"none of the backends {list(backends)} takes: {listed}")

    def _accepts(self, backend: Backend, layer: Layer) -> bool:
        if not backend.supports(layer):
            types = ", ".join(dict.fromkeys(str(tensor.dtype) for tensor in layer.operands))
            self.refused.setdefault(layer, (f"{layer.op}({types}) is declined", backend.name))
            return False
        if cause := self.refused.pop(layer, None):
            self.moved[*cause, backend.name].append(layer.name)
        return True

    def _hand(self, subgraph: Subgraph, backend: Backend) -> list[Layer]:
        views = backend.optimize(subgraph)
        layers = apply_views(subgraph, views)
        for failure in views.failed:
            self.refused.update(dict.fromkeys(failure.part, (str(failure.reason), backend.name)))
        for layer in layers:
            layer.backend = None if layer in self.refused else backend.name
        return layers


@contextmanager
def _answering(backend: Backend) -> Iterator[None]:
    try:
        yield
    except ManylaneError:
        raise
    except Exception as error:
        if is_built_in(backend):
            raise classify(f"backend {backend.name!r}", error) from error
        if isinstance(error, InvalidViews):
            raise UsageError(f"backend {backend.name!r} gave invalid views: {error}") from None
        raise UsageError(f"backend {backend.name!r} raised {error!r}") from error


def _stages(graph: Graph, wanted: set[Layer]) -> list[Subgraph]:
    """Cuts a graph into the fewest stages that are by turns all wanted and all not.

    Stages are numbered from the end, and the odd ones are wanted. Each layer runs as late as it
    can, which keeps it in the stage of its readers, where it may be fused with them.
    """
    first_read: dict[Tensor, int] = dict.fromkeys(graph.outputs, 0)
    last_read: dict[Tensor, int] = dict.fromkeys(graph.outputs, -1)
    members: defaultdict[int, list[Layer]] = defaultdict(list)
    for layer in reversed(graph.layers):
        number = max((first_read.get(tensor, 0) for tensor in layer.outputs), default=0)
        number += number % 2 != (layer in wanted)
        members[number].append(layer)
        for tensor in layer.operands:
            first_read[tensor] = max(number, first_read.get(tensor, number))
            last_read[tensor] = min(number, last_read.get(tensor, number))

    def stage(number: int) -> Subgraph:
        layers = members[number][::-1]
        written = dict.fromkeys(tensor for layer in layers for tensor in layer.outputs)
        read = dict.fromkeys(tensor for layer in layers for tensor in layer.operands)
        return Subgraph(
            tuple(layers),
            tuple(tensor for tensor in read if tensor.value is None and tensor not in written),
            tuple(tensor for tensor in written if last_read.get(tensor, number) < number),
        )

    return [stage(number) for number in sorted(members, reverse=True)]


def _without_dead(layers: Sequence[Layer], outputs: Sequence[Tensor]) -> list[Layer]:
    """A replacement may read past a layer, such as a shared dequantization, and leave it idle."""
    needed, kept = set(outputs), []
    for layer in reversed(layers):
        if not needed.isdisjoint(layer.outputs):
            needed.update(layer.operands)
            kept.append(layer)
    return kept[::-1]
