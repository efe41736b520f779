"""Small models that ask for far too much, or whose declared shapes are not those of the run."""

from unittest import mock

import numpy as np
import pytest
from onnx import helper

from manylane import InputError, ModelError, Runtime, limits
from manylane.backends.reference import ReferenceBackend
from manylane.vm import run_once
from tests.cpu.harness import noise, program, run_guarded
from tests.runtime.helpers import info, model

FLOAT = np.float32


def run(build, *inputs, backend="cpu"):
    return run_once(program(build, inputs, backend), list(inputs))


def text(*strings):
    return np.array(strings, object)


def test_a_plan_has_a_limit_on_its_steps(monkeypatch):
    monkeypatch.setattr("manylane.backends.native.tape.MAX_PLAN_STEPS", 10)
    with pytest.raises(InputError, match="limit of 10 steps"):
        run(lambda g, x: g.TopK(x, [1], outputs=2), noise(100_000))


def test_a_plan_has_a_limit_on_its_inputs_and_outputs():
    with pytest.raises(InputError, match="32,765 tensors"):
        run(lambda g, x: g.Split(x, num_outputs=x.shape[0], outputs=x.shape[0]), noise(32_766))


def test_a_long_sequence_of_no_rows_plans_nothing():
    x = np.empty((1 << 29, 0, 1), FLOAT)
    with mock.patch("manylane.backends.native.tape.Tape.emit", side_effect=[None] * 5):
        (y,) = run(lambda g, x: g.RNN(x, noise(1, 1, 1), noise(1, 1, 1), hidden_size=1), x)
    assert y.shape == (1 << 29, 1, 0, 1)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_resize_has_a_limit_on_its_tables(backend):
    x, sizes = noise(2), np.array([limits.MAX_RESIZE_TAPS])
    with pytest.raises(InputError, match="taps, and the limit"):
        run(lambda g, x: g.Resize(x, None, None, sizes, mode="linear"), x, backend=backend)


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_a_convolution_in_numpy_has_a_limit_on_its_windows(op):
    x, weights = noise(1, 1, 1 << 17), noise(1, 1, 1 << 16)
    with pytest.raises(InputError, match="past the limit"):
        run(lambda g, x: getattr(g, op)(x, weights), x, backend="reference")


def test_arithmetic_on_shapes_cannot_grow_without_end():
    def build(g, x):
        sizes = g.Shape(x)
        for _ in range(64):
            sizes = g.Add(g.Mul(sizes, sizes), g.Gather(sizes, [1, 2, 0]))
        return sizes

    x, expected = noise(2, 3, 5), np.array([2, 3, 5])
    for _ in range(64):
        expected = expected * expected + np.roll(expected, -1)
    (sizes,) = run_once(program(build, [x], "reference", open_axes=(0,)), [x])
    np.testing.assert_array_equal(sizes, expected)


def test_folding_leaves_heavy_arithmetic_to_the_run():
    def build(g, x):
        image = g.Expand(FLOAT(1), [1, 1, 512, 512])
        return g.Add(x, g.MaxPool(image, kernel_shape=(500, 500), pads=(499,) * 4))

    assert "MaxPool" in [layer.op for layer in program(build, [noise(1)], "reference").layers]


def test_einsum_has_a_limit_on_its_inputs():
    with pytest.raises(ModelError, match="600 inputs"):
        run(lambda g, x: g.Einsum(*[x] * 600, equation=",".join("a" * 600)), noise(2))


def test_patterns_do_not_backtrack():
    def build(g, x):
        options = {"mark": 0, "mincharnum": 1, "pad_value": "", "tokenexp": "(a+)+b"}
        tokens = getattr(g, "com.microsoft.Tokenizer")(x, **options)
        return g.RegexFullMatch(x, pattern="(a+)+b"), tokens

    matches, tokens = run(build, text("a" * 200, "aab"), backend="reference")
    assert (matches.tolist(), tokens.tolist()) == ([False, True], [[""], ["aab"]])


def test_a_pattern_that_needs_backtracking_is_refused():
    with pytest.raises(ModelError, match="cannot be read: invalid escape"):
        run(lambda g, x: g.RegexFullMatch(x, pattern=r"(a)\1"), text("aa"), backend="reference")


def test_strings_cannot_grow_without_end():
    long, many = text("a" * 100_000), text(*"b" * 10_000)
    with pytest.raises(InputError, match="characters"):
        run(lambda g, a, b: g.StringConcat(a, b), long, many, backend="reference")
    uneven = text("a " * 10_000, *many)
    with pytest.raises(InputError, match="strings"):
        run(lambda g, x: g.StringSplit(x, outputs=2), uneven, backend="reference")


@pytest.mark.parametrize(
    ("build", "declared", "actual"),
    [
        (lambda g, x: g.LayerNormalization(x, noise(1), noise(1)), [(4, 1)], [(4, 5000)]),
        (lambda g, x, w: g.RMSNormalization(x, w), [(4, 64), (64,)], [(4, 64), (1,)]),
        (lambda g, x: g.MatMul(x, noise(8, 8)), [(4, 8)], [(4, 7)]),
        (lambda g, x: g.Conv(x, noise(4, 4, 3, 3)), [(1, 4, 5, 5)], [(1, 3, 5, 5)]),
        (lambda g, a, b: g.Add(a, b), [(4, 8), (8,)], [(4, 8), (7,)]),
        (lambda g, a, b: g.Concat(a, b, axis=1), [(4, 8), (4, 8)], [(4, 8), (3, 8)]),
    ],
)
def test_kernels_do_not_rely_on_declared_shapes(build, declared, actual):
    """A loop's carried tensors, or another backend's results, may be of any shape."""
    compiled = program(build, [noise(*shape) for shape in declared], "cpu")
    with pytest.raises(InputError, match="cannot take"):
        run_guarded(compiled, [noise(*shape) for shape in actual], at_end=True)


@pytest.mark.parametrize(
    "result", [np.ones((4, 8), np.uint8), np.ones((4, 7), FLOAT), np.ones((), FLOAT), [1.0], None]
)
def test_kernels_do_not_rely_on_another_backend(result):
    x = noise(4, 8)
    nodes = [
        helper.make_node("Hardmax", ["x"], ["t"]),
        helper.make_node("MatMul", ["t", "w"], ["y"]),
    ]
    source = model(nodes, [info("x", shape=x.shape)], [info("y", shape=None)], w=noise(8, 8))
    with (
        mock.patch.object(ReferenceBackend, "create_workload", return_value=lambda _: [result]),
        Runtime(threads=1) as runtime,
    ):
        network = runtime.load_blocking(source)
        with pytest.raises((InputError, ModelError), match="'t'"):
            network.run(x)
