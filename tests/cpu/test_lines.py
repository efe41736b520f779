import numpy as np
import pytest

from tests.cpu.harness import check, noise

ALONG_AXIS = [
    ("Softmax", {}),
    ("LogSoftmax", {}),
    ("LpNormalization", {"p": 1}),
    ("LpNormalization", {"p": 2}),
]
SHAPES = [(1,), (700, 2), (70, 9), (3, 10), (40, 21), (2, 1001), (0, 4), (4, 0), (2, 70_001)]


@pytest.mark.parametrize(("op", "attributes"), ALONG_AXIS)
def test_any_axis(op, attributes):
    rng = np.random.default_rng(0)
    cases = [(shape, -1) for shape in SHAPES] + [((2, 4100, 19), 1)]
    cases += [(rng.integers(1, 20, 3).tolist(), int(rng.integers(-3, 3))) for _ in range(12)]
    for shape, axis in cases:
        x = noise(*shape) * 5
        check(lambda g, x, axis=axis: getattr(g, op)(x, axis=axis, **attributes), x, tolerance=2e-5)


@pytest.mark.parametrize(("op", "attributes"), ALONG_AXIS)
@pytest.mark.parametrize(("length", "axis"), [(3, 1), (37, 1), (37, 0), (66_000, 1)])
def test_special_values_stay_in_their_lines(op, attributes, length, axis):
    x = noise(7, length)
    x[0, -1], x[1, 0], x[2], x[3, :-1], x[4] = np.nan, np.inf, -np.inf, -np.inf, 0
    x[5] += 1e4
    x = x if axis else x.T.copy()
    check(lambda g, x: getattr(g, op)(x, axis=axis, **attributes), x)


@pytest.mark.parametrize("shape", [*SHAPES, (128, 384)])
def test_layer_and_rms_norm(shape):
    scale, bias = noise(shape[-1], seed=1), noise(shape[-1], seed=2)
    check(
        lambda g, x: [
            g.LayerNormalization(x, scale, bias),
            g.LayerNormalization(x, scale, epsilon=0.5),
            g.RMSNormalization(x, scale),
        ],
        noise(*shape) + np.linspace(0, 3, shape[-1], dtype=np.float32),
        known_axes=1,
    )


def test_layer_norm_over_several_axes_with_computed_weights():
    x = noise(4, 3, 11)
    x[0, 1, 2], x[2, 0, 0] = np.nan, np.inf
    check(
        lambda g, *xs: g.LayerNormalization(*xs, axis=1),
        x,
        noise(3, 11),
        noise(1, 3, 11),
        known_axes=3,
    )


def test_layer_norm_keeps_a_small_variance_beside_a_large_mean():
    x, scale = noise(5, 384) + 1000, np.ones(384, np.float32)
    check(lambda g, x: g.LayerNormalization(x, scale), x, tolerance=1e-4)


@pytest.mark.parametrize(("length", "axis"), [(2, 1), (37, 1), (37, 0), (66_000, 1), (4100, 0)])
def test_log_softmax_keeps_the_small_loss_of_a_confident_line(length, axis):
    x = noise(3, length) - 40
    x[0, 0], x[1, -1], x[2, [0, -1]] = 1, 2, 3
    shifted = x.astype(np.float64) - x.max(1, keepdims=True)
    others = np.sort(np.exp(shifted), 1)[:, :-1].sum(1, keepdims=True)
    (y,) = check(lambda g, x: g.LogSoftmax(x, axis=axis), x if axis else x.T.copy())
    np.testing.assert_allclose(y if axis else y.T, shifted - np.log1p(others), rtol=1e-4)
