"""Computes at load time whatever does not depend on a request's data."""

from __future__ import annotations

from collections.abc import Callable

from manylane.errors import ModelError
from manylane.graph import Graph, Layer, Tensor, expanded, scalar, subgraphs
from manylane.limits import MAX_FOLDED_BYTES
from manylane.operators import infer
from manylane.operators.allowance import Allowance
from manylane.operators.flow.subgraphs import refresh_empty_scans
from manylane.operators.foresight import Foresight
from manylane.operators.symbolic import evaluate_symbolically
from manylane.operators.traits import REPEATERS, WEIGHTED
from manylane.optimizer.cleanup import SIMPLIFICATIONS, Duplicates
from manylane.optimizer.quantized import integer_operands, move_quantized_constant
from manylane.optimizer.rewriter import Replacement, Rewriter, Rule, Rules

_MAX_REPEATED_BYTES = 1 << 20
"""Past this, writing the copies at each run is cheaper than keeping and reading them."""
_SIMPLIFYING = Rules(
    move_quantized_constant, Rule(lambda _, layer: evaluate_symbolically(layer)), *SIMPLIFICATIONS
)


def fold(graph: Graph, is_supported: Callable[[Layer], bool]) -> None:
    """Infers every shape anew, and folds as it goes, since each feeds the other. Subgraphs too.

    A composite gives way to its expansion unless it `is_supported`.
    """
    allowance = Allowance()
    for each in graph.walk():
        allowance.grant(tensor for layer in expanded(each.layers) for tensor in layer.operands)
    _Folding(graph, allowance, is_supported, certain=True).run()


class _Folding:
    """`certain` is false for a subgraph: it may never run, so what fails in it is no error yet."""

    def __init__(
        self,
        graph: Graph,
        allowance: Allowance,
        is_supported: Callable[[Layer], bool],
        *,
        certain: bool,
    ) -> None:
        self._graph, self._allowance, self._certain = graph, allowance, certain
        self._is_supported = is_supported
        self._integer_operands: set[Tensor] = set()
        self._weights: set[Tensor] = set()
        self._survey(graph)
        self._merge = Duplicates()

    def run(self) -> None:
        Rewriter(self._graph).sweep(self._visit)

    def _survey(self, graph: Graph) -> None:
        self._integer_operands |= integer_operands(graph)
        for layer in expanded(graph.layers):
            if layer.op in WEIGHTED:
                self._weights.update(layer.operands[1:])

    def _visit(self, rewriter: Rewriter, layer: Layer) -> Replacement:
        if layer.expansion and (layer.is_constant or not self._is_supported(layer)):
            rewriter.sweep_next(layer.expansion)
            return ()
        if layer.op == "If" and (condition := scalar(layer.input(0))) is not None:
            branch = layer.attributes["then_branch" if condition else "else_branch"]
            self._survey(branch)
            return rewriter.inline(branch, layer.operands[1:])
        for subgraph in subgraphs(layer).values():
            _describe_captures(subgraph, layer)
            _Folding(subgraph, self._allowance, self._is_supported, certain=False).run()
        refresh_empty_scans(layer)
        if "captures" in layer.attributes:
            _drop_unread_captures(rewriter, layer)
        try:
            _infer_again(layer)
            constants = None if layer.expansion else self._compute(layer)
        except ModelError:
            if self._certain:
                raise
            for tensor in layer.outputs:
                tensor.shape = None
            return None
        return constants or _SIMPLIFYING(rewriter, layer) or self._merge(rewriter, layer)

    def _compute(self, layer: Layer) -> list[Tensor] | None:
        if layer.op == "DequantizeLinear" and layer.output in self._integer_operands:
            return None
        repeats = layer.op in REPEATERS and layer.output not in self._weights
        return self._allowance.fold(layer, _MAX_REPEATED_BYTES if repeats else MAX_FOLDED_BYTES)


def _infer_again(layer: Layer) -> None:
    if layer.expansion:
        # Its layers are not folded, which would decode weights that the backend wants packed.
        foresight = Foresight()
        for each in layer.expansion:
            foresight.infer(each)
        return
    if layer.op != "Dimensions":
        for tensor in layer.outputs:
            tensor.symbolic = None
    infer(layer)


def _describe_captures(subgraph: Graph, layer: Layer) -> None:
    """Tells a subgraph what has become known of the tensors that it takes from around it."""
    count = layer.attributes.get("captures", 0)
    if not count:
        return
    constants: dict[Tensor, Tensor] = {}
    for inner, outer in zip(subgraph.inputs[-count:], layer.operands[-count:], strict=True):
        inner.shape, inner.symbolic = outer.shape, outer.symbolic
        if outer.value is not None:
            constants[inner] = outer
    for each in subgraph.layers if constants else ():
        each.substitute(constants)
    subgraph.outputs = [constants.get(tensor, tensor) for tensor in subgraph.outputs]


def _drop_unread_captures(rewriter: Rewriter, layer: Layer) -> None:
    count, graphs = layer.attributes.get("captures", 0), subgraphs(layer).values()
    read = {tensor for graph in graphs for each in graph.layers for tensor in each.operands}
    kept = [slot for slot in range(-count, 0) if any(g.inputs[slot] in read for g in graphs)]
    if len(kept) < count:
        for graph in graphs:
            graph.inputs[-count:] = [graph.inputs[slot] for slot in kept]
        rewriter.rewire(layer, layer.inputs[:-count] + [layer.inputs[slot] for slot in kept])
        layer.attributes["captures"] = len(kept)
