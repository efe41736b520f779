"""Matching patterns: from a tensor to the layer that writes it, and to those that read it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable

from manylane.graph.layer import Layer
from manylane.graph.tensor import Tensor


class Lineage:
    """Who writes each tensor. `ops` are operators or traits, and without any all layers match."""

    producers: dict[Tensor, Layer]

    def producer(self, tensor: Tensor | None, *ops: Container[str]) -> Layer | None:
        """The layer that writes `tensor`, if it is one of `ops`."""
        layer = None if tensor is None else self.producers.get(tensor)
        return layer if layer and (not ops or layer.is_a(*ops)) else None

    def feeder(self, layer: Layer | None, *ops: Container[str]) -> Layer | None:
        """The `producer` of a layer's first input."""
        return self.producer(layer.input(0), *ops) if layer else None


class Links(Lineage):
    """Who reads each tensor too, as of the moment this index was made."""

    def __init__(self, layers: Iterable[Layer], outputs: Iterable[Tensor]) -> None:
        self.outputs = set(outputs)
        self.producers = {}
        self.consumers: defaultdict[Tensor, list[Layer]] = defaultdict(list)
        for layer in layers:
            self.producers.update(dict.fromkeys(layer.outputs, layer))
            for tensor in dict.fromkeys(layer.operands):
                self.consumers[tensor].append(layer)

    def sole_consumer(self, tensor: Tensor, *ops: Container[str]) -> Layer | None:
        """The one layer that needs `tensor`, if it is one of `ops`."""
        readers = self.consumers[tensor]
        if len(readers) != 1 or tensor in self.outputs:
            return None
        return readers[0] if not ops or readers[0].is_a(*ops) else None
