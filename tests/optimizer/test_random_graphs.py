"""Random small graphs give the same answers after optimization as before."""

import contextlib

import numpy as np
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from manylane.builder import GraphBuilder
from manylane.errors import InputError, ModelError, UnsupportedError
from manylane.optimizer import prove_rows_independent
from tests.optimizer.helpers import assert_same, built, evaluate, optimized


class RandomGraph:
    """Each `_add_*` tries one kind of layer. Those that do not fit their inputs are skipped."""

    def __init__(self, seed, batch):
        self.random = np.random.default_rng(seed)
        self.builder = GraphBuilder()
        self.add = self.builder.add
        self.sizes = self.random.choice([1, 2, 4, 4], self.pick([2, 3, 3, 3])).tolist()
        self.tensors = [self.builder.input("x", np.float32, (batch, *self.sizes))]
        steps = [getattr(self, name) for name in dir(self) if name.startswith("_add_")]
        steps += [self._add_convolution, self._add_arithmetic] * 2
        for _ in range(12):
            with contextlib.suppress(ModelError):
                y = self.pick(steps)(self.pick(self.tensors[-2:]))
                if y.shape and len(y.shape) > 1 and all(isinstance(d, int) for d in y.shape[1:]):
                    self.tensors.append(y)

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def numbers(self, *shape):
        magnitudes = self.random.uniform(0.5, 1.5, shape)
        return np.asarray(magnitudes * self.random.choice([-1, 1], shape), np.float32)

    def axis(self, x):
        return int(self.random.integers(-x.rank, x.rank))

    def broadcastable(self, x):
        shape = [self.pick([1, 1, size]) for size in x.shape[1:]]
        return self.numbers(*shape[self.pick([0, 0, 1, len(shape)]) :])

    def _add_convolution(self, x):
        spatial, op = x.rank - 2, self.pick(["Conv", "Conv", "ConvTranspose"])
        channels = (4, x.shape[1]) if op == "Conv" else (x.shape[1], 4)
        filters = self.numbers(*channels, *[self.pick([1, 1, 2])] * spatial)
        return self.add(op, x, filters, self.pick([None, self.numbers(4)]))

    def _add_pool(self, x):
        return self.add(self.pick(["AveragePool", "MaxPool"]), x, kernel_shape=[2] * (x.rank - 2))

    def _add_normalization(self, x):
        scale, bias, mean, variance = self.numbers(4, x.shape[1])
        return self.add("BatchNormalization", x, scale, bias, mean, np.abs(variance))

    def _add_activation(self, x):
        return self.add(self.pick(["Relu", "Tanh", "Sigmoid", "Identity", "Neg"]), x)

    def _add_arithmetic(self, x):
        other = self.pick([self.pick(self.tensors), self.broadcastable(x)])
        operands = self.pick([(x, other), (other, x)])
        return self.add(self.pick(["Add", "Mul", "Sub", "Max", "Mean"]), *operands)

    def _add_product(self, x):
        return self.add("MatMul", x, self.numbers(x.shape[-1], 2))

    def _add_transpose(self, x):
        return self.add("Transpose", x, perm=[0, *(1 + self.random.permutation(x.rank - 1))])

    def _add_reshape(self, x):
        kept = self.pick([1, 2])
        rest = int(np.prod(x.shape[kept:]))
        tail = self.pick([[rest], [1, rest], [rest // 2, 2]])
        target = self.add("Concat", self.add("Shape", x, end=kept), tail, axis=0)
        y = self.add("Reshape", x, target, allowzero=1)
        y.shape = (*x.shape[:kept], *tail) if np.prod(tail) == rest else None
        return y

    def _add_concat(self, x):
        return self.add("Concat", x, self.pick(self.tensors), axis=self.axis(x))

    def _add_slice(self, x):
        start, end, step = self.pick([(0, 9, 1), (1, 9, 1), (0, 9, 2), (-1, -9, -1)])
        return self.add("Slice", x, [start], [end], [self.axis(x)], [step])

    def _add_pad(self, x):
        return self.add("Pad", x, self.random.integers(0, 2, 2), None, [self.axis(x)])

    def _add_reduction(self, x):
        return self.add("ReduceSum", x, [self.axis(x)], keepdims=self.pick([0, 1]))

    def _add_softmax(self, x):
        return self.add("Softmax", x, axis=self.axis(x))


@settings(max_examples=250)
@given(st.integers(0, 2**32), st.integers(0, 3), st.booleans(), st.sampled_from([0, 0, 1, 2]))
def test_optimizing_changes_no_answer(seed, rows, fixed, specials):
    case = RandomGraph(seed, rows if fixed else "n")
    x = case.numbers(rows, *case.sizes)
    for _ in range(specials if x.size else 0):
        x.flat[case.random.integers(x.size)] = case.pick([np.nan, np.inf, -np.inf])
    outputs = case.tensors[-1], case.pick(case.tensors)
    try:
        evaluate(built(case.builder, *outputs), {"x": x})
    except InputError:
        reject()  # the open dimension does not fit what the graph does with it
    optimized(case.builder, *outputs, feed={"x": x}, tolerance=1e-4)


@settings(max_examples=100)
@given(st.integers(0, 2**32))
def test_rows_that_are_proven_independent_are(seed):
    case = RandomGraph(seed, "n")
    x = case.numbers(4, *case.sizes)
    try:
        graph = optimized(case.builder, case.tensors[-1], feed={"x": x}, tolerance=1e-4)
        prove_rows_independent(graph)
    except (InputError, UnsupportedError):
        reject()
    alone = np.concatenate([evaluate(graph, {"x": row[None]})[0] for row in x])
    assert_same(evaluate(graph, {"x": x}), [alone], 1e-4)
