import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from manylane.errors import InputError
from manylane.vm import run_once
from tests.cpu.harness import check, noise, program

pair_counts = st.sampled_from([1, 3, 8, 16, 21])
FUSED, END = ["RotaryEmbedding"], 2**63 - 1


def cut(g, x, start, end=END, step=1):
    return g.Slice(x, [start], [end], [-1], [step])


def halves(g, x, interleaved):
    if interleaved:
        return cut(g, x, 0, step=2), cut(g, x, 1, step=2)
    return cut(g, x, 0, x.shape[-1] // 2), cut(g, x, x.shape[-1] // 2)


def joined(g, a, b, interleaved):
    if not interleaved:
        return g.Concat(a, b, axis=-1)
    stack = g.Concat(g.Unsqueeze(a, [-1]), g.Unsqueeze(b, [-1]), axis=-1)
    return g.Reshape(stack, [0] * (a.rank - 1) + [2 * a.shape[-1]])


def by_feature(g, x, cos, sin, interleaved=False):
    a, b = halves(g, x, interleaved)
    return g.Add(g.Mul(x, cos), g.Mul(joined(g, g.Neg(b), a, interleaved), sin))


def by_pair(g, x, cos, sin, interleaved=False):
    a, b = halves(g, x, interleaved)
    first, second = g.Sub(g.Mul(a, cos), g.Mul(sin, b)), g.Add(g.Mul(b, cos), g.Mul(a, sin))
    return joined(g, first, second, interleaved)


def tables(*shape):
    return noise(*shape, seed=1), noise(*shape, seed=2)


@given(
    form=st.sampled_from([by_feature, by_pair]),
    pairs=pair_counts,
    rest=st.sampled_from([0, 1, 19]),
    length=st.sampled_from([0, 1, 5, 300]),
    interleaved=st.booleans(),
    after=st.sampled_from([(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)]),
)
def test_every_form_between_transposes(form, pairs, rest, length, interleaved, after):
    def build(g, x, cos, sin):
        x = g.Transpose(x, perm=(0, 2, 1, 3))
        y = form(g, cut(g, x, 0, 2 * pairs), cos, sin, interleaved)
        return g.Transpose(g.Concat(y, cut(g, x, 2 * pairs), axis=3) if rest else y, perm=after)

    angles = tables(2, 1, length, 2 * pairs if form is by_feature else pairs)
    check(build, noise(2, length, 3, 2 * pairs + rest), *angles, ops=FUSED, open_axes=(0, 1, 2))


@pytest.mark.parametrize(
    ("x", "cos", "sin"),
    [
        ((5, 6), (5, 6), (6,)),
        ((3, 5, 6), (5, 6), (3, 1, 6)),
        ((1, 3, 1, 6), (2, 1, 5, 6), (2, 1, 5, 6)),
    ],
)
def test_operands_are_broadcast(x, cos, sin):
    check(by_feature, noise(*x), noise(*cos, seed=1), noise(*sin, seed=2), ops=FUSED)


def test_features_are_read_from_within_a_wider_tensor_that_others_need():
    def build(g, x):
        _, middle, last = g.Split(x, [3, 10, 4], axis=-1, outputs=3)
        a, b = g.Split(middle, axis=-1, num_outputs=2, outputs=2)
        cos, sin = tables(7, 10)
        return g.Add(g.Mul(g.Concat(g.Neg(b), a, axis=-1), sin), g.Mul(cos, middle)), last

    check(build, noise(2, 7, 17), ops=["Split", *FUSED])


@pytest.mark.parametrize(
    "turned",
    [
        lambda g, x: g.Concat(g.Neg(cut(g, x, 0, 4)), cut(g, x, 4), axis=-1),
        lambda g, x: g.Concat(cut(g, x, 4), g.Neg(cut(g, x, 0, 4)), axis=-1),
        lambda g, x: g.Concat(g.Neg(cut(g, x, 3)), cut(g, x, 0, 3), axis=-1),
        lambda g, x: g.Concat(g.Neg(cut(g, x, 7, 3, -1)), cut(g, x, 0, 4), axis=-1),
        lambda g, x: g.Concat(g.Neg(cut(g, x, 1, step=2)), cut(g, x, 0, step=2), axis=-1),
        lambda g, x: g.Concat(g.Neg(cut(g, g.Abs(x), 4)), cut(g, x, 0, 4), axis=-1),
        lambda g, x: g.Concat(
            g.Neg(g.Slice(x, [-1, 4], [-9, 8], [0, 1], [-1, 1])), cut(g, x, 0, 4), axis=-1
        ),
    ],
)
def test_what_only_looks_like_it_keeps_its_meaning(turned):
    def build(g, x, cos, sin):
        return g.Add(g.Mul(x, cos), g.Mul(turned(g, x), sin))

    check(build, noise(5, 8), *tables(5, 8))


def test_tables_that_do_not_fit_are_refused():
    inputs = [noise(2, 5, 8), *tables(2, 5, 8)]
    compiled = program(by_feature, inputs, "cpu", open_axes=(1,))
    with pytest.raises(InputError, match="broadcast"):
        run_once(compiled, [inputs[0], *tables(2, 4, 8)])


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("turned", [0, 6])
@pytest.mark.parametrize("shape", [(2, 3, 5, 10), (2, 5, 30)])
@pytest.mark.parametrize("domain", ["", "com.microsoft."])
def test_the_operators_reach_the_kernel(domain, shape, turned, interleaved):
    def build(g, x, positions):
        angles = tables(9, (turned or 10) // 2)
        inputs = (x, positions, *angles) if domain else (x, *angles, positions)
        attributes = {"interleaved": interleaved, "rotary_embedding_dim": turned, "num_heads": 3}
        return getattr(g, f"{domain}RotaryEmbedding")(*inputs, **attributes)

    ops = ["Gather", "Gather", "Unsqueeze", "Unsqueeze", *FUSED]
    ops = ops if len(shape) == 4 else [*ops[:2], "Reshape", *ops[2:], "Reshape"]
    check(build, noise(*shape), np.arange(10).reshape(2, 5) % 9, ops=ops, open_axes=(0,))
