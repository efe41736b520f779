"""The core operators: shape rules on symbols and on numbers agree with the meanings."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from manylane import ModelError
from manylane.graph import Tensor, dims
from manylane.operators import OPERATORS, compute, make_layer
from manylane.operators.movement.slicing import slice_spans
from tests.formats.helpers import model, run_onnxruntime

N, M = dims.symbol("x", 0), dims.symbol("x", 1)
LARGEST = 2**63 - 1
SIZES = st.integers(0, 6)
BOUNDS = st.integers(-8, 8) | st.sampled_from([LARGEST, -LARGEST - 1, 2**31 - 1])


def constants(values):
    return [None if value is None else Tensor.constant(np.asarray(value)) for value in values]


def shape_of(op, shape, *others, **attributes):
    x = Tensor("x", np.dtype(np.float32), shape)
    tensors = [each if isinstance(each, Tensor) else constants([each])[0] for each in others]
    return make_layer(op, [x, *tensors], attributes).output.shape


def apply(op, *values, **attributes):
    layer = make_layer(op, constants(values), attributes)
    result = compute(
        OPERATORS[op], [each and each.value for each in layer.inputs], layer.attributes
    )[0]
    assert (result.shape, result.dtype) == (layer.output.shape, layer.output.dtype)
    return result


def check_symbolically(op, x, *others, **attributes):
    """Runs the operator, and checks that the shape found on symbols predicts the result's."""
    result = apply(op, x, *others, **attributes)
    predicted = shape_of(op, (N, M)[: x.ndim], *others, **attributes)
    assert result.shape == tuple(dims.substitute(d, lambda s: x.shape[s.axis]) for d in predicted)
    return result


@settings(max_examples=300)
@given(SIZES, BOUNDS, BOUNDS, st.sampled_from([1, 2, 3, -1, -2, LARGEST, -LARGEST]))
def test_slice(size, start, end, step):
    x = np.arange(size, dtype=np.float32)
    result = check_symbolically("Slice", x, [start], [end], [0], [step])
    # Going backwards, ONNX clamps a start that is before the axis, and Python does not.
    np.testing.assert_array_equal(result, x[max(start, -size) : end : step])
    (span,) = slice_spans(*constants([x, [start], [end], [0], [step]]))
    assert [span.start + span.step * i for i in range(span.length)] == result.tolist()


@given(
    st.integers(3, 6),
    st.integers(-1, 2),
    st.integers(-1, 1),
    st.sampled_from(["constant", "edge", "reflect", "wrap"]),
)
def test_pad_crops_and_then_pads(size, before, after, mode):
    x = np.arange(1, size + 2, dtype=np.float32)
    proto = model(
        f'g (float[n] x) => (y) {{ y = Pad<mode="{mode}">(x, p) }}', 19, p=[before, after]
    )
    result = check_symbolically("Pad", x, [before, after], mode=mode)
    np.testing.assert_array_equal(result, run_onnxruntime(proto, x=x)[0])


@pytest.mark.parametrize(
    ("op", "others", "attributes"),
    [
        ("Reshape", [[0, -1, 2]], {}),
        ("Reshape", [[-1, 3]], {}),
        ("Flatten", [], {"axis": 2}),
        ("Unsqueeze", [[-1, 0]], {}),
        ("Transpose", [], {}),
        ("Tile", [[2, 3]], {}),
        ("Expand", [[2, 1, 1]], {}),
        ("Gather", [[[0, -1]]], {"axis": 1}),
        ("GatherND", [[[0], [1], [1]]], {}),
        ("Concat", [np.ones((3, 2), np.float32)], {"axis": -1}),
        ("ReduceMean", [[-1]], {"keepdims": 0}),
        ("ArgMax", [], {"axis": 1}),
        ("TopK", [[2]], {}),
    ],
)
def test_symbolic_shapes_predict_real_ones(op, others, attributes):
    check_symbolically(op, np.ones((3, 4), np.float32), *others, **attributes)


def test_common_shapes_stay_simple():
    assert shape_of("Reshape", (N, M, 384), [0, 0, 12, -1]) == (N, M, 12, 32)
    assert shape_of("Slice", (N, M), [0], [LARGEST], [1]) == (N, M)


def test_values_that_only_a_run_gives_leave_the_rank_and_the_other_axes():
    one = Tensor("one", np.dtype(np.int64), (1,))
    rows, columns = shape_of("Slice", (5, 7), one, one, [1])
    assert rows == 5
    assert dims.label(columns) is None
    assert len(shape_of("Reshape", (N, M), Tensor("three", np.dtype(np.int64), (3,)))) == 3


