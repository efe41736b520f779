"""What folding will find out, for importers, which need some of it while they write the layers."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from manylane.errors import ModelError
from manylane.graph import Array, Layer, Tensor, Unknown
from manylane.operators.allowance import Allowance, is_foldable
from manylane.operators.application import infer
from manylane.operators.symbolic import evaluate_symbolically

_SMALL = 256
"""Elements enough for axes, shapes and paddings. Anything larger is computed only on demand."""


class Foresight:
    """Is shown each new layer of one model, and knows which tensors are constants in all but name.

    No layer is replaced and no tensor is given a value, so the optimizer still sees the model as
    it was written, with each DequantizeLinear in its place. Only shapes are made more exact.
    """

    def __init__(self) -> None:
        self._allowance = Allowance()
        self._known: dict[Tensor, Tensor] = {}
        self._deferred: dict[Tensor, Layer] = {}

    def note(self, layer: Layer) -> None:
        """Takes in a layer whose inputs' layers were noted, and sharpens its outputs' shapes."""
        self._allowance.grant(layer.operands)
        if layer.op == "If":
            self._note_if(layer)
            return
        # Whatever is wrong with a layer is for folding to report, if the layer is ever needed.
        with suppress(ModelError, Unknown):
            self._sharpen(layer)
        settled = (self._value(x) is not None or x in self._deferred for x in layer.operands)
        if all(settled) and is_foldable(layer):
            self._deferred.update(dict.fromkeys(layer.outputs, layer))

    def note_same(self, tensor: Tensor, source: Tensor) -> None:
        """`tensor` stands for `source`, as does an input of a subgraph for what it captures."""
        self.note(Layer("Identity", [source], [tensor]))

    def value(self, tensor: Tensor) -> Array | None:
        """None if it depends on a run's data, or if computing it is past the limits on folding."""
        pending = [tensor]
        while pending:
            if self._value(wanted := pending.pop()) is not None:
                continue
            if (layer := self._deferred.get(wanted)) is None:
                return None
            if missing := [x for x in layer.operands if self._value(x) is None]:
                pending += [wanted, *missing]
            elif constants := self._allowance.fold(self._informed(layer)):
                self._known.update(zip(layer.outputs, constants, strict=True))
            else:
                del self._deferred[wanted]
                return None
        return self._value(tensor)

    def constants(self, layer: Layer) -> list[Tensor] | None:
        """The outputs of a layer of constants, if it is small enough to compute at once."""
        if not layer.is_constant:
            return None
        if layer.output in self._known:
            return [self._known[tensor] for tensor in layer.outputs]
        small = all(map(_is_small, (*layer.operands, *layer.outputs)))
        return self._allowance.fold(layer) if small else None

    def _value(self, tensor: Tensor) -> Array | None:
        return self._known.get(tensor, tensor).value

    def _informed(self, layer: Layer) -> Layer:
        """A copy of the layer that reads what is known of its inputs."""
        inputs = [tensor and self._known.get(tensor, tensor) for tensor in layer.inputs]
        return replace(layer, inputs=inputs, outputs=[replace(each) for each in layer.outputs])

    def _sharpen(self, layer: Layer) -> None:
        informed = layer
        if any(x in self._known or x.symbolic is not None for x in layer.operands):
            infer(informed := self._informed(layer))
        elif layer.op in ("Shape", "Size") or layer.is_constant:
            informed = self._informed(layer)
        else:
            return
        for tensor, sharper in zip(layer.outputs, informed.outputs, strict=True):
            tensor.shape = tensor.shape if sharper.shape is None else sharper.shape
        results = self.constants(informed) or evaluate_symbolically(informed) or informed.outputs
        for tensor, result in zip(layer.outputs, results, strict=True):
            if result.value is not None or result.symbolic is not None:
                self._known[tensor] = result

    def _note_if(self, layer: Layer) -> None:
        condition = self._value(layer.operand(0))
        if condition is not None and condition.size == 1:
            branch = layer.attributes["then_branch" if condition.item() else "else_branch"]
            for tensor, source in zip(layer.outputs, branch.outputs, strict=False):
                tensor.shape = source.shape
                self.note_same(tensor, source)


def _is_small(tensor: Tensor) -> bool:
    return tensor.shape is not None and isinstance(size := tensor.size, int) and size <= _SMALL
