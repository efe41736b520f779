"""Where only one position of [batch, positions, width] is wanted, the others are not computed."""

from __future__ import annotations

from manylane.errors import UnsupportedError
from manylane.graph import Graph, Layer, Links, Tensor, scalar
from manylane.operators import make_layer
from manylane.operators.traits import ELEMENTWISE
from manylane.optimizer.rewriter import Replacement, Rewriter, integers

_PRODUCTS = "MatMul", "com.microsoft.MatMulNBits"
_MOST_LAYERS = 64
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

    tail = _tail(ending, Links(graph.layers, graph.outputs))

    def change(rewriter: Rewriter, layer: Layer) -> Replacement:
        return _narrowed(rewriter, layer.operand(0), tail, -1, {}) if layer is ending else None

    Rewriter(graph).sweep(change)


def keep_gathered_positions(graph: Graph) -> bool:
    """A classifier reads only the first or the last position of its encoder's last layer."""
    gathers = {layer: at for layer in graph.layers if (at := _gathered(layer)) is not None}
    links = Links(graph.layers if gathers else (), graph.outputs)
    tails = {layer: tail for layer in gathers if any(map(_is_costly, tail := _tail(layer, links)))}

    def change(rewriter: Rewriter, layer: Layer) -> Replacement:
        if layer not in tails:
            return None
        x = _narrowed(rewriter, layer.operand(0), tails[layer], gathers[layer], {})
        return rewriter.copy(layer, [x, layer.operand(1)])

    return bool(tails) and Rewriter(graph).sweep(change)


def _gathered(layer: Layer) -> int | None:
    if layer.op != "Gather" or layer.attributes["axis"] not in (1, -2):
        return None
    shape, position = layer.operand(0).shape or (), scalar(layer.input(1))
    return position if len(shape) == 3 and shape[1] != 1 and position in (0, -1) else None


def _is_costly(layer: Layer) -> bool:
    return layer.op in _PRODUCTS


def _tail(reader: Layer, links: Links) -> set[Layer]:
    """The layers that work position by position, and whose results lead only to `reader`."""
    found = [reader]
    for layer in found:  # which grows, readers before what they read
        for x in layer.operands:
            source = links.producer(x)
            is_private = x not in links.outputs and all(y in found for y in links.consumers[x])
            is_new = source not in found and len(found) <= _MOST_LAYERS
            if source and is_private and is_new and _is_by_position(source):
                found.append(source)
    return set(found[1:])


def _is_by_position(layer: Layer) -> bool:
    first, *others = ranks = [None if x.shape is None else x.rank for x in layer.operands]
    if len(layer.outputs) > 1 or len(layer.output.shape or ()) != 3:
        return False
    if layer.op in ELEMENTWISE:
        return {*ranks} <= {0, 1, 3}
    if first != 3 or any(x.value is None for x in layer.operands[1:]):
        return False
    if layer.op in ("LayerNormalization", "RMSNormalization"):
        return layer.attributes["axis"] in (2, -1) and {*others} <= {0, 1}
    return layer.op in _PRODUCTS and (layer.op != "MatMul" or others == [2])


def _narrowed(
    rewriter: Rewriter, x: Tensor, tail: set[Layer], position: int, done: dict[Tensor, Tensor]
) -> Tensor:
    if x not in done and (layer := rewriter.producer(x)) in tail and layer:
        count = len(layer.inputs) if layer.op in ELEMENTWISE else 1
        inputs = [
            _narrowed(rewriter, each, tail, position, done) if each and each.rank == 3 else each
            for each in layer.inputs[:count]
        ]
        done[x] = rewriter.copy(layer, [*inputs, *layer.inputs[count:]])[0]
    elif x not in done:
        bounds = map(integers, ([position], [position + 1 or _END], [1]))
        done[x] = x if x.shape and x.shape[1] == 1 else rewriter.add("Slice", x, *bounds)
    return done[x]
