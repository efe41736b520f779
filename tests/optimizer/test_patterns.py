import math

import numpy as np
import pytest

from manylane.builder import GraphBuilder
from tests.optimizer.helpers import operators, optimized, weights


@pytest.fixture
def b():
    return GraphBuilder()


@pytest.fixture
def x(b):
    return b.input("x", np.float32, ("n", 2, 8))


@pytest.fixture
def image(b):
    return b.input("image", np.float32, ("n", 4, 5, 6))


def compute(graph):
    """The operators, layout changes aside."""
    return {op: count for op, count in operators(graph).items() if op != "Transpose"}


def _root_mean_square(b, x, axes):
    mean = b.add("ReduceMean", b.add("Pow", x, 2), axes)
    return b.add("Sqrt", b.add("Add", mean, 1e-2))


@pytest.mark.parametrize("axes", [[-1], [1, 2]])
def test_layer_normalization(b, x, axes):
    centred = b.add("Sub", x, b.add("ReduceMean", x, axes))
    y = b.add("Div", centred, _root_mean_square(b, centred, axes))
    y = b.add("Add", b.add("Mul", y, weights(8)), weights(8, seed=2))
    assert operators(optimized(b, y)) == {"LayerNormalization": 1}


def test_layer_normalization_as_tensorflow_writes_it(b, x):
    mean = b.add("ReduceMean", x, [-1])
    inverse_root = b.add("Reciprocal", _root_mean_square(b, b.add("Sub", x, mean), [-1]))
    factor = b.add("Mul", inverse_root, weights(8))
    shift = b.add("Sub", weights(8, seed=2), b.add("Mul", mean, factor))
    y = b.add("Add", b.add("Mul", x, factor), shift)
    assert operators(optimized(b, y)) == {"LayerNormalization": 1}


def test_normalization_over_another_axis_is_left_alone(b, x):
    y = b.add("Div", x, _root_mean_square(b, x, [1]))
    assert "ReduceMean" in operators(optimized(b, y))


@pytest.mark.parametrize("inverse", [("Reciprocal",), ("Div", 1.0)])
def test_rms_normalization(b, x, inverse):
    y = b.add("Mul", x, b.add(*inverse, _root_mean_square(b, x, [-1])))
    assert operators(optimized(b, b.add("Mul", weights(8), y))) == {"RMSNormalization": 1}


def _erf_gate(b, x, root=2**0.5):
    return b.add("Add", b.add("Erf", b.add("Div", x, root)), 1)


def _tanh_gate(b, x):
    inner = b.add("Add", x, b.add("Mul", b.add("Pow", x, 3), 0.044715))
    return b.add("Add", 1, b.add("Tanh", b.add("Mul", inner, math.sqrt(2 / math.pi))))


def _factored_tanh_gate(b, x):
    factor = b.add("Add", b.add("Mul", b.add("Mul", x, 0.044715), x), 1)
    return b.add("Add", b.add("Tanh", b.add("Mul", b.add("Mul", x, 0.7978845608), factor)), 1)


@pytest.mark.parametrize("gate", [_erf_gate, _tanh_gate, _factored_tanh_gate])
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 1, 0)])
def test_gelu_in_any_order(b, x, gate, order):
    biased = b.add("Add", x, weights(8))
    first, second, third = ([biased, gate(b, biased), 0.5][index] for index in order)
    graph = optimized(b, b.add("Mul", b.add("Mul", first, second), third))
    assert operators(graph) == {"Add": 1, "Gelu": 1}


def test_a_gelu_with_another_constant_is_left_alone(b, x):
    y = b.add("Mul", b.add("Mul", x, _erf_gate(b, x, 1.41)), 0.5)
    assert "Erf" in operators(optimized(b, y))


@pytest.mark.parametrize("slope", [1, 1.702])
def test_swish(b, x, slope):
    y = b.add("Mul", b.add("Sigmoid", b.add("Mul", x, slope)), x)
    assert operators(optimized(b, y)) == {"Swish": 1}


def test_hard_swish(b, x):
    gated = b.add("Mul", x, b.add("HardSigmoid", x, alpha=1 / 6))
    clipped = b.add("Div", b.add("Mul", x, b.add("Clip", b.add("Add", x, 3), 0, 6)), 6)
    other = b.add("Mul", x, b.add("HardSigmoid", x))
    graph = optimized(b, b.add("Add", gated, clipped), other)
    assert operators(graph) == {"HardSwish": 1, "Add": 1, "HardSigmoid": 1, "Mul": 1}


