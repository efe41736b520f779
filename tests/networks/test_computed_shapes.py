"""Shapes that depend on values: the caller's, other shapes', and those that layers compute."""

import numpy as np

from tests.networks.helpers import agree, model, noise


def test_a_target_from_the_caller():
    source = model("""g (float[A, B] x, int64[3] target) => (float[C, D, E] y) {
        a = Reshape(x, target)
        y = Softmax(a)
    }""")
    x = noise(4, 6)
    targets = [[2, 3, 4], [0, -1, 2], [-1, 1, 1], [1, 0, 4]]
    refused = [[5, 5, 1], [-1, -1, 2], [2, 3, 0], [-2, -3, 4], [2**62, 4, 6], [2**61 + 3, 8, 1]]
    agree(source, *[(x, each) for each in targets], refused=[(x, each) for each in refused])


def test_a_target_of_any_length():
    source = model("g (float[A] x, int64[R] target) => (float[] y) { y = Reshape(x, target) }")
    agree(source, *[(noise(12), target) for target in ([12], [3, 4], [2, -1], [1, 2, 3, 2])])


def test_bounds_from_the_caller():
    source = model(
        """g (float[A, B] x, int64[1] start, int64[1] end) => (float[A, C] y, float[A, D] z) {
            y = Slice(x, start, end, one)
            z = Slice(x, end, start, one, back)
        }""",
        one=[1],
        back=[-2],
    )
    bounds = [(0, 9), (2, 5), (-4, -1), (5, 2), (-100, 100), (3, 2**62), (-(2**63), 4)]
    agree(source, *[(noise(3, 9), [start], [end]) for start, end in bounds])


def test_axes_from_the_caller():
    source = model("""g (float[A, B, C] x, int64[1] axis) => (float[D, E] y, float[F, G, H, I] z) {
        y = ReduceSum <keepdims = 0> (x, axis)
        z = Unsqueeze(x, axis)
    }""")
    feeds = [(noise(2, n, 4), [axis]) for axis in (0, 1, -1) for n in (1, 30)]
    agree(source, *feeds, refused=[(noise(2, 3, 4), [3])])


def test_pads_repeats_and_counts_from_the_caller():
    source = model("""g (float[A, B] x, int64[4] pads, int64[2] times, int64[1] k)
        => (float[C, D] padded, float[E, F] tiled, float[A, K] top, int64[A, K] at) {
        padded = Pad(x, pads)
        tiled = Tile(x, times)
        top, at = TopK(x, k)
    }""")
    x, none, once = noise(3, 5), [0, 0, 0, 0], [1, 1]
    agree(
        source,
        (x, none, once, [1]),
        (x, [1, 2, 0, 3], [2, 3], [5]),
        (x, [-1, 2, 0, -3], [0, 2], [2]),
        refused=[(x, none, once, [6]), (x, none, [1, -1], [1]), (x, [0, 2**62, 0, 0], once, [1])],
    )


def test_arithmetic_in_floats_on_a_shape():
    source = model(
        """g (float[1, 2, H, W] x) => (float[1, 2, A, B] y, float[N] steps, float[1, 2, H, W] z) {
            size = Shape <start = 2> (x)
            real = Cast <to = 1> (size)
            scaled = Mul(real, factor)
            whole = Floor(scaled)
            smaller = Cast <to = 7> (whole)
            sizes = Concat <axis = 0> (front, smaller)
            y = Resize <mode = "linear"> (x, "", "", sizes)
            width = Gather(real, second)
            steps = Range(nothing, width, factor)
            z = Div(x, width)
        }""",
        factor=np.float32(0.7),
        nothing=np.float32(0),
        front=[1, 2],
        second=1,
    )
    agree(source, *[[noise(1, 2, h, w)] for h, w in [(10, 10), (2, 3), (31, 20)]])


def test_scales_from_the_caller():
    source = model(
        'g (float[1, 2, H, W] x, float[4] s) => (float[A, B, C, D] y) { y = Resize(x, "", s) }'
    )
    x, scales = noise(1, 2, 6, 10), [(1, 1), (2, 3), (0.5, 1), (1.5, 0.7), (-1, 1), (np.nan, 1)]
    feeds = [(x, np.float32([1, 1, *each])) for each in scales]
    agree(source, *feeds[:4], refused=feeds[4:])


def test_a_length_that_kernels_compute():
    source = model(
        """g (float[N] x) => (float[M] y, int64[M] places) {
            best = ArgMax(x)
            head = Slice(x, zero, best)
            y = Neg(head)
            count = Squeeze(best, zero)
            places = Range(origin, count, step)
        }""",
        zero=[0],
        origin=0,
        step=1,
    )
    agree(source, *[[np.eye(9, dtype=np.float32)[at] + noise(9) / 9] for at in (0, 1, 8, 4)])


def test_a_length_that_only_the_data_knows():
    source = model(
        """g (float[N, 4] x, bool[N] keep) => (float[M, 8] y) {
            kept = Compress <axis = 0> (x, keep)
            product = MatMul(kept, w)
            y = Softmax(product)
        }""",
        w=noise(4, 8),
    )
    feeds = [(noise(20, 4), np.arange(20) < count) for count in (20, 0, 1, 7)]
    agree(source, *feeds, backend=None)


def test_a_rank_that_depends_on_a_length():
    source = model("g (float[A, B, C] x) => (float[] y) { a = Squeeze(x)  y = Transpose(a) }")
    shapes = [(2, 3, 4), (1, 3, 4), (2, 1, 1), (1, 1, 1), (5, 1, 2)]
    agree(source, *[[noise(*shape)] for shape in shapes])
