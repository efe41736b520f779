"""Each way of writing attention down reaches the one kernel, and near misses keep their meaning."""

import numpy as np
import pytest

from manylane import InputError
from manylane.vm import run_once
from tests.cpu.harness import check, noise, program

SWAP, ACROSS = (0, 2, 1, 3), (0, 1, 3, 2)
MULTI_HEAD = "com.microsoft.MultiHeadAttention"
queries = pytest.mark.parametrize("queries", [1, 19])


def fused(build, *inputs, **options):
    """Compares with `reference`, and gives the operators that are left."""
    check(build, *inputs, **options)
    ops = [layer.op for layer in program(build, inputs, "cpu", **options).layers]
    assert ops.count("Attention") == 1
    assert {"MatMul", "Softmax", "Tanh"}.isdisjoint(ops)
    return ops


def attend(g, q, k, v, mask=None, scored=lambda g, x: x):
    scores = scored(g, g.MatMul(q, g.Transpose(k, perm=ACROSS)))
    return g.MatMul(g.Softmax(scores if mask is None else g.Add(scores, mask)), v)


def repeated(g, x, copies=3, axis=2, op="Expand"):
    counts = [copies if at == axis else 1 for at in range(5)]
    filled = getattr(g, op)(g.Unsqueeze(x, [axis]), counts)
    heads = g.Mul(g.Shape(x, start=1, end=2), [copies])
    return g.Reshape(filled, g.Concat(g.Shape(x, end=1), heads, g.Shape(x, start=2), axis=0))


def operands(queries, shared=2, heads=6):
    return noise(2, heads, queries, 8), noise(2, shared, 23, 8), noise(2, shared, 23, 5)


