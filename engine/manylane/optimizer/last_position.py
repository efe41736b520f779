"""Cuts a decoder's logits down to those of the last position, before they are computed."""

from __future__ import annotations

from manylane.errors import UnsupportedError
from manylane.graph import Graph, Layer, Tensor
from manylane.operators import make_layer
from manylane.operators.traits import ELEMENTWISE
from manylane.optimizer.rewriter import Replacement, Rewriter, integers

_BY_POSITION = ELEMENTWISE, "MatMul", "com.microsoft.MatMulNBits"
_END = 2**63 - 1


def keep_last_position(graph: Graph) -> None:
    """The output `logits` becomes [batch, 1, vocabulary]."""
    logits = next((y for y in graph.outputs if y.name == "logits"), None)
    if logits is None or len(logits.shape or range(3)) != 3:
        raise UnsupportedError(
            "a decoder has an output 'logits' of [batch, positions, vocabulary], and the outputs "
            f"of this model are {[y.name for y in graph.outputs]}"
        )
    ending = make_layer("Identity", [logits], outputs=["logits"], name="logits")
    graph.outputs[graph.outputs.index(logits)], graph.layers = (
        ending.output,
        [*graph.layers, ending],
    )
    graph.labels.pop("logits", None)

    def change(rewriter: Rewriter, layer: Layer) -> Replacement:
        return _last(rewriter, layer.operand(0)) if layer is ending else None

    Rewriter(graph).sweep(change)


def _last(rewriter: Rewriter, x: Tensor) -> Tensor:
    layer = rewriter.private_producer(x, *_BY_POSITION)
    if (
        layer
        and len(layer.operand(0).shape or ()) == 3
        and all(_is_weight(layer, each) for each in layer.operands[1:])
    ):
        return rewriter.copy(layer, [_last(rewriter, layer.operand(0)), *layer.inputs[1:]])[0]
    return rewriter.add("Slice", x, integers([-1]), integers([_END]), integers([1]))


def _is_weight(layer: Layer, operand: Tensor) -> bool:
    """Whether it is a constant that is the same for all positions."""
    most_axes = 1 if layer.op in ELEMENTWISE else 2 if layer.op == "MatMul" else 3
    return operand.value is not None and operand.rank <= most_axes
