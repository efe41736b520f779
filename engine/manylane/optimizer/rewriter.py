"""The sweep that every pass is made of: it offers each layer, in running order, to a rule."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from manylane.derivations import as_array
from manylane.errors import ModelError
from manylane.faults import locating
from manylane.graph import Dim, Graph, Layer, Lineage, Tensor, Unknown, dims
from manylane.operators import make_layer
from manylane.operators.application import is_misfit
from manylane.operators.emitter import Emitter

Replacement: TypeAlias = Tensor | Sequence[Tensor] | None
Change: TypeAlias = Callable[["Rewriter", Layer], Replacement]
"""Gives the tensors that take the place of a layer's outputs, or None to keep the layer.

It looks only backwards: what comes before the layer has been rewritten already.
"""


@dataclass(frozen=True)
class Rule:
    """A change for the layers of some operators or traits, or without any for all layers.

    One that `is_approximate` rounds differently than the layers it replaces.
    """

    change: Change
    ops: tuple[Container[str], ...] = ()
    is_approximate: bool = False


def rule(*ops: Container[str], is_approximate: bool = False) -> Callable[[Change], Rule]:
    return lambda change: Rule(change, ops, is_approximate)


class Rules:
    """The first rule that answers for a layer has its way.

    A rule that needs something unknown, or whose layers would not be valid, has not answered.
    """

    def __init__(self, *rules: Rule) -> None:
        self._rules = rules
        self._by_op: dict[str, list[Rule]] = {}

    def __call__(self, rewriter: Rewriter, layer: Layer) -> Replacement:
        rules = self._for(layer)
        for each in () if rules and is_misfit(layer) else rules:  # Rules count on shapes that fit.
            if each.is_approximate and layer.output.exact:
                continue
            try:
                if (replacement := each.change(rewriter, layer)) is not None:
                    return replacement
            except (Unknown, ModelError):
                continue
        return None

    def rewrite(self, graph: Graph) -> bool:
        """Sweeps the graph if there is a rule for any of its layers. Says whether it changed."""
        return any(map(self._for, graph.layers)) and Rewriter(graph).sweep(self)

    def _for(self, layer: Layer) -> list[Rule]:
        if (rules := self._by_op.get(layer.op)) is None:
            rules = [each for each in self._rules if not each.ops or layer.is_a(*each.ops)]
            self._by_op[layer.op] = rules
        return rules


class Rewriter(Emitter, Lineage):
    """One sweep over one graph. Subgraphs are the caller's to visit.

    Readers are counted as the graph changes, and a layer goes as soon as nothing reads it. After
    a sweep, each of the graph's outputs has its old name and a layer of its own that writes it.
    `layers` are those that were added for the `current` one.
    """

    current: Layer

    def __init__(self, graph: Graph) -> None:
        self.layers = []
        self.graph = graph
        self._waiting = graph.layers[::-1]
        self._kept: dict[Layer, None] = {}
        self.producers = {}
        self._replaced: dict[Tensor, Tensor] = {}
        read = [tensor for layer in graph.layers for tensor in layer.inputs if tensor]
        self._readers = defaultdict(int, Counter(graph.outputs + read))

    def sweep(self, change: Change) -> bool:
        """Says whether any layer was replaced."""
        is_changed = False
        while self._waiting:
            layer = self.current = self._waiting.pop()
            if not self._replaced.keys().isdisjoint(layer.inputs):
                layer.substitute({tensor: self._resolve(tensor) for tensor in layer.operands})
            with locating(layer):
                replacement = change(self, layer) if self._is_needed(layer) else ()
            if replacement is None:
                self._keep(layer)
            else:
                self._replace(layer, replacement)
                is_changed = True
            if self.layers:
                self._drop_idle()
        self._restore_outputs()
        self.graph.layers = list(self._kept)
        return is_changed

    @cached_property
    def input_dims(self) -> dict[Dim | dims.Symbol, tuple[str, Tensor, int]]:
        """Where each open dimension can be read: a unique name for an input, it, and the axis.

        A subgraph's inputs have the symbols of the graph around it, and may lack names.
        """
        names = Counter(tensor.name for tensor in self.graph.inputs)
        found: dict[Dim | dims.Symbol, tuple[str, Tensor, int]] = {}
        for slot, tensor in enumerate(self.graph.inputs):
            name = tensor.name if names[tensor.name] == 1 else f"{tensor.name}#{slot}"
            for axis, dim in enumerate(tensor.shape or ()):
                if isinstance(dim, dims.Expr):
                    found.setdefault(dims.as_symbol(dim) or dim, (name, tensor, axis))
        return found

    def private_producer(self, tensor: Tensor | None, *ops: Container[str]) -> Layer | None:
        """As `producer`, if `tensor` is read only once."""
        return self.producer(tensor, *ops) if tensor and self._readers[tensor] == 1 else None

    def is_read(self, tensor: Tensor) -> bool:
        return self._readers[tensor] > 0

    def copy(self, layer: Layer, inputs: Sequence[Tensor | None], **changes: Any) -> list[Tensor]:
        """The outputs of a layer like `layer`, with other inputs or attributes."""
        attributes = layer.attributes | changes
        return self._add(layer.op, inputs, attributes, len(layer.outputs), layer).outputs

    def inline(self, graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The outputs of a subgraph whose layers are to be swept next."""
        self._replaced.update(zip(graph.inputs, inputs, strict=True))
        self.sweep_next(graph.layers)
        return [self._resolve(tensor) for tensor in graph.outputs]

    def sweep_next(self, layers: Sequence[Layer]) -> None:
        for layer in reversed(layers):
            self._acquire(map(self._resolve, layer.operands))
            self._waiting.append(layer)

    def rewire(self, layer: Layer, inputs: Sequence[Tensor | None]) -> None:
        """Gives the layer being rewritten other inputs."""
        former, layer.inputs = layer.operands, list(inputs)
        self._acquire(layer.operands)
        self._release(former)

    def _emit(
        self, op: str, inputs: list[Tensor | None], attributes: dict[str, Any], count: int
    ) -> list[Tensor]:
        """A new layer stands for the one being rewritten."""
        return self._add(op, inputs, attributes, count, self.current).outputs

    def _add(
        self,
        op: str,
        inputs: Sequence[Tensor | None],
        attributes: dict[str, Any],
        count: int,
        origin: Layer,
    ) -> Layer:
        name = origin.name if op == origin.op else f"{origin.name}/{op}"
        layer = make_layer(op, inputs, attributes, outputs=count, name=name)
        layer.sources = origin.sources
        self._acquire(layer.operands)
        self._keep(layer)
        self.layers.append(layer)
        return layer

    def _keep(self, layer: Layer) -> None:
        self._kept[layer] = None
        for tensor in layer.outputs:
            self.producers[tensor] = layer

    def _is_needed(self, layer: Layer) -> bool:
        return any(map(self._readers.get, layer.outputs))

    def _resolve(self, tensor: Tensor) -> Tensor:
        while tensor in self._replaced:
            tensor = self._replaced[tensor]
        return tensor

    def _replace(self, layer: Layer, replacement: Tensor | Sequence[Tensor]) -> None:
        tensors = [replacement] if isinstance(replacement, Tensor) else replacement
        for old, new in zip(layer.outputs, tensors, strict=False):
            self._replaced[old] = new
            self._readers[new] += self._readers.pop(old, 0)
            if new.shape is None:
                new.shape = old.shape
            if (producer := self.producer(new)) and producer in self.layers:
                new.name, new.quantization = old.name, old.quantization
        absorbed = self._release(layer.operands)
        if self.layers:
            heir = self.layers[-1]
            heir.sources = merged_sources([*reversed(absorbed), layer, heir])

    def _acquire(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._readers[tensor] += 1

    def _release(self, tensors: Iterable[Tensor]) -> list[Layer]:
        """Takes one reader from each tensor. Gives the layers that are then needed no more."""
        dropped, pending = [], list(tensors)
        while pending:
            tensor = pending.pop()
            self._readers[tensor] -= 1
            if (layer := self.producers.get(tensor)) and not self._is_needed(layer):
                del self._kept[layer]
                for output in layer.outputs:
                    del self.producers[output]
                dropped.append(layer)
                pending += layer.operands
        return dropped

    def _drop_idle(self) -> None:
        """Takes back the layers of a rule that gave up half way."""
        added, self.layers = self.layers, []
        for layer in added:
            if layer in self._kept and not self._is_needed(layer):
                self._readers[layer.output] += 1
                self._release([layer.output])

    def _restore_outputs(self) -> None:
        taken: set[Tensor] = set()
        # Read before any is renamed: one output may be replaced by another.
        labels = [(y.name, y.quantization, y.exact) for y in self.graph.outputs]
        for slot, (name, quantization, exact) in enumerate(labels):
            new = self._resolve(self.graph.outputs[slot])
            if new in taken or not self.producer(new):
                source, new = new, replace(new, value=None, symbolic=None)
                self._keep(Layer("Identity", [source], [new], name=name))
            taken.add(new)
            self.graph.outputs[slot] = new
            new.name, new.quantization, new.exact = name, quantization, exact


_MAX_SOURCES = 64
"""A long chain of merges must not copy an ever longer list of names."""


def merged_sources(layers: Iterable[Layer]) -> tuple[str, ...]:
    names = dict.fromkeys(name for layer in layers for name in layer.sources)
    return tuple(names)[:_MAX_SOURCES]


def constant(value: ArrayLike, dtype: DTypeLike | None = None, name: str = "") -> Tensor:
    return Tensor.constant(as_array(value, dtype), name)


def integers(values: Iterable[Any]) -> Tensor:
    return constant(list(values), np.int64)
