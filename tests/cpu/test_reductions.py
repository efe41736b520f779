import numpy as np
import pytest

from tests.cpu.cases import generators, random_shape, random_tensor
from tests.cpu.harness import check, noise

F = np.float32


def layer(op, *constants, **attributes):
    return lambda g, x: getattr(g, op)(x, *constants, **attributes)


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        *[(op, F) for op in ("Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSum")],
        *[(op, np.int32) for op in ("Sum", "Mean", "Prod")],
        ("Max", np.uint8),
        ("Min", bool),
    ],
)
def test_random_reductions(op, dtype):
    for rng in generators(15):
        shape = random_shape(rng, 0, 5, empty=0.15 * (op != "Mean"))
        x = random_tensor(rng, shape, dtype, special=rng.choice([0, 0.01]))
        x = np.asarray(np.abs(x) + 2 if op in ("Sum", "Mean", "LogSum") else x)
        axes = np.flatnonzero(rng.random(x.ndim) < 0.5)
        keep, noop = rng.integers(2, size=2).tolist()
        check(layer(f"Reduce{op}", axes, keepdims=keep, noop_with_empty_axes=noop), x)


@pytest.mark.parametrize("shape", [(1, 300_000, 1), (2, 5000, 3), (2, 49, 1283), (3000, 3, 2)])
def test_long_sums_stay_accurate(shape):
    check(layer("ReduceMean", [1]), noise(*shape) + 100, tolerance=2e-6)


def test_a_product_of_floats():
    check(layer("ReduceProd", [0, 2]), 1 + noise(5, 9, 41) / 10)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("shape", [(2, 7, 7, 70), (1, 40, 40, 3)])
def test_a_quantized_mean_is_one_layer(shape, dtype):
    def mean(g, x):
        return g.ReduceMean(g.DequantizeLinear(x, F(0.1), dtype(9)), [1, 2])

    def requantized(g, x):
        return g.QuantizeLinear(mean(g, x), F(0.07), dtype(4))

    x = noise(*shape, dtype=dtype)
    check(mean, x, ops=["ReduceMean"])
    check(requantized, x, steps=1, ops=["ReduceMean"])


@pytest.mark.parametrize(
    ("op", "dtype", "last"),
    [("ArgMax", F, 0), ("ArgMin", F, 1), ("ArgMax", np.uint8, 0), ("ArgMin", np.int8, 1)],
)
def test_searches(op, dtype, last):
    for rng in generators(25):
        x = random_tensor(rng, random_shape(rng, empty=0), dtype, rng.choice([0, 0.02, 1]))
        check(layer(op, axis=int(rng.integers(-x.ndim, x.ndim)), select_last_index=last), x)
    for shape in [(2, 40_000), (2, 2000, 5), (5000, 21), (0, 3)]:
        check(layer(op, axis=1, keepdims=0, select_last_index=last), noise(*shape, dtype=dtype))


def test_zeros_of_either_sign_tie():
    check(layer("ArgMax", axis=1), F([[-0.0, 0.0], [0.0, -0.0], [-np.inf, -np.inf]]))


@pytest.mark.parametrize("dtype", [F, np.int64])
@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize("reverse", [0, 1])
def test_cumulative_sums(dtype, exclusive, reverse):
    cases = [(noise(40_000, dtype=dtype), 0), (noise(5000, 19, dtype=dtype), 0)]
    for rng in generators(8):
        x = random_tensor(rng, random_shape(rng), dtype, special=0.001)
        cases.append((x, int(rng.integers(-x.ndim, x.ndim))))
    for x, axis in cases:
        check(layer("CumSum", axis, exclusive=exclusive, reverse=reverse), x, tolerance=0)
