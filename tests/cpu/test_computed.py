import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.cpu.harness import check, noise
from tests.cpu.test_products import windows


@pytest.mark.parametrize("few", [1, 2, 3, 4, 5])
@pytest.mark.parametrize(("depth", "many"), [(0, 9), (7, 3), (32, 64), (77, 1100), (2100, 301)])
def test_thin_products(few, depth, many):
    def build(g, flat, wide, tall, narrow):
        return g.MatMul(flat, wide), g.MatMul(tall, narrow)

    shapes = (2, 1, few, depth), (3, depth, many), (2, many, depth), (2, depth, few)
    check(build, *[noise(*shape, seed=seed) for seed, shape in enumerate(shapes)])


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("flips", [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_gemm(rows, flips):
    def build(g, a, b, c):
        return g.Gemm(a, b, c, alpha=0.5, beta=-2.0, transA=flips[0], transB=flips[1])

    a, b = (
        noise(*shape[:: -1 if flip else 1])
        for shape, flip in zip([(rows, 40), (40, 21)], flips, strict=True)
    )
    check(build, a, b, noise(21))


def test_a_row_times_a_transposed_matrix_moves_nothing():
    def build(g, a, b):
        return g.MatMul(a, g.Transpose(b))

    check(build, noise(1, 40), noise(21, 40), ops=["Reshape", "MatMul", "Reshape"])


@given(
    op=st.sampled_from(["Conv", "ConvTranspose"]),
    window=windows(),
    sizes=st.sampled_from([(1, 5, 70), (1, 33, 1), (3, 2, 5), (20, 1, 1), (8, 4, 4), (9, 1, 2)]),
)
def test_convolutions(op, window, sizes):
    (image, kernel, options), (groups, channels, filters) = window, sizes
    shape = (groups * filters, channels) if op == "Conv" else (groups * channels, filters)
    options = options | {"group": groups} | ({} if op == "Conv" else {"pads": None})
    inputs = noise(2, *image, groups * channels), noise(*shape, *kernel), noise(groups * filters)
    check(lambda g, *inputs: getattr(g, op)(*inputs, **options), *inputs, ops=[op, "Add"])


@pytest.mark.parametrize("taps", [1, 3])
def test_channels_first_with_only_one_of_weights_and_bias_computed(taps):
    def build(g, x, weights, bias):
        y = g.Relu(g.Conv(x, weights, noise(16)))
        return g.Conv(y, noise(5, 16, taps, taps), bias)

    check(build, noise(2, 16, 12, 12), noise(16, 16, taps, taps), noise(5))


def test_a_weight_that_is_not_finite_reaches_only_its_own_filter():
    weights = noise(5, 3, 3)
    weights[0, 0, 0] = np.nan
    (y,) = check(lambda g, x, w: g.Conv(x, w), noise(1, 3, 9), weights)
    assert np.isnan(y).any((0, 2)).tolist() == [True, False, False, False, False]
