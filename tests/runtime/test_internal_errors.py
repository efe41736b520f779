"""The engine's bugs are reported as its own, and nobody else's are."""

import dataclasses

import numpy as np
import pytest

import manylane as ml
from manylane.backends import Backend
from manylane.backends.reference import ReferenceBackend
from manylane.operators import OPERATORS
from manylane.optimizer import driver, folding

X = np.ones(2, np.float32)


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def break_sine(monkeypatch, part, error):
    def fail(x):
        raise error

    monkeypatch.setitem(OPERATORS, "Sin", dataclasses.replace(OPERATORS["Sin"], **{part: fail}))


def sine(of_constant=False):
    builder = ml.GraphBuilder()
    x = builder.input("x", np.float32, (2,))
    y = builder.add("Sin", X if of_constant else x, name="culprit")
    return builder.build({"y": builder.add("Add", x, y)})


def in_a_branch(graph):
    builder = ml.GraphBuilder()
    x = builder.input("x", np.float32, (2,))
    condition = builder.add("Greater", builder.add("ReduceSum", x), 0.0)
    y = builder.add("If", condition, x, captures=1, then_branch=graph, else_branch=graph)
    return builder.build({"y": y})


def run(graph, backends=("reference",), **options):
    with ml.Runtime(threads=1) as runtime:
        return runtime.load_blocking(graph, backends=backends, **options).run(X)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("part", "folded"), [("shape", False), ("dtype", False), ("compute", False), ("compute", True)]
)
def test_a_bug_in_an_operator_names_the_layer(monkeypatch, part, folded, nested):
    graph = in_a_branch(sine(folded)) if nested else sine(folded)
    break_sine(monkeypatch, part, bug := TypeError("oops"))
    with pytest.raises(ml.InternalError, match=r"culprit.*TypeError: oops") as caught:
        run(graph)
    assert caught.value.__cause__ is bug


@pytest.mark.parametrize(
    "target",
    [
        (folding, "evaluate_symbolically"),
        (driver, "fold"),
        (ReferenceBackend, "supports"),
        (ReferenceBackend, "create_workload"),
        ("manylane.runtime.library.Ports",),
        ("manylane.runtime.ports.Ports.bind",),
    ],
)
def test_a_bug_anywhere_else(monkeypatch, target):
    monkeypatch.setattr(*target, raising(bug := KeyError("oops")))
    with pytest.raises(ml.InternalError) as caught:
        run(sine())
    assert caught.value.__cause__ is bug


@pytest.mark.parametrize("folded", [False, True])
def test_running_out_of_memory_is_no_bug(monkeypatch, folded):
    graph = sine(folded)
    break_sine(monkeypatch, "compute", MemoryError())
    with pytest.raises(ml.OverloadedError, match="out of memory"):
        run(graph)


@pytest.mark.parametrize(
    ("raised", "early", "expected"),
    [
        (ValueError, False, ml.InputError),
        (ValueError, True, ml.ModelError),
        (RuntimeError, False, RuntimeError),
        (RuntimeError, True, RuntimeError),
    ],
)
def test_a_third_party_backend_answers_for_itself(raised, early, expected):
    class Faulty(Backend):
        name = "faulty"

        def supports(self, layer):
            return layer.op == "Sin"

        def create_workload(self, layer, inputs, outputs):
            fail = raising(raised("theirs"))
            return fail() if early else fail

    with pytest.raises(expected, match="theirs"):
        run(in_a_branch(sine()), [Faulty(), "reference"])


def test_a_callback_answers_for_itself_inside_a_branch():
    def callback(layer, outputs):
        if layer.op == "Sin":
            raise KeyError("theirs")

    with pytest.raises(KeyError, match="theirs"):
        run(in_a_branch(sine()), debug_callback=callback)
