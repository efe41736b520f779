"""Elementwise layers, alone or fused into chains that make one pass over memory."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from manylane.backends.cpu.ops.elementwise.chain import Chain, Value, constant
from manylane.backends.cpu.ops.elementwise.instructions import (
    QUANTIZERS,
    TYPES,
    is_elementwise,
    translate,
)
from manylane.backends.cpu.ops.elementwise.lookup import Lookup, tabulated_input
from manylane.backends.cpu.ops.elementwise.requantization import requantize
from manylane.backends.cpu.ops.movement.strided import StridedCopy
from manylane.backends.cpu.workload import Settings
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape
from manylane.backends.native.workload import Fusion, checked_shapes
from manylane.graph import DType, Layer, Links, Tensor
from manylane.tracing import surely

_LONGEST_CHAIN = 32
_MINOR_OPS = (*QUANTIZERS, "Cast", "Relu", "Clip")


class _Rule(NamedTuple):
    """A layer's shape rule. Slots count the inputs, and then the layers' outputs."""

    op: str
    attributes: dict[str, Any]
    slots: list[int | None]
    dtype: DType


class _Feed(NamedTuple):
    """An input of the chain. A quantizer's parameter lies along `axis` of the slot `beside`."""

    slot: int
    beside: int | None = None
    axis: int = 0


class Elementwise(StridedCopy):
    ops = tuple(TYPES)

    @classmethod
    def accepts(cls, layer: Layer) -> bool:
        return is_elementwise(layer)

    def __init__(self, layer: Layer, settings: Settings, part: Sequence[Layer] = ()) -> None:
        super().__init__(layer, settings)
        part = part or [layer]
        tensors = [*layer.inputs, *[each.output for each in part]]
        slots = {tensor: slot for slot, tensor in enumerate(tensors) if tensor}
        self.rules = [
            _Rule(
                each.op,
                each.attributes,
                [slots[x] if x else None for x in each.inputs],
                each.output.dtype,
            )
            for each in part
        ]
        self.chain, self.feeds = Chain(self), list[_Feed]()
        self.chain.finish(self._translate(part, slots))

    def _translate(self, part: Sequence[Layer], slots: dict[Tensor, int]) -> Value:
        values: dict[_Feed, Value] = {}

        def value(x: Tensor, beside: int | None = None, axis: int = 0) -> Value:
            feed = _Feed(slots[x], beside, axis)
            if feed not in values and x.value is not None and x.value.size == 1:
                values[feed] = constant(x.value, x.dtype)
            elif feed not in values:
                values[feed] = self.chain.input(x.dtype)
                self.feeds.append(feed)
            return values[feed]

        if result := requantize(self.chain, part, value):
            return result
        for layer in part:
            first, *others = layer.inputs
            assert first
            along = (slots[first], layer.attributes["axis"]) if layer.op in QUANTIZERS else ()
            operands = [value(first), *[value(x, *along) if x else None for x in others]]
            values[_Feed(slots[layer.output])] = translate(self.chain, layer, operands)
        return value(part[-1].output)

    def arrange(self, tape: Tape, *inputs: Operand) -> Operand:
        tensors = list(inputs)
        for op, attributes, slots, dtype in self.rules:
            given = [None if slot is None else tensors[slot] for slot in slots]
            tensors.append(Operand("", dtype, checked_shapes(op, given, attributes)[0]))
        fed = []
        for slot, beside, axis in self.feeds:
            x = tensors[slot]
            if beside is not None and not surely(x.count == 1):
                rank = len(tensors[beside].shape)
                x = x.view((x.count, *[1] * (rank - 1 - axis % rank)))
            fed.append(x)
        return self.chain.emit(tape, fed, tensors[-1].shape)


def fuse_branching_chains(layer: Layer, links: Links) -> Fusion | None:
    """Chains whose results may branch and meet again, as in x * sigmoid(x)."""
    return _fuse(layer, links, waits_for=_LONGEST_CHAIN)


def fuse_chains(layer: Layer, links: Links) -> Fusion | None:
    """What is left where branches did not meet again."""
    return _fuse(layer, links, waits_for=1)


def _fuse(root: Layer, links: Links, waits_for: int) -> Fusion | None:
    """Chains grow backwards, so a layer waits if up to `waits_for` readers could take it in."""
    if not is_elementwise(root):
        return None
    readers = links.consumers[root.output]
    if 0 < len(readers) <= waits_for and _can_join(root, readers, links):
        return None
    part = _grow(root, links)
    layers = [*_shared_dequantizers(part, links), *part]
    made = {layer.output for layer in layers}
    # Parameters are aligned with an axis while planning, which a chain's own results cannot be.
    levels = [x for layer in layers if layer.op in QUANTIZERS for x in layer.operands[1:]]
    if len(layers) == 1 or not made.isdisjoint(levels):
        return None
    inputs = [*dict.fromkeys(x for layer in layers for x in layer.operands if x not in made)]
    main = next((layer for layer in reversed(part) if layer.op not in _MINOR_OPS), root)
    attributes = {"chain": tuple(layer.op for layer in layers)}
    x = tabulated_input(layers, inputs)
    build = functools.partial(Lookup if x else Elementwise, part=layers)
    return Fusion(part, main.op, [x] if x else inputs, root.outputs, attributes, build)


def _grow(root: Layer, links: Links) -> list[Layer]:
    """The root and the layers that nothing else needs, in running order."""
    part, taken = [root], {root}
    for layer in part:  # which grows, readers before what they read
        for tensor in layer.operands:
            producer, readers = links.producer(tensor), links.consumers[tensor]
            if not producer or producer in taken or len(part) == _LONGEST_CHAIN:
                continue
            if all(each in taken for each in readers) and _can_join(producer, readers, links):
                part.append(producer)
                taken.add(producer)
    return part[::-1]


def _shared_dequantizers(part: Sequence[Layer], links: Links) -> list[Layer]:
    """Others need these too, but reading their bytes again is cheaper than reading their floats."""
    read = dict.fromkeys(x for layer in part for x in layer.operands)
    sources = [links.producer(x, "DequantizeLinear") for x in read]
    return [each for each in sources if each and each not in part and is_elementwise(each)]


def _can_join(producer: Layer, readers: Sequence[Layer], links: Links) -> bool:
    """A result that is broadcast would be computed many times over, so it has to be a cheap one.

    A chain ends where it quantizes, since that is where the fastest instructions end.
    """
    result, cheap = producer.output, producer.op == "DequantizeLinear"
    if result in links.outputs or producer.op == "QuantizeLinear" or not is_elementwise(producer):
        return False
    return all(is_elementwise(x) and (cheap or result.shape == x.output.shape) for x in readers)
