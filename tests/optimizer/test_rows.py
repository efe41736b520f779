import numpy as np
import pytest

from manylane.builder import GraphBuilder
from tests.optimizer.helpers import assert_same, evaluate, optimized, weights


def _merged_and_split(b, x):
    rows = b.add("Softmax", b.add("Reshape", x, [-1, 4]))
    return b.add("Reshape", rows, b.add("Shape", x))


def _recurrent(b, x):
    steps = b.add("Transpose", x, perm=(1, 0, 2))
    y = b.add("GRU", steps, weights(1, 6, 4), weights(1, 6, 2), hidden_size=2)
    return b.add("Transpose", y, perm=(2, 0, 1, 3))


INDEPENDENT = {
    "attention": lambda b, x: b.add("MatMul", x, b.add("Transpose", x, perm=(0, 2, 1))),
    "convolution": lambda b, x: b.add("Flatten", b.add("Conv", x, weights(2, 3, 3))),
    "filled": lambda b, x: b.add("Concat", x, b.add("Expand", 1.0, b.add("Shape", x)), axis=1),
    "lookup": lambda b, x: b.add("Gather", weights(4, 2), b.add("ArgMax", x, axis=2)),
    "merged and split": _merged_and_split,
    "recurrent": _recurrent,
}

MIXED = {
    "softmax": lambda b, x: b.add("Softmax", x, axis=0),
    "centring": lambda b, x: b.add("Sub", x, b.add("ReduceMean", x, [0])),
    "reversal": lambda b, x: b.add("Slice", x, [-1], [-(2**62)], [0], [-1]),
    "running sum": lambda b, x: b.add("CumSum", x, 0),
    "count": lambda b, x: b.add("Div", x, b.add("Cast", b.add("Size", x), to=np.float32)),
    "pairs": lambda b, x: b.add("Add", b.add("Unsqueeze", x, [1]), x),
    "per row": lambda b, x: b.add("Add", x, weights(3, 1, 1)),
    "crossed": lambda b, x: b.add("Add", x, b.add("Unsqueeze", b.add("ReduceMax", x, [2]), [3])),
    "interleaved": lambda b, x: b.add("Reshape", b.add("Transpose", x), [-1, 3, 4]),
    "moved": lambda b, x: b.add("Transpose", x),
    "longer": lambda b, x: b.add("Reshape", x, [-1, 4]),
    "rolled": lambda b, x: b.add("Pad", x, [1, 0, 0, -1, 0, 0]),
    "normalized": lambda b, x: b.add("LayerNormalization", x, weights(4), axis=0),
    "quantized": lambda b, x: b.add("DynamicQuantizeLinear", x),
    "constant": lambda b, x: b.constant(weights(3)),
}


@pytest.mark.parametrize("case", INDEPENDENT)
def test_independent_rows_are_accepted(case):
    b = GraphBuilder()
    graph = optimized(b, INDEPENDENT[case](b, b.input("x", np.float32, ("n", 3, 4))), batched=True)
    assert graph.has_independent_rows
    x = weights(5, 3, 4)
    alone = np.concatenate([evaluate(graph, {"x": row[None]})[0] for row in x])
    assert_same(evaluate(graph, {"x": x}), [alone])


@pytest.mark.parametrize("case", MIXED)
def test_rows_that_affect_each_other_are_never_merged(case):
    b = GraphBuilder()
    y = MIXED[case](b, b.input("x", np.float32, ("n", 3, 4)))
    assert not optimized(b, y, batched=True).has_independent_rows


def test_a_fixed_batch_is_never_merged():
    b = GraphBuilder()
    y = b.add("Relu", b.input("x", np.float32, (1, 3)))
    assert not optimized(b, y, batched=True).has_independent_rows
