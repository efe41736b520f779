import itertools

import numpy as np
import pytest

import manylane as ml
from manylane.operators import OPERATORS
from manylane.operators.flow.sequences import growing
from tests.networks.helpers import agree, model, noise


def test_branches_of_different_ranks():
    source = model(
        """g (float[N, T] x) => (float[] y) {
            length = Shape <start = 1> (x)
            single = Equal(length, one)
            a = If(single) <
                then_branch = t () => (float[N] flat) { flat = Squeeze(x, one) },
                else_branch = e () => (float[N, T] same) { same = Neg(x) }
            >
            y = Softmax(a)
        }""",
        one=[1],
    )
    agree(source, [noise(3, 1)], [noise(3, 4)], [noise(1, 1)], [noise(7, 1)])


def test_only_the_branch_that_runs_has_to_fit():
    source = model(
        """g (bool wide, float[N, K] x) => (float[N, 2] y) {
            y = If(wide) <
                then_branch = t () => (float[N, 2] a) { a = MatMul(x, five) },
                else_branch = e () => (float[N, 2] b) { b = MatMul(x, three) }
            >
        }""",
        five=noise(5, 2),
        three=noise(3, 2),
    )
    feeds = [(wide, noise(n, depth)) for n in (1, 9) for wide, depth in [(True, 5), (False, 3)]]
    agree(source, *feeds, refused=[(True, noise(1, 3)), (False, noise(1, 5))])


def test_a_condition_that_kernels_compute():
    source = model(
        """g (float[N] x) => (float[M] y) {
            total = ReduceSum <keepdims = 0> (x)
            positive = Greater(total, zero)
            y = If(positive) <
                then_branch = t () => (float[N] a) { a = Neg(x) },
                else_branch = e () => (float[M] b) { b = Concat <axis = 0> (x, x) }
            >
        }""",
        zero=np.float32(0),
    )
    agree(source, *[[noise(n) + shift] for n in (4, 50) for shift in (-3, 3)])


def test_many_independent_conditions():
    count = 6
    steps = "".join(
        f"""c{n} = Gather(flags, at{n})
        x{n + 1} = If(c{n}) <
            then_branch = t () => (float[N] a{n}) {{ a{n} = Add(x{n}, term{n}) }},
            else_branch = e () => (float[N] b{n}) {{ b{n} = Neg(x{n}) }}
        >"""
        for n in range(count)
    )
    constants = {f"at{n}": n for n in range(count)}
    constants |= {f"term{n}": np.float32(2**n) for n in range(count)}
    text = f"g (bool[{count}] flags, float[N] x0) => (float[N] x{count}) {{ {steps} }}"
    choices = itertools.product([False, True], repeat=count)
    agree(model(text, **constants), *[(flags, noise(2 + sum(flags))) for flags in choices])


def test_a_loop_whose_state_grows():
    source = model(
        """g (int64 trips, float[N, 4] start) => (float[M, 4] all, float[T, 1, 4] steps) {
            all, steps = Loop(trips, "", start) <
                body = b (int64 i, bool go, float[K, 4] before)
                    => (bool more, float[L, 4] after, float[1, 4] step) {
                    more = Identity(go)
                    mean = ReduceMean(before, zero)
                    product = MatMul(mean, w)
                    step = Tanh(product)
                    after = Concat <axis = 0> (before, step)
                }
            >
        }""",
        zero=[0],
        w=noise(4, 4),
    )
    agree(source, (1, noise(1, 4)), (30, noise(2, 4)), (3, noise(9, 4)), backend=None)


def test_a_branch_in_a_loop_that_ends_itself():
    """The Collatz sequence."""
    source = model(
        """g (int64 start) => (int64 last, int64[T] values) {
            last, values = Loop("", yes, start) <
                body = b (int64 i, bool go, int64 n) => (bool more, int64 next, int64 seen) {
                    rest = Mod(n, two)
                    odd = Equal(rest, one)
                    next = If(odd) <
                        then_branch = t () => (int64 up) { m = Mul(n, three)  up = Add(m, one) },
                        else_branch = e () => (int64 down) { down = Div(n, two) }
                    >
                    more = Greater(next, one)
                    seen = Identity(n)
                }
            >
        }""",
        yes=True,
        one=1,
        two=2,
        three=3,
    )
    agree(source, [2], [27], [6], backend=None)


