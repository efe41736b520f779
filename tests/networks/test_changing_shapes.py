"""One load meets many shapes, among them 0, 1 and those at which a kernel changes its method."""

import numpy as np
import pytest

import manylane as ml
from tests.networks.helpers import agree, model, noise


def test_a_convolutional_network():
    source = model(
        """g (float[N, 3, H, W] x) => (float[N, 16, A, B] y, float[N, 16, 1, 1] pooled) {
            a = Conv <strides = [2, 2], auto_pad = "SAME_UPPER"> (x, stem)
            b = Relu(a)
            c = Conv <pads = [1, 1, 1, 1]> (b, square)
            d = Conv <pads = [1, 1, 1, 1], group = 16> (c, depthwise)
            e = Conv(d, point)
            f = Add(e, b)
            y = MaxPool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1> (f)
            pooled = GlobalAveragePool(f)
        }""",
        stem=noise(16, 3, 3, 3),
        square=noise(16, 16, 3, 3),
        depthwise=noise(16, 1, 3, 3),
        point=noise(16, 16, 1, 1),
    )
    sizes = [(1, 4, 4), (2, 17, 9), (1, 3, 200), (5, 8, 8), (1, 130, 97), (0, 8, 8)]
    agree(source, *[[noise(n, 3, h, w)] for n, h, w in sizes])


def test_a_window_that_no_longer_fits():
    source = model(
        "g (float[1, 2, L] x) => (float[1, 4, M] y) { y = Conv(x, w) }", w=noise(4, 2, 5)
    )
    agree(source, [noise(1, 2, 5)], [noise(1, 2, 900)], refused=[[noise(1, 2, 4)]])


def test_upsampling():
    source = model(
        """g (float[N, 8, H, W] x) => (float[N, 4, A, B] y, float[N, 8, C, D] z) {
            a = Resize <mode = "linear"> (x, "", twice)
            y = ConvTranspose <strides = [2, 2]> (a, w)
            z = Resize(x, "", odd)
        }""",
        twice=np.float32([1, 1, 2, 2]),
        odd=np.float32([1, 1, 0.7, 1.37]),
        w=noise(8, 4, 2, 2),
    )
    agree(source, *[[noise(*shape)] for shape in [(1, 8, 2, 1), (2, 8, 10, 7), (1, 8, 33, 40)]])


def test_broadcasts_that_come_and_go():
    source = model("""g (float[A, B, C] x, float[D, E, F] z) => (float[G, H, I] y) {
        a = Mul(x, z)
        y = Sub(a, x)
    }""")
    pairs = [
        ((4, 5, 6), (4, 5, 6)),
        ((4, 1, 6), (1, 5, 1)),
        ((1, 1, 1), (1, 1, 1)),
        ((1, 1, 1), (3, 40, 300)),
        ((700, 2, 1), (700, 1, 3)),
        ((9, 300, 1), (9, 300, 7)),
        ((1, 0, 2), (3, 1, 2)),
    ]
    feeds = [(noise(*a), noise(*b, seed=1)) for a, b in pairs]
    agree(source, *feeds, refused=[(noise(2, 3, 4), noise(2, 2, 4))])


def test_products_of_two_inputs():
    source = model("""g (float[A, B, M, K] a, float[C, D, L, N] b) => (float[E, F, M, N] y) {
        y = MatMul(a, b)
    }""")
    pairs = [
        ((2, 3, 4, 5), (2, 3, 5, 6)),
        ((2, 1, 1, 70), (1, 3, 70, 1)),
        ((2, 3, 40, 33), (1, 1, 33, 130)),
        ((1, 1, 3, 0), (1, 1, 0, 2)),
        ((1, 2, 0, 4), (1, 2, 4, 2)),
    ]
    refused = [(noise(1, 1, 2, 3), noise(1, 1, 4, 2)), (noise(2, 1, 2, 2), noise(3, 1, 2, 2))]
    agree(source, *[(noise(*a), noise(*b)) for a, b in pairs], refused=refused)


def test_moving_data():
    source = model(
        """g (float[A, B, C] x) => (float[D, E, F] y, float[G, H] z, float[I, J, K] w) {
            a = Transpose <perm = [2, 0, 1]> (x)
            b = Slice(a, back, start, first, back)
            c = Concat <axis = 1> (a, b)
            y = Pad <mode = "edge"> (c, pads)
            z = Gather <axis = 1> (x, last)
            w = Tile(x, repeats)
        }""",
        back=[-1],
        start=[-(2**63)],
        first=[0],
        pads=[0, 1, 2, 1, 0, 0],
        last=-1,
        repeats=[1, 2, 3],
    )
    shapes = [(1, 1, 1), (2, 3, 4), (1, 70, 1), (40, 1, 33), (3, 130, 90)]
    agree(source, *[[noise(*shape)] for shape in shapes], refused=[[noise(2, 0, 2)]])


def test_lines_and_reductions_of_any_length():
    source = model(
        """g (float[A, B] x) => (float[A, B] soft, float[A, 1] rows, float[1, B] columns,
            int64[A, 1] best, float[A, B] sums, float[A, 1] top, int64[A, 1] at) {
            soft = Softmax(x)
            rows = ReduceMean(x, one)
            columns = ReduceMax(x, zero)
            best = ArgMax <axis = 1> (x)
            sums = CumSum(x, axis)
            top, at = TopK(x, one)
        }""",
        zero=[0],
        one=[1],
        axis=1,
    )
    shapes = [(1, 1), (3, 7), (2, 140_000), (300_000, 1), (1100, 33)]
    agree(source, *[[noise(*shape) + 1] for shape in shapes])


def test_a_recurrent_layer():
    source = model(
        """g (float[T, N, 6] x) => (float[T, 2, N, 20] y, float[2, N, 20] h) {
            y, h = LSTM <hidden_size = 20, direction = "bidirectional"> (x, w, r)
        }""",
        w=noise(2, 80, 6) / 3,
        r=noise(2, 80, 20) / 9,
    )
    agree(source, *[[noise(steps, batch, 6)] for steps, batch in [(1, 1), (7, 9), (2000, 2)]])


def test_inputs_of_any_rank():
    source = model(
        """g (float[] x, float[] z) => (float[] y, int64[R] shape) {
            a = Add(x, z)
            b = Softmax(a)
            y = Transpose(b)
            shape = Shape(y)
        }"""
    )
    shapes = [(3,), (2, 3), (5, 3), (4, 1, 3), (1, 2, 1, 2, 1, 2, 1, 2, 1, 3)]
    agree(source, *[(noise(*shape), noise(3)) for shape in shapes], refused=[(noise(2), noise(3))])


def test_an_error_names_the_layer_and_the_sizes():
    source = model("g (float[A, B] x, float[C, D] z) => (float[A, D] y) { y = MatMul(x, z) }")
    with ml.Runtime(threads=1) as runtime, pytest.raises(ml.InputError) as caught:
        runtime.load_blocking(source).run({"x": noise(2, 31), "z": noise(47, 2)})
    cause = str(caught.value).partition("MatMul 'y'")[2]
    assert "31" in cause and "47" in cause
