"""Checks a backend's optimization views, and applies them."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence

from manylane.backends.interface import OptimizationViews, Subgraph
from manylane.graph import Layer
from manylane.optimizer.rewriter import merged_sources


class InvalidViews(Exception):
    """A backend's answer breaks the contract of `OptimizationViews`."""


def apply_views(subgraph: Subgraph, views: OptimizationViews) -> list[Layer]:
    """The layers of the subgraph once its substitutions are made, in running order."""
    if not isinstance(views, OptimizationViews):
        raise InvalidViews(f"it gave {views!r} in place of OptimizationViews")
    _check_coverage(subgraph, views)
    if not views.substitutions:
        return list(subgraph.layers)
    position = {layer: index for index, layer in enumerate(subgraph.layers)}
    slots = [[layer] for layer in subgraph.layers]
    for substitution in views.substitutions:
        part = sorted(substitution.part, key=position.__getitem__)
        sources = merged_sources(part)
        for layer in part:
            slots[position[layer]] = []
        slots[position[part[-1]]] = list(substitution.replacement)
        for layer in substitution.replacement:
            layer.name, layer.sources = layer.name or part[0].name, sources
    layers = [layer for slot in slots for layer in slot]
    _check_boundary(subgraph, layers)
    return _in_running_order(layers)


def _check_coverage(subgraph: Subgraph, views: OptimizationViews) -> None:
    if not all(substitution.part for substitution in views.substitutions):
        raise InvalidViews("a substitution has an empty part")
    counts = Counter(views.untouched)
    for part in [each.part for each in views.substitutions] + [each.part for each in views.failed]:
        counts.update(part)
    for layer in subgraph.layers:
        if (count := counts.pop(layer, 0)) != 1:
            raise InvalidViews(f"{layer} appears {count} times, and must appear exactly once")
    for stranger in counts:
        raise InvalidViews(f"{stranger} is not in the subgraph")


def _check_boundary(subgraph: Subgraph, layers: Sequence[Layer]) -> None:
    written = Counter(subgraph.inputs)
    written.update(tensor for layer in layers for tensor in layer.outputs)
    for tensor, count in written.items():
        if count > 1 or tensor.value is not None:
            raise InvalidViews(f"tensor {tensor.name!r} is written, but has a value already")
    for tensor in subgraph.outputs:
        if tensor not in written:
            raise InvalidViews(f"tensor {tensor.name!r} is needed later, but nothing writes it")
    for layer in layers:
        for tensor in layer.operands:
            if tensor.value is None and tensor not in written:
                raise InvalidViews(f"{layer} reads tensor {tensor.name!r}, but nothing writes it")


def _in_running_order(layers: Sequence[Layer]) -> list[Layer]:
    """Each layer stays where it is, unless it has to wait for a later one."""
    writer = {tensor: index for index, layer in enumerate(layers) for tensor in layer.outputs}
    followers: defaultdict[int, list[int]] = defaultdict(list)
    awaited = [0] * len(layers)
    for index, layer in enumerate(layers):
        for tensor in filter(writer.__contains__, layer.operands):
            followers[writer[tensor]].append(index)
            awaited[index] += 1
    ready = [index for index, count in enumerate(awaited) if not count]
    ordered = []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(layers[index])
        for follower in followers[index]:
            awaited[follower] -= 1
            if not awaited[follower]:
                heapq.heappush(ready, follower)
    for layer, count in zip(layers, awaited, strict=True):
        if count:
            raise InvalidViews(f"the substitutions make a cycle, on which {layer} waits")
    return ordered
