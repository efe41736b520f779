"""Folds padding with zeros into the convolution or the average that follows it."""

from __future__ import annotations

from manylane.graph import Graph, Layer, Tensor, scalar
from manylane.optimizer.axes import channel_axis, padding
from manylane.optimizer.quantized import quantize_alike
from manylane.optimizer.rewriter import Replacement, Rewriter, Rules, rule


def fold_padding(graph: Graph) -> bool:
    return graph.has("Pad") and Rules(_fold).rewrite(graph)


@rule("AveragePool", "Conv")
def _fold(rewriter: Rewriter, layer: Layer) -> Replacement:
    pad = _zero_pad(rewriter, layer.operand(0))
    if not pad or layer.attributes["auto_pad"] not in ("NOTSET", "VALID"):
        return None
    widths = padding(pad)
    unpadded = [widths.pop(channel_axis(layer)), widths.pop(0)]
    added = [pair[side] for side in (0, 1) for pair in widths]
    if unpadded != [(0, 0), (0, 0)] or min(added) < 0:
        return None
    own = layer.attributes["pads"] if layer.attributes["auto_pad"] == "NOTSET" else None
    pads = tuple(map(sum, zip(added, own or [0] * len(added), strict=True)))
    changes = {"pads": pads, "auto_pad": "NOTSET"}
    if layer.op == "AveragePool":
        leaves_out = any(own or ()) and not layer.attributes["count_include_pad"]
        if leaves_out or layer.attributes["ceil_mode"]:
            return None
        return rewriter.copy(layer, [pad.operand(0)], count_include_pad=1, **changes)
    return rewriter.copy(layer, [pad.operand(0), *layer.inputs[1:]], **changes)


def _zero_pad(rewriter: Rewriter, tensor: Tensor) -> Layer | None:
    """The Pad that gives `tensor`, perhaps through a round trip to integers that loses nothing."""
    pad = rewriter.producer(tensor, "Pad")
    if last := rewriter.producer(tensor, "DequantizeLinear"):
        quantize = rewriter.producer(last.operand(0), "QuantizeLinear")
        pad = rewriter.feeder(quantize, "Pad")
        first = rewriter.feeder(pad, "DequantizeLinear")
        if not (quantize and first and all(quantize_alike(last, q) for q in (quantize, first))):
            return None
    if not pad or pad.attributes["mode"] != "constant":
        return None
    return pad if scalar(pad.input(2), 0) == 0 else None
