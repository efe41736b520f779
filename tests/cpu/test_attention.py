import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.cpu.harness import check, noise

lengths = st.sampled_from([1, 2, 7, 16, 37, 70])


def attend(g, q, k, v, mask=None, guard=False):
    q, v = g.Transpose(q, perm=(0, 2, 1, 3)), g.Transpose(v, perm=(0, 2, 1, 3))
    scores = g.Div(g.MatMul(q, g.Transpose(k, perm=(0, 2, 3, 1))), np.float32(3))
    weights = g.Softmax(scores if mask is None else g.Add(scores, mask))
    if guard:
        weights = g.Where(g.IsNaN(weights), np.float32(0), weights)
    return g.Transpose(g.MatMul(weights, v), perm=(0, 2, 1, 3))


@given(
    queries=lengths,
    keys=lengths,
    depth=lengths,
    width=lengths,
    varies=st.tuples(*[st.booleans()] * 4),
)
def test_attention_with_any_mask(queries, keys, depth, width, varies):
    mask = noise(*[n if v else 1 for n, v in zip((2, 3, queries, keys), varies, strict=True)])
    inputs = noise(2, queries, 3, depth), noise(2, keys, 3, depth, seed=1), noise(2, keys, 3, width)
    check(attend, *inputs, mask, ops=["Attention"], open_axes=(0, 1, 2, 3))


def test_no_mask_and_shared_keys():
    check(attend, noise(2, 9, 4, 8), noise(2, 11, 1, 8), noise(2, 11, 1, 5), open_axes=(2,))


@given(guard=st.booleans(), hidden=st.sampled_from([-np.inf, np.finfo(np.float32).min]))
def test_rows_that_are_masked_whole(guard, hidden):
    mask = np.triu(np.full((20, 20), hidden, np.float32))
    inputs = [noise(1, 20, 2, 8, seed=seed) for seed in range(3)]
    check(lambda *args: attend(*args, guard=guard), *inputs, mask, ops=["Attention"])
