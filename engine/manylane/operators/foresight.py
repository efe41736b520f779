"""What folding will find out, for importers, which need some of it while they write the layers."""

from __future__ import annotations

from contextlib import suppress

from manylane.errors import ModelError
from manylane.graph import Array, Layer, Tensor, Unknown
from manylane.operators.allowance import Allowance, is_foldable
from manylane.operators.application import infer
from manylane.operators.symbolic import evaluate_symbolically
from manylane.operators.traits import SHAPE_READERS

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

    def infer(self, layer: Layer, *, certain: bool = True) -> None:
        """Infers a layer's outputs from all that is known of its inputs, and takes note of it."""
        written, layer.inputs = layer.inputs, self._informed(layer.inputs)
        try:
            infer(layer)
        except ModelError:
            # What only the values show is for folding to report, if the layer is ever needed.
            layer.inputs = written
            infer(layer, certain=certain)
        layer.inputs = written
        if layer.op == "If":
            self._note_if(layer)
        else:
            self._note(layer)

    def note_same(self, tensor: Tensor, source: Tensor) -> None:
        """`tensor` stands for `source`, as does an input of a subgraph for what it captures."""
        self._note(Layer("Identity", [source], [tensor]))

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
            elif constants := self._allowance.fold(self._copy(layer)):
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

    def _informed(self, inputs: list[Tensor | None]) -> list[Tensor | None]:
        return [tensor and self._known.get(tensor, tensor) for tensor in inputs]

    def _copy(self, layer: Layer) -> Layer:
        """One that reads what is known of the inputs, and whose outputs may be written on."""
        outputs = [Tensor(y.name, y.dtype, y.shape, kind=y.kind) for y in layer.outputs]
        return Layer(layer.op, self._informed(layer.inputs), outputs, layer.attributes, layer.name)

    def _note(self, layer: Layer) -> None:
        self._allowance.grant(layer.operands)
        variables = [x for x in self._informed(layer.inputs) if x and x.value is None]
        if layer.op in SHAPE_READERS or all(x.symbolic is not None for x in variables):
            with suppress(ModelError, Unknown):
                self._evaluate(layer)
        if all(x in self._deferred for x in variables) and is_foldable(layer):
            self._deferred.update(dict.fromkeys(layer.outputs, layer))

    def _evaluate(self, layer: Layer) -> None:
        informed = self._copy(layer)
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
