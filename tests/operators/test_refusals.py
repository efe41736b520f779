"""What an operator cannot take is refused on purpose, with the cause."""

import numpy as np
import pytest

import manylane as ml
from tests.optimizer.helpers import built, evaluate

TEXT = np.array(["1", "one"], object)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def floats(*values):
    return np.array(values, np.float32)


AT_LOAD = [
    ("axis is 1.5, and must be an integer", "Softmax", [ones(2)], {"axis": 1.5}),
    ("must be a list, each an integer", "Transpose", [ones(2)], {"perm": ["0"]}),
    ("alpha is 'x', and must be a number", "Elu", [ones(2)], {"alpha": "x"}),
    ("does not fit 64 bits", "Elu", [ones(2)], {"alpha": 1 << 2000}),
    ("must be a graph", "If", [True], {"then_branch": 1, "else_branch": 2}),
    ("0 outputs", "Split", [ones(2)], {"outputs": 0}),
    (r"input 1 \(others\) is missing", "Concat", [ones(2), None, ones(2)], {"axis": 0}),
    ("of kind tensor, and must be a sequence", "SequenceLength", [ones(2)], {}),
    ("holds strings, and must hold integers or floats", "Relu", [TEXT], {}),
    ("holds float32, and must hold booleans or integers", "BitwiseNot", [ones(2)], {}),
    ("holds bool", "Neg", [True], {}),
    ("output_dtype is bool", "QuantizeLinear", [ones(2), 1.0], {"output_dtype": bool}),
    ("name a dimension twice", "MeanVarianceNormalization", [ones(2)], {"axes": [0, -1]}),
    ("no diagonal", "Einsum", [ones(1, 2)], {"equation": "ii->i"}),
    ("no spatial axes", "AffineGrid", [ones(1, 2, 3), [1]], {}),
    ("must be two numbers", "MaxRoiPool", [ones(1, 1, 2, 2), ones(1, 5)], {"pooled_shape": [1]}),
    ("past the limit", "DepthToSpace", [ones(1, 0, 0, 0)], {"blocksize": 1 << 40}),
]
CROPPING = {"coordinate_transformation_mode": "tf_crop_and_resize"}
AT_RUN = [
    ("is not a number of type float32", "Cast", [TEXT], {"to": np.float32}),
    ("there is no range", "Range", [floats(0), floats(np.inf), floats(1)], {}),
    ("the depth is nan", "OneHot", [floats(1), floats(np.nan), floats(0, 1)], {}),
    ("past the 2 that there are", "Compress", [ones(2), ones(3, dtype=bool)], {}),
    ("its rank must be 1", "Compress", [ones(2), ones(1, 2, dtype=bool)], {}),
    ("boxes has shape", "NonMaxSuppression", [ones(1, 2, 4), ones(1, 1, 3)], {}),
    ("roi must be 2 finite numbers", "Resize", [ones(2), ones(3), floats(2)], CROPPING),
    ("not finite", "RoiAlign", [ones(1, 1, 2, 2), ones(1, 4) * np.inf, np.array([0])], {}),
    ("no pixels", "RoiAlign", [ones(1, 1, 0, 2), floats(0, 0, 2, 2)[None], np.array([0])], {}),
]


@pytest.mark.parametrize(("cause", "op", "inputs", "attributes"), AT_LOAD)
def test_a_bad_layer(cause, op, inputs, attributes):
    with pytest.raises(ml.ModelError, match=cause):
        ml.GraphBuilder().add(op, *inputs, **attributes)


@pytest.mark.parametrize(("cause", "op", "inputs", "attributes"), AT_RUN)
def test_bad_data(cause, op, inputs, attributes):
    b, feed = ml.GraphBuilder(), {f"x{slot}": x for slot, x in enumerate(inputs)}
    tensors = [b.input(name, x.dtype, [None] * x.ndim) for name, x in feed.items()]
    for tensor in tensors:
        tensor.shape = None
    graph = built(b, b.add(op, *tensors, **attributes))
    with pytest.raises(ml.InputError, match=cause):
        evaluate(graph, feed)


def test_attributes_may_be_given_in_any_form_of_their_type():
    b = ml.GraphBuilder()
    y = b.add("Transpose", ones(1, 2, dtype=np.uint8), perm=np.array([1, 0]))
    assert evaluate(built(b, b.add("LeakyRelu", y, alpha=-1)), {})[0].tolist() == [[1], [1]]


def test_an_empty_optional_passes_through_identity():
    b = ml.GraphBuilder()
    nothing = b.add("Identity", b.add("Optional", dtype=np.float32))
    assert not evaluate(built(b, b.add("OptionalHasElement", nothing)), {})[0]
