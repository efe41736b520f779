"""What is exact in the model stays exact ahead of an operator that jumps."""

import numpy as np
import pytest

import manylane as ml
from tests.optimizer.helpers import built, evaluate, operators, optimized, weights

F = np.float32
WHOLE = np.arange(49 * 8, dtype=F).reshape(49, 8)
IMAGE = {"x": np.ones((1, 1, 7, 7), F)}


def count(b, x):
    return b.add("Conv", x, np.ones((1, 1, 7, 7), F))


def divided_convolution(b, x):
    return b.add("Div", count(b, x), 49)


def divided_product(b, x):
    return b.add("Div", b.add("MatMul", b.add("Flatten", x), WHOLE), 49)


def scaled_gemm(b, x):
    return b.add("Gemm", b.add("Flatten", x), WHOLE, alpha=1 / 49)


def batch_normalization(b, x):
    parameters = (np.array([value], F) for value in (1, 0, 8, 41 * 41))
    return b.add("BatchNormalization", count(b, x), *parameters, epsilon=0.0)


def half_precision(b, x):
    tenth = b.add("Mul", b.add("Cast", x, to=np.float16), 0.1)
    return b.add("Cast", b.add("Mul", tenth, 10), to=F)


def hard_swish(b, x):
    x = b.add("Mul", x, np.linspace(-3, 3, 49, dtype=F).reshape(7, 7))
    return b.add("Div", b.add("Mul", x, b.add("Clip", b.add("Add", x, 3), 0, 6)), 6)


def rms_normalization(b, x):
    x = b.add("Mul", x, 41)
    spread = b.add("Add", b.add("ReduceMean", b.add("Mul", x, x), [-1]), 0)
    return b.add("Mul", x, b.add("Reciprocal", b.add("Sqrt", spread)))


def branch(op):
    b = ml.GraphBuilder()
    return b.build({"y": b.add(op, b.input("x", F, (1, 1, 1, 1)))})


def floor_in_a_branch(b, y):
    condition = b.input("flag", bool, ())
    bodies = {"then_branch": branch("Floor"), "else_branch": branch("Neg")}
    return b.add("If", condition, y, captures=1, **bodies)


JUMPS = {
    "Floor": lambda b, y: b.add("Floor", y),
    "Ceil": lambda b, y: b.add("Ceil", b.add("Neg", y)),
    "Round": lambda b, y: b.add("Round", b.add("Mul", b.add("Abs", y), 1.5)),
    "Sign": lambda b, y: b.add("Sign", b.add("Log", y)),
    "Cast": lambda b, y: b.add("Cast", b.add("Flatten", b.add("Relu", y)), to=np.int32),
    "Mod": lambda b, y: b.add("Mod", y, 1, fmod=1),
    "Equal": lambda b, y: b.add("Equal", y, 1),
    "Acos": lambda b, y: b.add("Acos", y),
    "ArgMax": lambda b, y: b.add("ArgMax", b.add("Concat", y, np.ones(y.shape, F), axis=0)),
    "QuantizeLinear": lambda b, y: b.add("QuantizeLinear", y, F(2 / 3)),
    "Resize": lambda b, y: b.add("Resize", np.ones(3, F), None, b.add("Reshape", y, [1])),
    "If": floor_in_a_branch,
}


def assert_bits_kept(b, y, result, feed=IMAGE):
    """`y` is an output too, so that the check does not hang on which way it is rounded."""
    optimized(b, result, y, feed=feed | {"flag": np.array(True)}, tolerance=0)


@pytest.mark.parametrize("jump", JUMPS)
def test_each_jump_keeps_a_division(jump):
    b = ml.GraphBuilder()
    y = divided_convolution(b, b.input("x", F, (1, 1, 7, 7)))
    assert_bits_kept(b, y, JUMPS[jump](b, y))


@pytest.mark.parametrize(
    "make",
    [
        divided_product,
        scaled_gemm,
        batch_normalization,
        half_precision,
        hard_swish,
        rms_normalization,
    ],
)
def test_each_rewrite_stops_ahead_of_a_jump(make):
    b = ml.GraphBuilder()
    y = make(b, b.input("x", F, (1, 1, 7, 7)))
    assert_bits_kept(b, y, b.add("Floor", y))
    with pytest.raises(AssertionError):
        assert_bits_kept(b, y, b.add("Neg", y))


def test_a_branch_does_not_know_that_its_result_is_floored():
    inner = ml.GraphBuilder()
    body = inner.build({"y": divided_convolution(inner, inner.input("x", F, (1, 1, 7, 7)))})
    b = ml.GraphBuilder()
    x, flag = b.input("x", F, (1, 1, 7, 7)), b.input("flag", bool, ())
    y = b.add("If", flag, x, captures=1, then_branch=body, else_branch=body)
    assert_bits_kept(b, y, b.add("Floor", y))


def test_batch_normalization_divides_as_the_standard_says():
    b = ml.GraphBuilder()
    y = batch_normalization(b, b.input("x", F, (1, 1, 7, 7)))
    assert evaluate(built(b, y), IMAGE)[0].item() == 1


@pytest.mark.parametrize("jump", ["ArgMax", "QuantizeLinear", "Equal"])
def test_trained_networks_keep_their_rewrites(jump):
    b = ml.GraphBuilder()
    y = b.add("Div", count(b, b.input("x", F, (1, 1, 9, 9))), 49)
    y = b.add("Conv", y, weights(4, 1, 3, 3))
    y = b.add("BatchNormalization", y, *np.abs(weights(4, 4)))
    y = b.add("Mul", y, b.add("Sigmoid", y))
    found = operators(optimized(b, JUMPS[jump](b, y)))
    assert found["Swish"] == 1 and found.keys().isdisjoint({"Add", "Div", "Mul", "Sub"})