@pytest.mark.parametrize("transposed", [0, 1])
def test_gemm_between_reshapes(b, x, transposed):
    matrix = weights(3, 8) if transposed else weights(8, 3)
    rows = b.add("Reshape", x, [-1, 8])
    y = b.add("Gemm", rows, matrix, weights(3), alpha=0.5, beta=2.0, transB=transposed)
    target = b.add("Concat", b.add("Shape", x, end=2), [3], axis=0)
    assert operators(optimized(b, b.add("Reshape", y, target))) == {"MatMul": 1, "Add": 1}


def _batch_normalization(b, x, channels):
    scale, bias, mean, root = (weights(channels, seed=seed) for seed in range(4))
    return b.add("BatchNormalization", x, scale, bias, mean, root**2 + 0.1)


@pytest.mark.parametrize(
    ("op", "shape", "group"),
    [("Conv", (6, 4, 3, 3), 1), ("Conv", (6, 2, 1, 1), 2), ("ConvTranspose", (4, 3, 2, 2), 2)],
)
def test_scales_and_shifts_fold_into_a_convolution(b, image, op, shape, group):
    y = _batch_normalization(b, b.add(op, image, weights(*shape), group=group, name="conv"), 6)
    graph = optimized(b, b.add("Div", b.add("Sub", y, weights(6, 1, 1)), 3))
    assert compute(graph) == {op: 1}
    assert {"conv", "BatchNormalization_1"} <= set(graph.layers[1].sources)


def test_a_convolution_with_a_second_reader_keeps_its_weights(b, image):
    y = b.add("Conv", image, weights(6, 4, 1, 1))
    graph = optimized(b, _batch_normalization(b, y, 6), y)
    assert compute(graph) == {"Conv": 1, "Mul": 1, "Add": 1}


def test_a_scale_along_another_axis_is_not_folded(b, image):
    y = b.add("Mul", b.add("Conv", image, weights(6, 4, 1, 1)), weights(6))
    assert compute(optimized(b, y)) == {"Conv": 1, "Mul": 1}


def test_batch_normalization_folds_into_a_product(b):
    y = b.add("Gemm", b.input("x", np.float32, ("n", 8)), weights(8, 3), weights(3))
    assert operators(optimized(b, _batch_normalization(b, y, 3))) == {"MatMul": 1, "Add": 1}


@pytest.mark.parametrize(
    ("pad", "op", "attributes", "folds"),
    [
        ({}, "Conv", {"pads": (1, 0, 0, 2)}, True),
        ({}, "Conv", {"auto_pad": "SAME_UPPER"}, False),
        ({"mode": "reflect"}, "Conv", {}, False),
        ({}, "AveragePool", {}, True),
        ({}, "AveragePool", {"pads": (1, 0, 0, 0)}, False),
        ({}, "AveragePool", {"ceil_mode": 1, "strides": (2, 2)}, False),
        ({}, "MaxPool", {}, False),
    ],
)
def test_padding_folds_only_where_it_is_exact(b, image, pad, op, attributes, folds):
    padded = b.add("Pad", image, [0, 0, 1, 2, 0, 0, 0, 1], **pad)
    filters = [weights(2, 4, 3, 3)] if op == "Conv" else []
    graph = optimized(b, b.add(op, padded, *filters, kernel_shape=(3, 3), **attributes))
    assert ("Pad" not in operators(graph)) == folds


def test_operators_of_many_inputs_become_chains(b, x):
    inputs = [b.add(op, x) for op in ("Sin", "Cos", "Tanh")]
    graph = optimized(b, *(b.add(op, *inputs) for op in ("Sum", "Mean", "Max", "Min")))
    assert max(len(layer.inputs) for layer in graph.layers) == 2
    assert not {"Sum", "Mean"} & operators(graph).keys()


@pytest.mark.parametrize("position", [0, -1])
@pytest.mark.parametrize("is_shared", [False, True])
def test_only_the_gathered_position_is_computed(b, position, is_shared):
    x = b.input("x", np.float32, ("n", "length", 8))
    normal = b.add("LayerNormalization", b.add("Softmax", x, axis=1), weights(8))
    hidden = b.add("Add", b.add("Tanh", b.add("MatMul", normal, weights(8, 8))), normal)
    graph = optimized(b, b.add("Gather", hidden, position, axis=1), *[hidden] * is_shared)
    (product,) = [layer for layer in graph.layers if layer.op == "MatMul"]
    assert (product.output.shape[1] in graph.inputs[0].shape) == is_shared
