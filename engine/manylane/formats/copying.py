"""A private, checked copy of a caller's graph."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

from manylane.checkpoints import LAYER_BYTES, spend
from manylane.errors import ModelError
from manylane.graph import Graph, Layer, Tensor
from manylane.limits import MAX_LAYERS, MAX_NESTING


def copy_graph(graph: Graph) -> Graph:
    return _Copier().graph(graph, depth=0)


class _Copier:
    def __init__(self) -> None:
        self._constants: dict[Tensor, Tensor] = {}
        self._layer_count = 0

    def graph(self, graph: Graph, depth: int) -> Graph:
        self._layer_count += len(graph.layers)
        if self._layer_count > MAX_LAYERS:
            raise ModelError(f"the graph is past the limit of {MAX_LAYERS:,} layers")
        spend(LAYER_BYTES * len(graph.layers))
        if depth > MAX_NESTING:
            raise ModelError(f"subgraphs are nested past the limit of {MAX_NESTING} levels")
        if not graph.outputs:
            raise ModelError("the graph has no outputs")
        twins: dict[Tensor, Tensor] = {}

        def define(tensor: Tensor) -> Tensor:
            if tensor in twins:
                raise ModelError(f"tensor {tensor.name!r} is defined twice")
            return twins.setdefault(tensor, replace(tensor))

        def use(tensor: Tensor) -> Tensor:
            return twins.get(tensor) or self._constant(tensor)

        def twin(layer: Layer) -> Layer:
            return replace(
                layer,
                inputs=[tensor and use(tensor) for tensor in layer.inputs],
                expansion=[*map(twin, layer.expansion)],
                outputs=[*map(use if layer.expansion else define, layer.outputs)],
                attributes={k: self._attribute(v, depth) for k, v in layer.attributes.items()},
            )

        inputs = [define(tensor) for tensor in graph.inputs]
        layers = [twin(layer) for layer in graph.layers]
        return replace(
            graph,
            inputs=inputs,
            outputs=[use(tensor) for tensor in graph.outputs],
            layers=layers,
            metadata=dict(graph.metadata),
            aliases=dict(graph.aliases),
            labels=dict(graph.labels),
            state=[copy.deepcopy(pair) for pair in graph.state],
        )

    def _constant(self, tensor: Tensor) -> Tensor:
        if tensor.value is None:
            raise ModelError(f"tensor {tensor.name!r} is used before the graph defines it")
        if tensor not in self._constants:
            self._constants[tensor] = replace(tensor, value=tensor.value.copy())
        return self._constants[tensor]

    def _attribute(self, value: Any, depth: int) -> Any:
        return self.graph(value, depth + 1) if isinstance(value, Graph) else copy.deepcopy(value)
