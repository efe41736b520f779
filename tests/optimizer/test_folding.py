import numpy as np
import pytest

from manylane.backends.reference import ReferenceBackend
from manylane.builder import GraphBuilder
from manylane.errors import ModelError, UsageError
from manylane.operators import allowance
from manylane.optimizer import optimize
from tests.optimizer.helpers import (
    assert_same,
    built,
    evaluate,
    operators,
    optimized,
    random_feed,
    weights,
)


@pytest.fixture
def b():
    return GraphBuilder()


def test_constants_are_folded_and_dead_and_duplicate_layers_go(b):
    x = b.input("x", np.float32, (2, 3))
    shift = b.add("Exp", b.add("Transpose", weights(3, 2)))
    b.add("Tanh", x)
    first, second = (b.add("Relu", b.add("Sub", x, 2)) for _ in range(2))
    graph = optimized(b, b.add("Add", b.add("Mul", first, second), shift))
    assert operators(graph) == {"Sub": 1, "Relu": 1, "Mul": 1, "Add": 1}


def test_layers_that_differ_only_in_the_sign_of_zero_are_not_merged(b):
    x = b.input("x", np.float32, (3,))
    assert len(optimized(b, b.add("Div", x, 0.0), b.add("Div", x, -0.0)).layers) == 2


def test_random_layers_are_neither_folded_nor_merged(b):
    graph = built(b, b.add("Sub", *(b.add("RandomNormal", shape=(4,)) for _ in range(2))))
    optimize(graph, [ReferenceBackend()])
    assert operators(graph)["RandomNormal"] == 2


def test_layers_that_do_nothing_go(b):
    y = x = b.input("x", np.float32, ("n", 3))
    y = b.add("Cast", b.add("Dropout", b.add("Identity", y)), to=np.float32)
    y = b.add("Reshape", b.add("Unsqueeze", y, [0]), [-1, 3])
    y = b.add("Transpose", b.add("Transpose", y))
    y = b.add("Expand", b.add("Slice", y, [0], [2**63 - 1]), [1, 3])
    assert operators(optimized(b, b.add("Add", x, y))) == {"Add": 1}


def test_a_reversal_is_not_taken_for_a_slice_that_does_nothing(b):
    x = b.input("x", np.float32, (4,))
    assert operators(optimized(b, b.add("Slice", x, [-1], [-9], [0], [-1]))) == {"Slice": 1}


def test_each_output_keeps_its_name_and_gets_a_layer_of_its_own(b):
    x = b.input("x", np.float32, (2,))
    y = b.add("Relu", x)
    graph = optimized(b, x, y, y, b.add("Neg", weights(2)))
    assert [layer.output for layer in graph.layers if layer.op != "Identity"] == [graph.outputs[1]]
    assert {layer.output for layer in graph.layers} == set(graph.outputs)
    assert len(set(graph.outputs)) == 4
    assert graph.inputs[0].name == "x"


def test_a_big_fill_is_not_materialised_unless_it_is_a_weight(b):
    x = b.input("x", np.float32, (1, 1024))
    big = [b.add("ConstantOfShape", [size, 1024]) for size in (512, 1024)]
    graph = optimized(b, b.add("Add", x, big[0]), b.add("MatMul", x, big[1]))
    assert operators(graph) == {"ConstantOfShape": 1, "Add": 1, "MatMul": 1}


