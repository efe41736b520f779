"""Cutting a graph into native stretches, each of which one plan can cover, and host layers.

A plan is made from the shapes of a stretch's inputs. Where a layer's shape also depends on a
value (Reshape's target, If's condition), that value must be known while planning: the small
layers that compute it are *settled*, which means evaluated by the planner, and inputs that they
read are *keyed*, which means that it is given their values. If the value comes out of real
arithmetic, the stretch ends there, and the next one is keyed on it.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from manylane.assembly.settling import can_settle
from manylane.graph import Layer, Tensor, subgraphs
from manylane.operators import OPERATORS
from manylane.operators.traits import SHAPE_READERS

_SMALL = 64


@dataclass
class Stretch:
    backend: str | None
    layers: list[Layer] = field(default_factory=list)
    producers: dict[Tensor, Layer] = field(default_factory=dict)
    settled: set[Layer] = field(default_factory=set)
    keyed: set[Tensor] = field(default_factory=set)
    branches: dict[Layer, dict[str, Stretch]] = field(default_factory=dict)

    def add(self, layer: Layer) -> None:
        self.layers.append(layer)
        self.producers.update(dict.fromkeys(layer.outputs, layer))
        if layer.op in SHAPE_READERS:
            self.settled.add(layer)

    def settle(self, wanted: Sequence[Tensor]) -> bool:
        """Arranges for the planner to know these values, or changes nothing and gives False."""
        settled, keyed, pending = set[Layer](), set[Tensor](), list(wanted)
        while pending:
            tensor = pending.pop()
            layer = self.producers.get(tensor)
            if layer is None:
                if tensor not in wanted and not _is_small(tensor):
                    return False
                keyed.add(tensor)
            elif layer not in self.settled and layer not in settled:
                if not _can_settle(layer):
                    return False
                settled.add(layer)
                pending += layer.operands
        self.settled |= settled
        self.keyed |= {tensor for tensor in keyed if tensor.value is None}
        return True


def partition(
    layers: Sequence[Layer], native: Container[str | None], *, layer_by_layer: bool = False
) -> list[Stretch | Layer]:
    """`native` has the names of the backends whose layers go on tapes."""
    parts: list[Stretch | Layer] = []
    for layer in layers:
        branches = _inline_branches(layer) if layer.backend in native else None
        if branches is None or (branches and layer_by_layer):
            parts.append(layer)
            continue
        wanted = _values_wanted(layer, branches)
        stretch = parts[-1] if parts and not layer_by_layer else None
        if not (
            isinstance(stretch, Stretch)
            and stretch.backend == layer.backend
            and stretch.settle(wanted)
        ):
            parts.append(stretch := Stretch(layer.backend))
            stretch.settle(wanted)
        stretch.add(layer)
        if branches:
            stretch.branches[layer] = branches
    return parts


def originals(layer: Layer) -> Sequence[Layer]:
    """The layers that a fused one stands for."""
    return layer.payload.part if layer.payload else [layer]


def _can_settle(layer: Layer) -> bool:
    """A fusion that reads past a layer cannot be taken apart, since that layer may be gone."""
    part = originals(layer)
    at_hand = {*layer.operands, *[tensor for each in part for tensor in each.outputs]}
    needed = [tensor for each in part for tensor in each.operands if tensor.value is None]
    return all(map(can_settle, part)) and at_hand.issuperset(needed)


def _inline_branches(layer: Layer) -> dict[str, Stretch] | None:
    """A stretch for each subgraph, or None if one of them needs more than that."""
    branches = {}
    for name, graph in subgraphs(layer).items():
        match partition(graph.layers, [layer.backend]) or [Stretch(layer.backend)]:
            case [Stretch() as stretch]:
                branches[name] = stretch
            case _:
                return None
    return branches


def _values_wanted(layer: Layer, branches: dict[str, Stretch]) -> list[Tensor]:
    if not branches:
        slots = (layer.payload or OPERATORS[layer.op]).shaped_by
        return [tensor for slot in slots if (tensor := layer.input(slot))]
    condition, *captures = layer.operands
    return [condition] + [
        capture
        for name, stretch in branches.items()
        for capture, inner in zip(captures, layer.attributes[name].inputs, strict=True)
        if inner in stretch.keyed
    ]


def _is_small(tensor: Tensor) -> bool:
    shape = tensor.shape
    if shape is None or not all(isinstance(dim, int) for dim in shape):
        return False
    return math.prod(map(int, shape)) <= _SMALL
