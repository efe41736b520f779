import numpy as np
import pytest

from tests.cpu.cases import generators, random_shape, random_tensor
from tests.cpu.harness import check, noise

F = np.float32


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int32])
def test_quantizers_are_exact(dtype):
    for rng in generators(8):
        x = random_tensor(rng, random_shape(rng), F, special=0.1)
        axis = int(rng.integers(-x.ndim, x.ndim))
        shape = (x.shape[axis],) if rng.random() < 0.6 else ()
        levels = F(rng.uniform(0.005, 0.1, shape)), random_tensor(rng, shape, dtype)
        given = {"levels": levels, "axis": axis}
        (stored,) = check(apply("QuantizeLinear", **given), x)
        check(apply("DequantizeLinear", **given), stored, tolerance=0)


def apply(op, levels, **attributes):
    return lambda g, x: getattr(g, op)(x, *levels, **attributes)


def test_ties_round_as_the_quotient_does():
    x = (np.arange(-200, 200, dtype=F) + F(0.5)) * F(0.3)
    check(apply("QuantizeLinear", (F(0.3), np.int8(3))), x)
    check(lambda g, x, scale: g.QuantizeLinear(x, scale), x, np.array([0.3], F))


@pytest.mark.parametrize(
    ("op", "dtype"), [("Add", np.int8), ("Add", np.uint8), ("Sub", np.int8), ("Mul", np.uint8)]
)
@pytest.mark.parametrize("bounds", [None, (), (F(-0.33), F(6))])
def test_arithmetic_on_every_pair_of_bytes_is_exact(op, dtype, bounds):
    def build(g, a, b):
        x = getattr(g, op)(
            g.DequantizeLinear(a, F(0.05), dtype(7)), g.DequantizeLinear(b, F(0.03), dtype(120))
        )
        if bounds is not None:
            x = g.Clip(x, *bounds) if bounds else g.Relu(x)
        return g.QuantizeLinear(x, F(0.06), dtype(11))

    every = np.arange(256).astype(dtype)
    check(build, every[:, None], every, ops=[op])


def test_requantization():
    def build(g, x):
        return g.QuantizeLinear(g.DequantizeLinear(x, F(0.1), np.uint8(128)), F(0.04), np.int8(-3))

    check(build, noise(3, 1001, dtype=np.uint8), ops=["QuantizeLinear"])


def test_residual_blocks_share_their_input_as_bytes():
    def build(g, x):
        for scale in (F(0.1), F(0.3)):
            real = g.DequantizeLinear(x, scale)
            branch = g.DequantizeLinear(g.QuantizeLinear(g.Neg(real), F(0.2), np.int8(1)), F(0.15))
            x = g.QuantizeLinear(g.Add(real, branch), scale, np.int8(0))
        return x

    check(build, noise(500, dtype=np.int8), ops=["Neg", "Add", "Neg", "Add"])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 3001)])
def test_a_function_of_bytes_is_exact(shape, dtype):
    def build(g, x):
        real = g.Mul(g.DequantizeLinear(x, F(0.1), dtype(9)), np.full((1,) * len(shape), 3, F))
        return g.QuantizeLinear(g.Sin(real), F(1 / 120), np.uint8(128))

    check(build, np.array(noise(*shape, dtype=dtype)), ops=["Sin"])


def test_a_constant_of_higher_rank_still_adds_axes():
    def build(g, x):
        return g.QuantizeLinear(g.Mul(g.DequantizeLinear(x, F(0.1)), F([[[3]]])), F(0.5))

    check(build, noise(40, dtype=np.uint8))