@pytest.mark.parametrize(
    ("op", "others", "attributes"),
    [
        ("Reshape", [[5, -1]], {}),
        ("Reshape", [[-1, -1]], {}),
        ("Reshape", [[-2, -3]], {}),
        ("Reshape", [[0, 0, 0]], {}),
        ("Reshape", [[2.0, 3.0]], {}),
        ("Squeeze", [[0]], {}),
        ("Unsqueeze", [[1, 1]], {}),
        ("Transpose", [], {"perm": (0, 0)}),
        ("Slice", [[0], [1], [0], [0]], {}),
        ("Slice", [[0, 0], [1, 1], [1, -1]], {}),
        ("Concat", [np.ones((2, 2), np.float32)], {"axis": 0}),
        ("Split", [[1]], {}),
        ("Pad", [[0, 0, 0]], {}),
        ("Pad", [[-2, 0, -1, 0]], {}),
        ("Pad", [[-2, 0, 1, 0]], {"mode": "edge"}),
        ("Tile", [[1, -1]], {}),
        ("Expand", [[4]], {}),
        ("Expand", [[-1, 1, 1]], {}),
        ("Gather", [[0]], {"axis": 2}),
        ("GatherElements", [np.zeros((1, 4), int)], {}),
        ("GatherND", [[0, 0, 0]], {}),
        ("ScatterND", [[[0]], np.ones(3, np.float32)], {}),
        ("Clip", [np.float32([0, 1])], {}),
        ("PRelu", [np.ones((2, 2, 3), np.float32)], {}),
        ("TopK", [[4]], {}),
        ("ReduceSum", [[2]], {}),
    ],
)
def test_arguments_that_do_not_fit_are_refused(op, others, attributes):
    with pytest.raises(ModelError, match=op):
        shape_of(op, (2, 3), *others, **attributes)


@pytest.mark.parametrize("op", ["Gather", "GatherElements", "GatherND"])
@pytest.mark.parametrize("index", [3, -4])
def test_a_bad_index_is_named_with_its_range(op, index):
    with pytest.raises(ModelError, match=rf"index {index} is out of range \[-3, 2\]"):
        apply(op, np.ones(3), [index])


def test_sizes_are_checked_in_bytes_before_computing():
    with pytest.raises(ModelError, match="past the limit"):
        compute(OPERATORS["ConstantOfShape"], [np.array([2**31])], {"value": np.ones(1)})


def test_symbolic_dimensions_can_be_rearranged():
    shape = np.array([N, M, 3], object)
    length = apply("Gather", shape, 1)
    pair = apply("Concat", apply("Unsqueeze", length, [0]), apply("Slice", shape, [0], [1]), axis=0)
    assert apply("Squeeze", apply("Reshape", pair, [1, 2]), [0]).tolist() == [M, N]


def test_integer_arithmetic_truncates():
    assert apply("Div", [7, -7, 7, LARGEST], [2, 2, 0, 1]).tolist() == [3, -3, 0, LARGEST]
    assert apply("Pow", [2, -1, 3], [-1, -3, 39]).tolist() == [0, -1, 3**39]
    assert apply("ReduceMean", [-1, -2], keepdims=0) == -1


def test_text_and_numbers_convert_both_ways():
    texts = np.array(["1.5", "-INF", "NaN", "100"], object)
    numbers = apply("Cast", texts, to=np.dtype(np.float32))
    np.testing.assert_array_equal(numbers, [1.5, -np.inf, np.nan, 100])
    assert apply("Cast", numbers, to=texts.dtype).tolist() == texts.tolist()
    assert apply("Cast", np.array([str(LARGEST)], object), to=np.dtype(np.int64)) == LARGEST


def test_random_operators_repeat_only_with_a_seed():
    def draw(**seed):
        return apply("RandomNormal", shape=(2000,), mean=3.0, scale=0.5, **seed)

    assert (draw(seed=1.0) == draw(seed=1.0)).all()
    assert (draw() != draw()).any()
    np.testing.assert_allclose([draw(seed=1.0).mean(), draw(seed=1.0).std()], [3, 0.5], atol=0.05)
    classes = apply("Multinomial", np.log([[0.25, 1e-30, 0.75]]), sample_size=2000, seed=1.0)
    np.testing.assert_allclose(np.bincount(classes[0]) / 2000, [0.25, 0, 0.75], atol=0.04)
    heads = apply("Bernoulli", np.full(2000, 0.2), seed=1.0)
    np.testing.assert_allclose(heads.mean(), 0.2, atol=0.04)
