"""Shapes that are computed from open dimensions mean what they would mean as plain numbers."""

import itertools
from random import Random

import numpy as np
import pytest

import manylane as ml
from manylane.backends.reference import ReferenceBackend
from manylane.optimizer import optimize
from tests.optimizer.helpers import built, evaluate, operators

END = np.iinfo(np.int64).max


class Model:
    """A few random layers on `x`, steered by its shape and by that of `like`."""

    def __init__(self, rng):
        self.rng, self.builder = rng, ml.GraphBuilder()
        self.add = self.builder.add
        self.x = self.builder.input("x", np.float32, ("a", "b", rng.choice((1, 2))))
        self.sources = [self.x, self.builder.input("like", np.float32, ("c",))]

    def length(self):
        source = self.rng.choice(self.sources)
        return self.add("Gather", self.add("Shape", source), [self.rng.randrange(source.rank)])

    def number(self, depth=2):
        dice = self.rng.random()
        if dice < 0.25:
            return self.builder.constant([self.rng.choice((-2, -1, -1, 0, 1, 1, 2, 3))])
        if dice < 0.65 or not depth:
            return self.length()
        if dice < 0.7:
            wide = self.add("Add", self.number(depth - 1), self.rng.choice((0, 1 << 32)))
            return self.add("Cast", self.add("Cast", wide, to=np.int32), to=np.int64)
        a, b = self.number(depth - 1), self.number(depth - 1)
        op = self.rng.choice(
            ("Add", "Sub", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Equal", "Less")
        )
        if op in ("Equal", "Less"):
            return self.add("Where", self.add(op, a, b), self.number(0), a)
        return self.add(op, a, b, **{"fmod": self.rng.randrange(2)} if op == "Mod" else {})

    def numbers(self, count):
        return self.add("Concat", *(self.number() for _ in range(count)), axis=0)

    def step(self, x):
        rng, add = self.rng, self.add
        match rng.randrange(10):
            case 0 | 1 | 2:
                return add(
                    "Reshape", x, self.numbers(rng.randint(1, 3)), allowzero=rng.random() < 0.3
                )
            case 3:
                parts = [self.length(), [-1]]
                return add("Reshape", x, add("Concat", *rng.sample(parts, 2), axis=0))
            case 4:
                return add("Expand", x, self.numbers(x.rank))
            case 5:
                start, end = self.number(), rng.choice((self.number(), [END], [-END]))
                return add(
                    "Slice", x, start, end, [rng.randrange(x.rank)], [rng.choice((1, 2, -1))]
                )
            case 6:
                return add("Tile", x, self.numbers(x.rank))
            case 7:
                bounds = (add("Squeeze", self.number(), [0]) for _ in range(3))
                return add("Cast", add("Range", *bounds), to=np.float32)
            case 8:
                return add("Pad", x, self.numbers(2), None, [rng.randrange(x.rank)])
        return add(rng.choice(("Flatten", "Transpose")), x)

    def build(self):
        y = self.x
        for _ in range(self.rng.randint(1, 2)):
            self.sources.append(y := self.step(y))
            if y.shape is None:
                self.sources.pop()
                break
        return y, self.add("Shape", y), self.number()


def optimized_too(builder, *outputs):
    plain, fast = built(builder, *outputs), built(builder, *outputs)
    optimize(fast, [ReferenceBackend()])
    return plain, fast


def compare(plain, fast, feed):
    """False if the model itself cannot take these inputs."""
    try:
        expected = evaluate(plain, feed)
    except ml.InputError:
        return False
    for found, wanted in zip(evaluate(fast, feed), expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)
    return True


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def test_random_models_on_small_shapes(seeds=range(150)):
    compared = 0
    for seed in seeds:
        model = Model(rng := Random(seed))
        try:
            plain, fast = optimized_too(model.builder, *model.build())
        except ml.ModelError:
            continue
        for a, b, c in rng.sample(list(itertools.product(range(4), repeat=3)), 16):
            feed = {"x": counting(a, b, model.x.shape[2]), "like": counting(c)}
            try:
                compared += compare(plain, fast, feed)
            except (AssertionError, ml.ManylaneError) as error:
                raise AssertionError(f"seed {seed} with {a, b, c}") from error
    assert compared > 4 * len(seeds)


@pytest.mark.parametrize(
    ("x", "like", "allowzero", "expected"),
    [((3, 2), (0, 2), 0, (3, 2)), ((3, 0), (0, 0), 0, (3, 0)), ((3, 0), (0, 0), 1, (0, 0))],
)
def test_a_computed_zero_copies_a_dimension(x, like, allowzero, expected):
    b = ml.GraphBuilder()
    data, other = (b.input(name, np.float32, (None, None)) for name in ("x", "like"))
    y = b.add("Reshape", data, b.add("Shape", other), allowzero=allowzero)
    with ml.Runtime(threads=1) as runtime:
        network = runtime.load_blocking(b.build({"y": y, "shape": b.add("Shape", y)}))
        outputs = network.run({"x": counting(*x), "like": counting(*like)})
    assert outputs["y"].shape == tuple(outputs["shape"]) == expected


def test_a_bound_that_only_a_run_gives_may_be_negative():
    b = ml.GraphBuilder()
    start, end = (b.input(name, np.int64, (1,)) for name in ("start", "end"))
    y = b.add("Slice", b.input("x", np.float32, (1,)), start, end, [0], [-1])
    feed = {"x": counting(1), "start": np.array([-1]), "end": np.array([-9])}
    assert evaluate(optimized_too(b, b.add("Shape", y))[1], feed)[0] == [1]


def test_regrouping_around_a_transpose_goes_whatever_is_empty():
    b = ml.GraphBuilder()
    x = b.input("x", np.float32, ("batch", 3, "length", 4))
    batch, length = (b.add("Shape", x, start=axis, end=axis + 1) for axis in (0, 2))
    y = b.add("Reshape", x, b.add("Concat", [-1], length, [4], axis=0))
    y = b.add("Transpose", y, perm=(0, 2, 1))
    y = b.add("Reshape", y, b.add("Concat", batch, [3, 4], length, axis=0))
    plain, fast = optimized_too(b, y)
    assert operators(fast) == {"Transpose": 1}
    for rows, columns in itertools.product(range(3), repeat=2):
        assert compare(plain, fast, {"x": counting(rows, 3, columns, 4)}) == (columns > 0)
