import numpy as np
import pytest

import manylane as ml
from manylane.formats import read_model
from manylane.operators.flow import sequences, subgraphs
from tests.formats.helpers import assert_agrees, floats, model, run

GROWING = """
g (int64 n, float[1, 3] x) => (float[] rows, float[] sums) {
  rows, sums = Loop(n, "", x) <body = b (int64 i, bool go, float[] so_far) => (bool on, float[] more, float[] sum) {
    on = Identity(go)
    more = Concat<axis=0>(so_far, x)
    sum = ReduceSum<keepdims=0>(more, first)
  }>
}"""  # noqa: E501
ENDLESS = """
g (float[3] x) => (float[] all) {
  all = Loop("", "") <body = b (int64 i, bool go) => (bool go, float[] x) {}>
}"""


@pytest.mark.parametrize("n", [1, 4])
def test_a_carried_value_may_grow(n):
    assert_agrees(model(GROWING, first=[0]), n=np.array(n), x=floats(1, 3))


def test_what_no_iteration_changes_is_known_at_load():
    rows, sums = read_model(model(GROWING, first=[0])).output_infos
    assert (rows.shape, sums.shape) == ((None, 3), (None, 3))


def test_no_iterations_give_the_first_values_and_empty_scans():
    rows, sums = run(model(GROWING, first=[0]), n=np.array(0), x=floats(1, 3))
    np.testing.assert_array_equal(rows, floats(1, 3))
    assert (sums.shape, sums.dtype) == ((0, 3), np.float32)


ROWS = """
g (int64 n, float[A] x) => (float[] rows) {
  rows = Loop(n, "") <body = b (int64 i, bool go) => (bool on, float[%s] row) {
    on = Identity(go)
    row = Neg(x)
  }>
}"""


@pytest.mark.parametrize("declared", ["3", "K", ""])
def test_an_empty_scan_has_the_declared_sizes(declared):
    assert_agrees(model(ROWS % declared), n=np.array(0), x=floats(3))


def test_an_empty_scan_has_the_sizes_that_a_load_fixes():
    with ml.Runtime(threads=1) as runtime:
        options = {"input_shapes": {"x": (3,)}, "backends": ("reference",)}
        network = runtime.load_blocking(model(ROWS % "K"), **options)
        assert network.run({"n": 0, "x": floats(3)})[0].shape == (0, 3)


@pytest.mark.parametrize(("axis", "expected"), [(0, (0, 2)), (1, (2, 0)), (-1, (2, 0))])
def test_a_scan_of_nothing(axis, expected):
    text = f"""g (float[2] k, float[T, A] x) => (float[] y, float[] z) {{
      y, z = Scan(k, x) <num_scan_inputs=1, scan_output_axes=[{axis}], {SCAN_BODY}> }}"""
    y, z = run(model(text), k=floats(2), x=floats(0, 2))
    assert (y.tolist(), z.shape) == (floats(2).tolist(), expected)


def test_a_body_may_take_its_counters_as_vectors():
    text = """g (int64 n) => (int64[] y, bool[] z) {
      y, z = Loop(n, "") <body = b (int64[1] i, bool[1] go) => (bool[1] on, int64[1] j, bool[1] k) {
        on = Identity(go) j = Neg(i) k = Identity(go) }> }"""
    assert_agrees(model(text), n=np.array(3))


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (23, "t = RotaryEmbedding <num_heads = 1> (s, angles, angles)"),
        (11, "u = Softmax(s) t = Concat <axis = 0> (u, u)"),
    ],
)
def test_a_body_knows_the_ranks_that_it_keeps(opset, nodes):
    text = f"""g (int64 n, float[1, 2, 4] x) => (float[] y) {{
      y = Loop(n, "", x) <body = b (int64 i, bool go, float[] s) => (bool on, float[] t) {{
        on = Identity(go) {nodes} }}> }}"""
    assert_agrees(model(text, opset, angles=floats(1, 2, 2)), n=np.array(2), x=floats(1, 2, 4))


