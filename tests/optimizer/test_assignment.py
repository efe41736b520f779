import numpy as np
import pytest

from manylane import GraphBuilder
from manylane.backends import Backend, Failure, Layer, OptimizationViews, Substitution, Tensor
from manylane.backends.reference import ReferenceBackend
from manylane.errors import UnsupportedError, UsageError
from manylane.optimizer import Fallback, optimize
from tests.optimizer.helpers import assert_same, built, evaluate, random_feed


class Scripted(Backend):
    """Takes `ops`, and answers with `script(layers by name)`."""

    def __init__(self, ops, script=None, name="scripted"):
        self.ops, self.script, self.name = ops.split(), script, name
        self.handed = []

    def supports(self, layer):
        return layer.op in self.ops

    def optimize(self, subgraph):
        self.handed.append(subgraph)
        if not self.script:
            return super().optimize(subgraph)
        return self.script(**{layer.name: layer for layer in subgraph.layers})

    def create_workload(self, layer, inputs, outputs):
        return layer.payload or ReferenceBackend().create_workload(layer, inputs, outputs)


def diamond():
    """add(sin(x), neg(cos(x))), in which sin and add are not adjacent."""
    b = GraphBuilder()
    x = b.input("x", np.float32, (3,))
    sin = b.add("Sin", x, name="sin")
    neg = b.add("Neg", b.add("Cos", x, name="cos"), name="neg")
    return built(b, b.add("Add", sin, neg, name="add"))


def assigned(*backends):
    graph, backends = diamond(), [*backends, ReferenceBackend()]
    fallbacks = optimize(graph, backends)
    feed = random_feed(graph)
    assert_same(evaluate(graph, feed, backends), evaluate(diamond(), feed))
    return [(layer.name, layer.backend) for layer in graph.layers], fallbacks, graph


def fused(inputs, outputs):
    return Layer("SinAdd", inputs, outputs, payload=lambda x, other: [np.sin(x) + other])


def test_a_declined_layer_does_not_split_a_subgraph_that_can_wait_for_it():
    backend = Scripted("Sin Neg Add")
    layers, fallbacks, _ = assigned(backend)
    assert layers == [("cos", "reference")] + [(n, "scripted") for n in ("sin", "neg", "add")]
    (subgraph,) = backend.handed
    assert [tensor.name for tensor in subgraph.inputs] == ["x", "cos:0"]
    assert [tensor.name for tensor in subgraph.outputs] == ["y0"]
    assert fallbacks == [Fallback(("cos",), "Cos(float32) is declined", "scripted", "reference")]


def test_a_substitution_may_cover_layers_that_are_apart():
    def script(sin, cos, neg, add):
        replacement = fused([sin.input(0), neg.output], add.outputs)
        return OptimizationViews([Substitution([add, sin], [replacement])], [], [cos, neg])

    layers, fallbacks, graph = assigned(Scripted("Sin Cos Neg Add", script))
    assert layers == [("cos", "scripted"), ("neg", "scripted"), ("sin", "scripted")]
    assert graph.layers[-1].sources == ("sin", "add")
    assert fallbacks == []


def test_a_layer_that_a_replacement_reads_past_is_dropped():
    def script(sin, cos, neg, add):
        replacement = fused([sin.input(0), neg.output], add.outputs)
        return OptimizationViews([Substitution([add], [replacement])], [], [sin, cos, neg])

    layers, _, _ = assigned(Scripted("Sin Cos Neg Add", script))
    assert [name for name, _ in layers] == ["cos", "neg", "add"]


def test_only_failed_layers_are_offered_to_the_next_backend():
    def script(sin, cos, neg, add):
        return OptimizationViews(failed=[Failure([cos, neg], "too hot")], untouched=[sin, add])

    second = Scripted("Sin Neg", name="second")
    layers, fallbacks, _ = assigned(Scripted("Sin Cos Neg Add", script), second)
    owners = {"sin": "scripted", "cos": "reference", "neg": "second", "add": "scripted"}
    assert dict(layers) == owners
    assert fallbacks == [
        Fallback(("neg",), "too hot", "scripted", "second"),
        Fallback(("cos",), "too hot", "scripted", "reference"),
    ]


def test_all_layers_without_a_backend_are_listed():
    with pytest.raises(UnsupportedError, match=r"Sin 'sin'.*Cos 'cos'"):
        optimize(diamond(), [Scripted("Neg Add")])


def _replacing(part, replacement, *untouched):
    return OptimizationViews([Substitution(part, replacement)], [], list(untouched))


INVALID = {
    "appears 0 times": lambda sin, cos, neg, add: OptimizationViews(untouched=[sin, cos, neg]),
    "appears 2 times": lambda sin, cos, neg, add: OptimizationViews(
        [], [Failure([sin], "")], [sin, cos, neg, add]
    ),
    "not in the subgraph": lambda **layers: OptimizationViews(
        untouched=[*layers.values(), Layer("Relu", [], [])]
    ),
    "empty part": lambda **layers: _replacing([], [], *layers.values()),
    "'y0' is needed later": lambda sin, cos, neg, add: _replacing([add], [], sin, cos, neg),
    "reads tensor 'sin:0'": lambda sin, cos, neg, add: _replacing([sin], [], cos, neg, add),
    "reads tensor 'stray'": lambda sin, cos, neg, add: _replacing(
        [sin], [fused([Tensor("stray", np.float32)], sin.outputs)], cos, neg, add
    ),
    "has a value already": lambda sin, cos, neg, add: _replacing(
        [sin], [fused(sin.inputs, [sin.output, cos.output])], cos, neg, add
    ),
    "cycle": lambda sin, cos, neg, add: _replacing(
        [cos, add], [fused([sin.output, neg.output], [cos.output, add.output])], sin, neg
    ),
    "in place of OptimizationViews": lambda **_: None,
    "raised ZeroDivisionError": lambda **_: 1 / 0,
}


@pytest.mark.parametrize("cause", INVALID)
def test_an_invalid_answer_names_the_backend_and_the_cause(cause):
    with pytest.raises(UsageError, match=f"backend 'scripted'.*{cause}"):
        assigned(Scripted("Sin Cos Neg Add", INVALID[cause]))