@queries
@pytest.mark.parametrize("op", ["Expand", "Tile"])
@pytest.mark.parametrize("shared", [1, 2])
def test_repeated_heads_are_not_copied(queries, op, shared):
    def build(g, q, k, v, mask):
        return attend(g, q, *[repeated(g, x, 6 // shared, op=op) for x in (k, v)], mask)

    inputs = *operands(queries, shared), noise(2, 6, queries, 23, seed=1)
    assert fused(build, *inputs, open_axes=(0, 2)) == ["Attention"]


@pytest.mark.parametrize(
    ("keys", "values", "shapes"),
    [
        ({"axis": 1}, {"axis": 1}, (2, 2)),
        ({}, {"axis": 1}, (2, 2)),
        ({}, {"copies": 2}, (2, 3)),
    ],
    ids=["heads that take turns", "values that take turns", "groups of two sizes"],
)
def test_other_repeats_keep_their_meaning(keys, values, shapes):
    def build(g, q, k, v):
        return attend(g, q, repeated(g, k, **keys), repeated(g, v, **values))

    inputs = noise(2, 6, 3, 8), noise(2, shapes[0], 23, 8), noise(2, shapes[1], 23, 5)
    assert "Expand" in fused(build, *inputs)


def repeated_like(g, x, like):
    """The batch and the number of keys are those of another tensor."""
    batch, rest = g.Shape(like, end=1), [g.Shape(like, start=2, end=3), g.Shape(x, start=3)]
    filled = g.Expand(g.Unsqueeze(x, [2]), g.Concat(batch, [2, 3], *rest, axis=0))
    return g.Reshape(filled, g.Concat(batch, [6], *rest, axis=0))


def attend_like(g, q, k, v, like):
    return attend(g, q, repeated_like(g, k, like), repeated_like(g, v, like))


@queries
@pytest.mark.parametrize(("batch", "keys"), [(2, 23), (1, 23), (2, 1)])
def test_a_repeat_may_broadcast_too(queries, batch, keys):
    q, k, v = operands(queries)
    for k_and_v in ((k[:batch, :, :keys].copy(), v), (k, v[:batch, :, :keys].copy())):
        assert "Expand" not in fused(attend_like, q, *k_and_v, k, open_axes=(0, 2))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("keys", [1, 22])
def test_a_repeat_that_does_not_fit_is_refused(backend, keys):
    inputs = [*operands(3), noise(2, 2, keys, 8)]
    with pytest.raises(InputError, match=r"broadcast|reshape"):
        run_once(program(attend_like, inputs, backend, open_axes=(0, 2)), inputs)


def test_one_head_of_queries_meets_every_repeated_head():
    def build(g, q, k, v):
        return attend(g, q, repeated(g, k), repeated(g, v))

    fused(build, *operands(3, heads=1))


@queries
def test_a_transpose_that_others_read_is_read_past(queries):
    def build(g, q, k, v):
        k, v = (g.Transpose(x, perm=(1, 2, 0, 3)) for x in (k, v))
        return attend(g, q, repeated(g, k), repeated(g, v)), g.Neg(v)

    inputs = noise(2, 6, queries, 8), noise(23, 2, 2, 8), noise(23, 2, 2, 5)
    assert fused(build, *inputs).count("Transpose") == 1
    details = program(build, inputs, "cpu").executable.details
    (attention,) = [layer for layer in details if layer["op"] == "Attention"]
    assert [x["name"] for x in attention["inputs"]] == ["x0", "x1", "x2"]


@queries
@pytest.mark.parametrize(("inner", "outer"), [(2, 2), (5, 3), (2, -3), (-2, 3)])
def test_a_soft_cap(queries, inner, outer):
    def capped(g, x):
        return g.Mul(g.Tanh(g.Div(g.Mul(x, np.float32(0.7)), np.float32(inner))), np.float32(outer))

    inputs = *operands(queries, 6), noise(queries, 23)
    assert fused(lambda *args: attend(*args, scored=capped), *inputs) == ["Attention"]


def some_hidden(*shape):
    """The first sequence sees nothing."""
    allowed = noise(*shape) > -0.5
    allowed[0] = False
    return allowed


@queries
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("mask", [None, some_hidden, noise])
@pytest.mark.parametrize(
    "attributes", [{}, {"is_causal": 1}, {"softcap": 2.0, "scale": 0.4, "left_window_size": 5}]
)
def test_the_standard_operator(queries, packed, mask, attributes):
    def build(g, q, k, v, past_k, past_v, mask=None):
        heads = {"q_num_heads": 6, "kv_num_heads": 2} if packed else {}
        return g.Attention(q, k, v, mask, past_k, past_v, outputs=3, **heads, **attributes)

    new = [noise(2, heads, queries, 8, seed=at) for at, heads in enumerate((6, 2, 2))]
    new = [x.transpose(SWAP).reshape(2, queries, -1).copy() if packed else x for x in new]
    masks = [mask(2, 1, queries, 11 + queries)] if mask else []
    inputs = *new, noise(2, 2, 11, 8), noise(2, 2, 11, 8, seed=1), *masks
    assert "Expand" not in fused(build, *inputs, open_axes=(0,))


@queries
def test_the_standard_operator_over_sequences_of_several_lengths(queries):
    def build(g, q, k, v, lengths):
        return g.Attention(q, k, v, None, None, None, lengths, is_causal=1)

    fused(build, *operands(queries), np.array([23, 7]), open_axes=(0, 2))


@queries
@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("mask", [None, "ends", "flags"])
def test_multi_head_attention(queries, unidirectional, mask):
    total = 11 + queries
    masks = {None: [], "ends": [np.int32([total, 5])], "flags": [np.int32(noise(2, total) > -1)]}

    def build(g, q, k, v, scores, past_k, past_v, mask=None):
        inputs = q, k, v, noise(72), mask, scores, past_k, past_v
        return getattr(g, MULTI_HEAD)(
            *inputs, outputs=3, num_heads=3, unidirectional=unidirectional
        )

    new = [noise(2, queries, 24, seed=seed) for seed in range(3)]
    pasts = noise(2, 3, 11, 8), noise(2, 3, 11, 8, seed=1)
    fused(build, *new, noise(2, 3, queries, total), *pasts, *masks[mask], open_axes=(0,))
