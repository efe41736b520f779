import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from manylane import InputError
from tests.cpu.harness import check, noise, program, run_guarded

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


@given(window=st.sampled_from([1, 9, 40]), hidden=st.sampled_from([-np.inf, np.finfo("f").min]))
def test_a_sliding_window(window, hidden):
    apart = np.abs(np.arange(150)[:, None] - np.arange(150))
    mask = np.where(apart < window, noise(150, 150), hidden).astype(np.float32)
    check(attend, *(noise(1, 150, 2, 8, seed=seed) for seed in range(3)), mask, ops=["Attention"])


@given(queries=st.sampled_from([1, 3]), keys=st.sampled_from([65, 300]), hidden=st.integers(0, 300))
def test_few_queries_over_many_keys(queries, keys, hidden):
    mask = np.where(np.arange(keys) < hidden, -np.inf, 0).astype(np.float32)
    inputs = noise(2, queries, 3, 72), noise(2, keys, 3, 72, seed=1), noise(2, keys, 3, 141)
    check(lambda *args: attend(*args, guard=True), *inputs, mask, ops=["Attention"], open_axes=(1,))


GROUPED = "com.microsoft.GroupQueryAttention"
VARIANTS = [{}, {"causal": 0}, {"local_window_size": 7}, {"rotary_interleaved": 1}]
VARIANTS += [{"softcap": 2.0, "scale": 0.5}, {"smooth_softmax": 1}, {"do_rotary": 0}]


def grouped(total, turned, packed=False, **attributes):
    """Its inputs are the operator's own, less the total length."""

    def build(g, q, k, v, past_k, past_v, lasts, *others):
        if packed:
            q, k, v = g.Concat(q, k, v, axis=-1), None, None
        pasts = [g.Transpose(x, perm=(1, 2, 0, 3)) if turned else x for x in (past_k, past_v)]
        inputs = q, k, v, *pasts, lasts, np.int32(total), *others
        y, *caches = getattr(g, GROUPED)(
            *inputs, outputs=3, num_heads=6, kv_num_heads=2, **attributes
        )
        return y, *[g.Transpose(x, perm=(2, 0, 1, 3)) if turned else x for x in caches]

    return build


def step(queries, before, ends, depth, turned):
    rows = [noise(len(ends), queries, heads * depth, seed=at) for at, heads in enumerate((6, 2, 2))]
    shape = (before, len(ends), 2, depth) if turned else (len(ends), 2, before, depth)
    return *rows, noise(*shape), noise(*shape, seed=1), np.array(ends, np.int32) - 1


@given(
    queries=st.sampled_from([1, 3, 21, 40]),
    before=st.sampled_from([0, 5, 150]),
    short=st.integers(0, 4),
    depth=st.sampled_from([6, 16, 64]),
    turned=st.booleans(),
    packed=st.booleans(),
    attributes=st.sampled_from(VARIANTS),
)
def test_grouped_heads_over_a_cache(queries, before, short, depth, turned, packed, attributes):
    total, angles = before + queries, noise(200, depth // 2 - short % 2)
    inputs = step(queries, before, [total, max(total - short, 1)], depth, turned)
    build = grouped(total, turned, packed, **{"do_rotary": 1} | attributes)
    ops = ["Concat"] * packed + [GROUPED] if before else None  # An empty turn is a reshape.
    check(build, *inputs, np.cos(angles), np.sin(angles), ops=ops)


@given(queries=st.sampled_from([1, 18]), before=st.sampled_from([0, 90]), room=st.integers(0, 30))
def test_given_positions_biases_and_sinks_in_a_roomy_cache(queries, before, room):
    total, angles = before + queries, noise(200, 8)
    inputs = step(queries, before + room, [total, total], 16, False)
    inputs[3][:, :, total:] = inputs[4][:, :, total:] = np.nan
    positions = np.arange(2 * queries).reshape(2, -1)[:, ::-1].copy()
    others = np.cos(angles), np.sin(angles), positions, noise(2, 1, queries, total), noise(6)
    check(grouped(total, False, do_rotary=1), *inputs, *others, ops=[GROUPED])


@pytest.mark.parametrize(("ends", "angles"), [([9], 20), ([0], 20), ([6], 5)])
def test_a_position_out_of_range_is_reported(ends, angles):
    inputs = *step(2, 4, ends, 8, True), noise(angles, 4), noise(angles, 4)
    with pytest.raises(InputError, match=f"position {ends[0] - 1} is out of range"):
        run_guarded(program(grouped(6, True, do_rotary=1), inputs, "cpu"), inputs, True)