def test_a_scan_over_rows_of_any_width():
    source = model("""g (float[W] start, float[T, W] rows) => (float[W] total, float[T, W] shares) {
        total, shares = Scan(start, rows) <
            num_scan_inputs = 1,
            body = b (float[W] before, float[W] row) => (float[W] after, float[W] share) {
                after = Add(before, row)
                share = Softmax(after)
            }
        >
    }""")
    agree(source, *[(noise(w), noise(t, w)) for t, w in [(1, 1), (5, 40), (3, 2)]], backend=None)


def test_a_sequence_in_a_loop_is_a_value_however_it_branches():
    source = model(
        """g (float[2] x, int64 n) => (float[] all, float[] forks, float[] lasts) {
            start = SequenceConstruct(x)
            grown, forked, lasts = Loop(n, , start, start) <body = outer (
                int64 i, bool go, seq(float[2]) s, seq(float[2]) unused
            ) => (bool on, seq(float[2]) next, seq(float[2]) fork, float[2] last) {
                on = Identity(go)
                f = Cast <to = 1> (i)
                a = Add(x, f)
                b = Neg(a)
                longer = SequenceInsert(s, a)
                other = SequenceInsert(s, b)
                ahead = SequenceInsert(other, x, zero)
                fork = SequenceErase(ahead, two)
                last = SequenceAt(s, end)
                next = Loop(two, , longer) <body = inner (int64 j, bool g, seq(float[2]) t) => (
                    bool h, seq(float[2]) u
                ) { h = Identity(g)  u = SequenceInsert(t, b) }>
            }>
            all = ConcatFromSequence <axis = 0> (grown)
            forks = ConcatFromSequence <axis = 0, new_axis = 1> (forked)
        }""",
        zero=0,
        two=2,
        end=-1,
    )
    agree(source, *[(noise(2), turns) for turns in (1, 2, 5)], backend=None)


def test_a_loop_appends_in_place_and_gives_out_lists():
    source = model(
        """g (seq(float[2]) given, float[2] x, int64 n) => (seq(float[2]) y) {
            y = Loop(n, , given) <body = b (int64 i, bool go, seq(float[2]) s) => (
                bool on, seq(float[2]) t
            ) { on = Identity(go)  t = SequenceInsert(s, x) }>
        }"""
    )
    given, shown = [noise(2)], []
    feed = {"given": given, "x": noise(2), "n": np.array(9)}
    with ml.Runtime(threads=1) as runtime:
        network = runtime.load_blocking(source, debug_callback=lambda *seen: shown.append(seen[-1]))
        (y,) = network.run(feed).values()
    assert (type(y), len(y), len(given)) == (list, 10, 1)
    assert {type(each["t"]) for each in shown if "t" in each} == {list}
    first = growing(given)
    assert OPERATORS["SequenceInsert"].compute(first, noise(2)).items is first.items


@pytest.mark.parametrize(
    "layer",
    [
        "Transpose <perm = [1, 0]> (x)",
        "Transpose <perm = [0]> (w)",
        "Softmax <axis = 3> (x)",
        "MaxPool <kernel_shape = [2, 2]> (x)",
        "Conv(x, w)",
        "MatMul(w, x)",
        "Concat <axis = 2> (x, w)",
        "Flatten <axis = 4> (x)",
    ],
)
def test_a_layer_that_cannot_fit_is_not_rewritten_and_fails_only_if_its_branch_runs(layer):
    source = model(
        f"""g (bool taken, float[1] x) => (float[] y) {{
            y = If(taken) <
                then_branch = t () => (float[] misfit) {{ misfit = {layer} }},
                else_branch = e () => (float[1] negated) {{ negated = Neg(x) }}
            >
        }}""",
        w=noise(1, 1, 3, 3),
    )
    with ml.Runtime(threads=1) as runtime:
        network = runtime.load_blocking(source)
        assert network.run({"taken": False, "x": [2]})[0].tolist() == [-2]
        with pytest.raises(ml.InputError, match=layer[:4]):
            network.run({"taken": True, "x": [2]})