def test_a_carried_value_may_change_its_rank():
    text = """g (int64 n, float[2, 3] x) => (float[] y) {
      y = Loop(n, "", x) <body = b (int64 i, bool go, float[] s) => (bool on, float[] t) {
        on = Identity(go) u = Softmax(s) t = Unsqueeze <axes = [1]> (u) }> }"""
    (y,) = run(model(text, 11), n=np.array(2), x=floats(2, 3))
    np.testing.assert_allclose(y.sum(-1), np.ones((2, 1, 1)), rtol=1e-6)


@pytest.mark.parametrize("outer", [True, False])
@pytest.mark.parametrize("inner", [True, False])
def test_captures_pass_through_nested_branches(outer, inner):
    text = """
    g (bool p, bool q, float[n] a, float[n] b) => (float[] y) {
      y = If(p) <
        then_branch = t () => (float[] u) {
          u = If(q) <then_branch = tt () => (float[] v) { v = Add(a, k) },
                     else_branch = te () => (float[] w) { w = Neg(late) }>
        },
        else_branch = e () => (float[] z) { z = Identity(k) }>
      late = Mul(b, k)
    }"""
    a, b, k = floats(2), floats(2, seed=1), np.float32([2, 3])
    (y,) = run(model(text, k=k), p=np.array(outer), q=np.array(inner), a=a, b=b)
    np.testing.assert_array_equal(y, (a + k if inner else -b * k) if outer else k)


def test_a_branch_that_does_not_fit_fails_only_when_taken():
    text = """
    g (bool p, float[2, 3] x) => (float[] y) {
      y = If(p) <then_branch = t () => (float[] u) { u = Squeeze(x, first) },
                 else_branch = e () => (float[] v) { v = Neg(x) }>
    }"""
    proto, x = model(text, first=[0]), floats(2, 3)
    np.testing.assert_array_equal(run(proto, p=np.array(False), x=x)[0], -x)
    with pytest.raises(ml.InputError, match="does not have length 1"):
        run(proto, p=np.array(True), x=x)


SCAN_BODY = """body = b (float[2] s, float[2] e) => (float[2] t, float[2] o) {
  u = Mul(s, k) t = Add(u, e) o = Neg(t) }"""


@pytest.mark.parametrize(
    "settings",
    [
        "scan_input_axes=[-1]",
        "scan_input_directions=[1]",
        "scan_output_axes=[1], scan_output_directions=[1]",
    ],
)
def test_scan_axes_and_directions(settings):
    text = f"""g (float[2] k, float[2, 2] x) => (float[] y, float[] z) {{
      y, z = Scan(k, x) <num_scan_inputs=1, {settings}, {SCAN_BODY}> }}"""
    assert_agrees(model(text), k=floats(2), x=floats(2, 2, seed=1))


def test_scan_had_a_batch_axis_at_opset_8():
    text = f"""g (float[2] k, float[3, 2] first, float[3, 4, 2] x) => (float[] y, float[] z) {{
      y, z = Scan("", first, x) <num_scan_inputs=1, directions=[1], {SCAN_BODY}> }}"""
    assert_agrees(model(text, 8), k=floats(2), first=floats(3, 2), x=floats(3, 4, 2))


def test_an_endless_loop_obeys_its_timeout():
    with ml.Runtime(threads=1) as runtime:
        network = runtime.load_blocking(model(ENDLESS), backends=("reference",))
        with pytest.raises(ml.DeadlineError):
            network.run(floats(3), timeout=0.02)


def test_scan_outputs_are_bounded(monkeypatch):
    monkeypatch.setattr(subgraphs, "MAX_TENSOR_BYTES", 1000)
    with pytest.raises(ml.InputError, match="limit of 1,000 bytes"):
        run(model(ENDLESS), x=floats(3))


def test_a_growing_sequence_is_bounded(monkeypatch):
    monkeypatch.setattr(sequences, "MAX_SEQUENCE_LENGTH", 50)
    text = """
    g (float[3] x) => (seq(float[]) all) {
      none = SequenceEmpty()
      all = Loop("", "", none) <body = b (int64 i, bool go, seq(float[]) s) => (go, t) {
        t = SequenceInsert(s, x)
      }>
    }"""
    with pytest.raises(ml.InputError, match="limit of 50 tensors"):
        run(model(text), x=floats(3))
