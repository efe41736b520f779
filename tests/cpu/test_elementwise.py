import numpy as np
import pytest

from manylane.backends.cpu.ops.elementwise.instructions import TYPES
from manylane.errors import InputError
from manylane.operators import OPERATORS
from manylane.vm import run_once
from tests.cpu.cases import generators, random_shape, random_tensor
from tests.cpu.harness import check, noise, program

F = np.float32
OWN_TESTS = ("Cast", "Where", "QuantizeLinear", "DequantizeLinear")


def compare(op, *inputs, **attributes):
    """Element by element, since a tolerance taken from the largest would hide the rest."""

    def build(g, *xs):
        return getattr(g, op)(*xs, **attributes)

    (got,), (want,) = (
        run_once(program(build, inputs, backend), list(inputs)) for backend in ("cpu", "reference")
    )
    assert got.dtype == want.dtype
    if want.dtype.kind == "f":
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)
    else:
        np.testing.assert_array_equal(got, want)


def operands(op, dtype):
    rng = np.random.default_rng(0)
    count = 3 if OPERATORS[op].arity[1] > 3 else OPERATORS[op].arity[0]
    xs = [random_tensor(rng, (999,), dtype, special=0.3) for _ in range(count)]
    if np.dtype(dtype).kind == "f":
        xs[0][:300] *= np.geomspace(1e-6, 1e8, 300, dtype=dtype)
    return xs


@pytest.mark.parametrize(
    "op", [op for op in TYPES if "float32" in TYPES[op] and op not in OWN_TESTS]
)
def test_floats(op):
    compare(op, *operands(op, F))


@pytest.mark.parametrize("dtype", [np.int32, np.uint8])
@pytest.mark.parametrize(
    "op", ["Abs", "BitwiseXor", "Div", "Less", "Max", "Mod", "Mul", "Pow", "Sign"]
)
def test_integers(op, dtype):
    compare(op, *operands(op, dtype))


@pytest.mark.parametrize(
    ("op", "dtype", "attributes"),
    [
        *[(op, bool, {}) for op in ("And", "Not", "Or", "Xor")],
        *[(op, np.int64, {}) for op in ("BitwiseAnd", "BitwiseNot", "BitwiseOr", "Div", "Equal")],
        ("Add", np.float16, {}),
        ("BitShift", np.uint8, {"direction": "LEFT"}),
        ("BitShift", np.uint32, {"direction": "RIGHT"}),
        ("Div", np.float64, {}),
        ("Gelu", F, {"approximate": "tanh"}),
        ("IsInf", F, {"detect_negative": 0}),
        ("Mod", F, {"fmod": 1}),
        ("Mod", np.int32, {"fmod": 1}),
        ("Shrink", F, {"bias": 0.25}),
    ],
)
def test_other_types_and_attributes(op, dtype, attributes):
    with np.errstate(over="ignore", invalid="ignore"):
        compare(op, *operands(op, dtype), **attributes)


@pytest.mark.parametrize("exponent", [F(2), F(3), F(0.5), F(-1), F(1.7), np.int64(5)])
def test_constant_powers(exponent):
    check(lambda g, x: g.Pow(x, exponent), noise(70))


@pytest.mark.parametrize("bounds", [(F(0), F(1)), (None, F(0)), (F(1), F(-1)), (F("nan"), F(1))])
def test_clip(bounds):
    check(lambda g, x: g.Clip(x, *bounds), *operands("Relu", F), tolerance=0)


@pytest.mark.parametrize(
    "route",
    ["uint8 float32 int64 bool float32", "int8 int64 float64 int32 uint16 float16 float32 uint8"],
)
def test_casts(route):
    first, *others = map(np.dtype, route.split())
    x = noise(300, dtype=first) // 2
    for dtype in others:
        x = np.minimum(x, 1000) if x.dtype == np.uint16 else x
        (x,) = check(lambda g, x, to=dtype: g.Cast(x, to=to), x, tolerance=0)


def test_every_float16_and_the_ties_between_them():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    (singles,) = check(lambda g, x: g.Cast(x, to=np.dtype(F)), halves, tolerance=0)
    steps = np.array([[0], [0xFFF], [0x1000], [0x1001]], np.uint32)
    ties = (singles[:0x3FF] + singles[1:0x400]) / 2
    nearby = np.concatenate([(singles.view(np.uint32) + steps).view(F).ravel(), ties, [F(1e9)]])
    check(lambda g, x: g.Cast(x, to=halves.dtype), nearby, tolerance=0)


def test_random_broadcasts():
    for rng in generators(80):
        shape = random_shape(rng, 0, 5)
        own = [np.where(rng.random(len(shape)) < 0.35, 1, shape).astype(int) for _ in range(3)]
        own = [tuple(each[rng.integers(2) :].tolist()) for each in own]
        dtype = [np.uint8, F, np.int64][rng.integers(3)]
        inputs = [random_tensor(rng, *pair) for pair in zip(own, (bool, dtype, dtype), strict=True)]
        check(lambda g, *xs: g.Where(*xs), *inputs, tolerance=0)


def test_a_broadcast_that_changes_every_few_elements():
    check(lambda g, a, b: g.Sub(a, b), noise(700, 2, 1, 2), noise(700, 1, 3, 1), tolerance=0)


def test_random_graphs():
    def build(g, rng, *values):
        values = list(values)
        for _ in range(rng.integers(2, 45)):
            op = rng.choice(["Add", "Sub", "Max", "Neg", "Relu", "Abs"])
            count = 1 if op in ("Neg", "Relu", "Abs") else 2
            chosen = [values[-min(rng.geometric(0.5), len(values))] for _ in range(count)]
            values.append(getattr(g, op)(*chosen))
        return values[-1], values[len(values) // 2 + 1]

    for seed, rng in enumerate(generators(15)):
        shape = random_shape(rng, most=5000)
        inputs = [random_tensor(rng, each, F, 0.02) for each in (shape[-1:], shape)]
        check(lambda g, *xs, seed=seed: build(g, np.random.default_rng(seed), *xs), *inputs)


def test_branches_that_meet_again_are_one_layer():
    def build(g, image):
        x = g.Div(g.Sub(g.Cast(image, to=np.dtype(F)), F([1, 2, 3])), F([50, 60, 70]))
        return g.Mul(g.Tanh(x), g.Neg(x))

    check(build, noise(40, 50, 3, dtype=np.uint8), ops=["Mul"])


def test_shapes_that_do_not_fit_inside_a_chain_are_refused():
    def build(g, a, b):
        return g.Relu(g.PRelu(a, b))

    compiled = program(build, [noise(4), noise(4)], "cpu", open_axes=(0,))
    with pytest.raises(InputError, match="do not fit"):
        run_once(compiled, [noise(1), noise(4)])