def test_folding_stops_when_its_allowance_is_spent(b, monkeypatch):
    monkeypatch.setattr(allowance, "MAX_FOLDED_BYTES", 1024)
    y = b.constant(weights(256))
    for _ in range(20):
        y = b.add("Sin", y)
    assert operators(optimized(b, y)) == {"Sin": 20 - 4 * (1024 + 1024) // 1024}


def test_a_bad_constant_index_is_a_model_error(b):
    graph = built(b, b.add("Gather", weights(3), b.add("Neg", [7]), name="pick"))
    with pytest.raises(ModelError, match="pick"):
        optimize(graph, [ReferenceBackend()])


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_quantized_weights_stay_integers_and_are_moved_as_such(b, axis):
    x = b.input("x", np.float32, (2, 6))
    stored = (weights(4, 6) * 30).astype(np.int8)
    scale = 0.1 if axis is None else np.abs(weights(stored.shape[axis]))
    real = b.add("DequantizeLinear", stored, scale, axis=axis or 0)
    moved = b.add("Unsqueeze", b.add("Transpose", real), [0])
    graph = optimized(b, b.add("MatMul", x, moved))
    assert operators(graph) == {"DequantizeLinear": 1, "MatMul": 1}
    assert graph.layers[0].operand(0).shape == (1, 6, 4)


def test_a_quantized_constant_in_float_arithmetic_is_folded(b):
    x = b.input("x", np.float32, (2,))
    real = b.add("DequantizeLinear", np.int8([3, 4]), 0.5)
    assert operators(optimized(b, b.add("Sub", x, real))) == {"Sub": 1}


def test_arithmetic_on_shapes_becomes_one_layer(b):
    x = b.input("x", np.float32, ("batch", "length", 6))
    shape = b.add("Shape", b.add("Relu", x))
    batch, length, width = (b.add("Gather", shape, [axis]) for axis in range(3))
    target = b.add("Concat", b.add("Mul", length, 2), batch, b.add("Div", width, 2), axis=0)
    target = b.add("Where", b.add("Equal", target, -1), 1, target)
    graph = optimized(b, b.add("Reshape", x, target))
    assert operators(graph) == {"Dimensions": 1, "Reshape": 1}
    assert graph.outputs[0].info.shape == (None, "batch", 3)
    assert evaluate(graph, {"x": np.zeros((5, 0, 6), np.float32)})[0].shape == (0, 5, 3)


def test_a_quotient_that_may_be_negative_is_rounded_as_onnx_says(b):
    x = b.input("x", np.float32, ("n",))
    optimized(b, b.add("Div", b.add("Sub", b.add("Size", x), 10), 2))


def test_shapes_that_depend_on_data_are_left_to_the_run(b):
    x = b.input("x", np.float32, (5,))
    graph = optimized(b, b.add("Shape", b.add("NonZero", b.add("Relu", x))))
    assert operators(graph)["Shape"] == 1


def test_input_shapes_make_shapes_constant(b):
    x = b.input("x", np.float32, ("n", "m"))
    graph = optimized(b, b.add("Expand", 1.0, b.add("Shape", x)), x, input_shapes={"x": (3, None)})
    assert [tensor.info.shape for tensor in graph.outputs] == [(3, "m"), (3, "m")]


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ({"z": (1, 4)}, r"'z', and the inputs are \['x'\]"),
        ({"x": (1,)}, r"the model has \['n', 4\]"),
        ({"x": (1, 5)}, r"the model has \['n', 4\]"),
        ({"x": (-1, 4)}, "negative"),
        ({"x": (1.5, 4)}, "1.5 is not a size"),
        ({"x": (2**40, 4)}, "past the limit"),
        ({"x": 4}, "a tuple of sizes"),
        ({"x": (3, 4)}, "does not fit the model.*broadcast"),
        ([(1, 4)], "must map"),
    ],
)
def test_bad_input_shapes_are_refused(b, shapes, cause):
    graph = built(b, b.add("Add", b.input("x", np.float32, ("n", 4)), weights(2, 4)))
    with pytest.raises(UsageError, match=cause):
        optimize(graph, [ReferenceBackend()], input_shapes=shapes)


def _branch(op, *constants):
    inner = GraphBuilder()
    x, shift = inner.input("x", np.float32, ("n", 3)), inner.input("shift", np.float32, (3,))
    y = inner.add("Identity", inner.add("Add", x, inner.add("Exp", shift)))
    return inner.build({"y": inner.add(op, y, *constants)})


def _choice(b, x, condition, otherwise=("Neg",)):
    branches = {"then_branch": _branch("Relu"), "else_branch": _branch(*otherwise)}
    return b.add("If", condition, x, weights(3), captures=2, **branches)


def test_an_if_that_shapes_decide_is_inlined(b):
    x = b.input("x", np.float32, ("n", 3))
    y = _choice(b, x, b.add("Equal", b.add("Gather", b.add("Shape", x), 1), 4))
    assert operators(optimized(b, y)) == {"Add": 1, "Neg": 1}


def test_subgraphs_are_optimized_and_assigned(b):
    x = b.input("x", np.float32, ("n", 3))
    graph = optimized(b, _choice(b, x, b.input("c", bool, ())))
    assert [list(operators(each)) for each in graph.walk()] == [
        ["If"],
        ["Add", "Relu"],
        ["Add", "Neg"],
    ]
    assert {layer.backend for each in graph.walk() for layer in each.layers} == {"reference"}


def test_a_branch_that_cannot_run_is_no_error_until_it_is_taken(b):
    x = b.input("x", np.float32, ("n", 3))
    y = _choice(b, x, b.input("c", bool, ()), otherwise=("Squeeze", [0]))
    feed = {"x": weights(2, 3), "c": np.array(True)}
    optimized(b, y, feed=feed, input_shapes={"x": (2, 3)})


def test_half_precision_is_computed_in_float32_but_explicit_rounding_stays(b):
    x = b.input("x", np.float16, (4,))
    large = b.add("Div", b.add("Mul", x, 60000), 60000)
    rounded = b.add("Cast", b.add("Cast", b.input("z", np.float32, (4,)), to=np.float16), to="f4")
    graph = built(b, large, rounded)
    optimize(graph, [ReferenceBackend()])
    feed = {"x": np.float16([1, 2, 3, 4]), "z": weights(4)}
    assert_same(evaluate(graph, feed), [feed["x"], feed["z"].astype("f2").astype("f4")], 0)
    assert operators(graph) == {"Cast": 4, "Mul": 1, "Div": 1}


def test_every_pass_is_timed(b):
    graph = optimized(b, b.add("Relu", b.input("x", np.float32, (1,))))
    assert {"fold", "move_channels_last", "assign_backends"} <= graph.profiler.phases.keys()


def test_a_deep_graph_needs_no_recursion(b):
    y = b.input("x", np.float32, (1, 2, 2, 2))
    y = b.add("Conv", y, weights(2, 2, 1, 1))
    for _ in range(600):
        y = b.add("Identity", b.add("Tanh", b.add("Neg", y)))
    graph = built(b, y)
    optimize(graph, [ReferenceBackend()])
    assert operators(graph) == {"Transpose": 2, "Conv": 1, "Neg": 600, "Tanh": 600}
    assert np.isfinite(evaluate(graph, random_feed(graph))[0]).all()
