import numpy as np
import pytest

from manylane.builder import GraphBuilder
from manylane.graph import Links
from tests.optimizer.helpers import operators, optimized, weights


@pytest.fixture
def b():
    return GraphBuilder()


def conv(b, x, channels=4):
    return b.add("Conv", x, weights(channels, x.shape[1], 1, 1))


def features(b, shape=("n", 3, 5, 6), channels=4):
    return conv(b, b.input("x", np.float32, shape), channels)


BETWEEN = {
    "residual": lambda b, y: b.add("Add", b.add("Relu", y), conv(b, y)),
    "constant": lambda b, y: b.add("Max", y, weights(5, 1)),
    "prelu": lambda b, y: b.add("PRelu", y, weights(4, 1, 1)),
    "gate": lambda b, y: b.add("Mul", y, conv(b, b.add("GlobalAveragePool", y))),
    "concat": lambda b, y: b.add("Concat", y, b.add("Neg", y), axis=-3),
    "split": lambda b, y: b.add("Sub", *b.add("Split", y, axis=1, outputs=2)),
    "slice": lambda b, y: b.add("Slice", y, [0, 1, 1], [9, 3, 4]),
    "pad": lambda b, y: b.add("Pad", y, [1, 2, 0, 1], 1.0, [1, -1]),
    "scales": lambda b, y: b.add("Resize", y, None, [1.0, 1.0, 2.0, 3.0], mode="linear"),
    "axes": lambda b, y: b.add("Resize", y, None, None, [7, 4], axes=[3, 2]),
    "mean": lambda b, y: b.add("Sub", y, b.add("ReduceMean", y, [1, 3])),
    "softmax": lambda b, y: b.add("Softmax", y, axis=1),
    "argmax": lambda b, y: b.add("Cast", b.add("ArgMax", y, axis=2), to=np.float32),
    "tile": lambda b, y: b.add("Tile", y, [1, 2, 1, 3]),
    "regroup": lambda b, y: b.add("Reshape", y, [0, 0, 3, 10]),
    "depth": lambda b, y: b.add("DepthToSpace", y, blocksize=2),
}


@pytest.mark.parametrize("between", BETWEEN)
def test_only_the_edges_change_layout(b, between):
    graph = optimized(b, conv(b, BETWEEN[between](b, features(b))))
    assert [layer.op for layer in graph.layers[1:-1]].count("Transpose") == 0
    assert all(layer.attributes["channels_last"] for layer in graph.layers if layer.op == "Conv")


def test_resizing_to_computed_sizes(b):
    y = features(b, ("n", 3, "h", "w"))
    sizes = b.add("Mul", b.add("Shape", y), [1, 1, 2, 3])
    graph = optimized(b, b.add("GlobalMaxPool", b.add("Resize", y, None, None, sizes)))
    assert operators(graph)["Transpose"] == 1


@pytest.mark.parametrize("axes", [[0], [1], [2], [1, 2], [0, 3], [2, 3], []])
def test_reductions_that_drop_axes(b, axes):
    graph = optimized(b, b.add("ReduceSum", features(b), np.int64(axes), keepdims=0))
    assert graph.layers[2].op == "ReduceSum"


def test_a_channels_last_model_keeps_no_transpose(b):
    y = b.input("x", np.float32, (1, 5, 6, 3))
    for _ in range(2):
        y = b.add("Pad", y, [0, 1, 1, 0, 0, 1, 1, 0])
        y = b.add("Transpose", conv(b, b.add("Transpose", y, perm=(0, 3, 1, 2))), perm=(0, 2, 3, 1))
        y = b.add("Relu", b.add("Mul", y, weights(4)))
    assert operators(optimized(b, y)) == {"Conv": 2, "Relu": 2}


def test_patches_become_tokens_without_a_transpose(b):
    tokens = b.add("Transpose", b.add("Reshape", features(b), [0, 4, -1]), perm=(0, 2, 1))
    assert [layer.op for layer in optimized(b, tokens).layers] == ["Transpose", "Conv", "Reshape"]


def test_no_transpose_comes_inside_a_quantized_operator(b):
    def round_trip(x, scale):
        return b.add(
            "DequantizeLinear", b.add("QuantizeLinear", x, scale, np.int8(3)), scale, np.int8(3)
        )

    filters = b.add("DequantizeLinear", (weights(4, 4, 1, 1) * 9).astype(np.int8), 0.125)
    x = round_trip(b.input("x", np.float32, (1, 4, 5, 6)), 0.0625)
    y = round_trip(b.add("Relu", b.add("Conv", x, filters)), 0.25)
    y = round_trip(b.add("Add", y, x), 0.5)
    graph = optimized(b, round_trip(b.add("MatMul", y, weights(6, 2)), 1.0))
    links = Links(graph.layers, graph.outputs)
    transposes = [layer for layer in graph.layers if layer.op == "Transpose"]
    assert [layer.output.dtype for layer in transposes] == [np.int8, np.int8]
    assert all(links.producer(layer.operand(0), "QuantizeLinear") for layer in transposes)


@pytest.mark.parametrize("batch", [1, 3, "n"])
def test_channel_shuffle_becomes_a_gather(b, batch):
    y = b.add("Reshape", features(b, (batch, 3, 5, 6), 6), [-1, 2, 3, 5, 6])
    y = b.add("Reshape", b.add("Transpose", y, perm=(0, 2, 1, 3, 4)), [-1, 6, 5, 6])
    graph = optimized(b, conv(b, y))
    assert [layer.op for layer in graph.layers[1:-1]] == ["Conv", "Gather", "Conv"]
    assert graph.layers[2].operand(1).ints() == [0, 3, 1, 4, 2, 5]


@pytest.mark.parametrize("batch", [3, "n"])
@pytest.mark.parametrize("order", [(1, 0, 2, 3, 4), (0, 1, 3, 2, 4)])
def test_a_shuffle_of_rows_or_pixels_is_left_alone(b, batch, order):
    y = b.add("Reshape", features(b, (batch, 3, 5, 6), 6), [-1, 2, 3, 5, 6])
    y = b.add("Reshape", b.add("Transpose", y, perm=order), [-1, 6, 5, 6])
    assert "Gather" not in operators(optimized(b, y))


def test_leading_axes_are_not_regrouped_around_a_transpose(b):
    x = b.input("x", np.float32, (2, 3, "n", 5))
    y = b.add("Transpose", b.add("Reshape", x, [6, -1, 5]), perm=(0, 2, 1))
    assert operators(optimized(b, b.add("Reshape", y, [2, 3, 5, -1]))) == {"Transpose": 1}


def test_a_softmax_over_channels_needs_no_transposes_of_its_own(b):
    y = b.add("Softmax", b.add("Transpose", features(b), perm=(0, 3, 2, 1)))
    graph = optimized(b, conv(b, b.add("Transpose", y, perm=(0, 3, 2, 1))))
    assert [layer.op for layer in graph.layers[1:-1]] == ["Conv", "Softmax", "Conv"]


def test_a_convolution_of_unknown_rank_goes_by_its_weights(b):
    x = b.add("Squeeze", b.input("x", np.float32, (1, "n", 3, 5)))
    graph = optimized(b, b.add("Conv", x, weights(2, 3, 2)))
    assert [layer.attributes["channels_last"] for layer in graph.layers if layer.op == "Conv"] == [
        1
    ]
