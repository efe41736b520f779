"""Chains of layers that run a few rows at a time, with a cache so small that small images do."""

import numpy as np
import pytest

import manylane as ml
from manylane.backends.cpu import backend
from manylane.backends.cpu.ops.bands.cutting import Rows, choose_band, rows_needed
from manylane.backends.cpu.ops.bands.records import Reach
from manylane.graph import Graph, Tensor
from tests.cpu.harness import Sketch, check, noise, program


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    monkeypatch.setattr(backend, "cache_bytes", lambda: 96 << 10)


def chains(build, *inputs, **options):
    details = program(build, inputs, "cpu", **options).executable.details
    return [each["parameters"]["stages"] for each in details if "stages" in each["parameters"]]


def conv(g, x, channels, filters, taps=1, **attributes):
    depth = channels // attributes.get("group", 1)
    weights = noise(filters, depth, taps, taps) / np.float32(taps * depth**0.5)
    return g.Conv(x, weights, noise(filters), **{"pads": [taps // 2] * 4, **attributes})


def inverted_residual(g, x):
    wide = g.Relu(conv(g, x, 9, 21))
    wide = g.HardSwish(conv(g, wide, 21, 21, 3, group=21))
    return g.Add(conv(g, wide, 21, 9), x)


def shrinking(g, x):
    wide = g.Relu(conv(g, x, 9, 24))
    wide = conv(g, wide, 24, 24, 3, group=24, strides=[2, 1], pads=[0, 1, 1, 1])
    return conv(g, wide, 24, 16)


def stem(g, x):
    x = g.Relu(conv(g, x, 9, 16, 3, strides=[1, 2]))
    return g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 1], pads=[1, 1, 1, 1])


def padded_far(g, x):
    """The first and the last bands read no row at all."""
    return conv(g, conv(g, x, 9, 12), 12, 12, 1, pads=[11, 0, 13, 0])


def dense_layer(g, x):
    joined = g.Concat(conv(g, x, 9, 4), conv(g, x, 9, 5), conv(g, x, 9, 3), axis=1)
    return conv(g, g.Relu(g.Add(g.Mul(joined, noise(12, 1, 1)), noise(12, 1, 1, seed=1))), 12, 7)


def excited(g, x):
    x = conv(g, x, 9, 32)
    return conv(g, g.Mul(x, g.Sigmoid(g.GlobalAveragePool(x))), 32, 5)


def normalized(g, x):
    x = g.Transpose(conv(g, x, 9, 16), perm=[0, 2, 3, 1])
    return g.MatMul(g.LayerNormalization(x, noise(16), noise(16, seed=1)), noise(16, 3))


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (inverted_residual, ["Conv", "Conv", "Conv", "Transpose"]),
        (shrinking, ["Transpose", "Conv", "Conv", "Conv", "Transpose"]),
        (stem, ["Transpose", "Conv", "MaxPool", "Transpose"]),
        (padded_far, ["Transpose", "Conv", "Conv", "Transpose"]),
        (dense_layer, ["Concat", "Add", "Conv", "Transpose"]),
        (excited, ["Mul", "Conv"]),
        (normalized, ["Transpose", "Conv", "LayerNormalization", "MatMul"]),
    ],
)
def test_a_chain_gives_what_its_layers_do(build, expected):
    x = noise(2, 9, 71, 49 if build is stem else 29)
    assert expected in chains(build, x, open_axes=[0])
    check(build, x, open_axes=[0], known_axes=3)


def test_quantized_layers():
    def rounded(g, x):
        grid = np.float32(0.05), np.uint8(120)
        return g.DequantizeLinear(g.QuantizeLinear(x, *grid), *grid)

    def build(g, x):
        for shape, group in (((64, 9, 1, 1), 1), ((64, 1, 3, 3), 64), ((8, 64, 1, 1), 1)):
            weights = g.DequantizeLinear(noise(*shape, dtype=np.int8), np.float32(1 / 256))
            x = g.Conv(rounded(g, x), weights, group=group, pads=[shape[-1] // 2] * 4)
        return g.QuantizeLinear(x, np.float32(0.1), np.uint8(128))

    x = noise(1, 9, 71, 29)
    assert chains(build, x) == [["Conv", "Conv", "Conv"]]
    check(build, x, steps=1, known_axes=3)


@pytest.mark.parametrize("shape", [(71, 1, 1), (1, 71, 29)])
def test_a_constant_that_differs_from_row_to_row_ends_a_chain(shape):
    def build(g, x):
        return g.Max(g.MatMul(x, noise(9, 29)), noise(*shape))

    x = noise(1, 71, 71, 9)
    assert not chains(build, x)
    check(build, x)


def test_images_of_open_size_and_small_ones_are_left_alone():
    assert not chains(shrinking, noise(1, 9, 71, 29), open_axes=[2])
    assert not chains(shrinking, noise(1, 9, 8, 29))


def test_threads_and_earlier_runs_leave_no_trace():
    sketch, x = Sketch(), Tensor("x", np.dtype(np.float32), (1, 9, 71, 29))
    graph = Graph([x], [inverted_residual(sketch, x)], sketch.layers)
    inputs = [noise(1, 9, 71, 29, seed=seed) for seed in range(8)]
    with ml.Runtime(threads=2) as runtime:
        network = runtime.load_blocking(graph)
        plain = runtime.load_blocking(graph, backends=["reference"])
        first = [network.run(x)[0] for x in inputs]
        for x, y in 20 * [*zip(inputs, first, strict=True)]:
            np.testing.assert_array_equal(network.run(x)[0], y)
        np.testing.assert_allclose(first[-1], plain.run(inputs[-1])[0], atol=1e-4)


def test_a_band_is_as_tall_as_the_cache_allows_unless_too_much_would_be_repeated():
    first, window = Rows(280, 1000, 10, Reach(280)), Rows(280, 1000, 10, Reach(280, 1, 1, 3))
    assert rows_needed([first, window], 4) == [6, 4]
    assert [choose_band([first, window], size) for size in (99_000, 12_000, 6_000)] == [20, 6, 0]
