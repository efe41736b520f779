"""Malformed ONNX nodes are refused for their cause, and never as the engine's own bug."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from manylane import InputError, ModelError
from manylane.formats import read_model
from manylane.optimizer import run_passes
from tests.formats.helpers import model, run
from tests.operators.oracle import Fed, codes, i32, i64, normal, one_node, quantized, tokens

ROWS, X = Fed(normal(3, 4)), tokens()
ML, MS = "ai.onnx.ml.", "com.microsoft."
SVM = {"rho": [0.0], "coefficients": [1.0], "support_vectors": [1.0] * 4}
PACKED = {"K": 32, "N": 6, "block_size": 32}
WEIGHTS = X, codes(np.uint8, 6, 1, 16), normal(6)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "cause"),
    [
        ("StringSplit", [Fed(np.array(["a"], object))], {"delimiter": b"\xff"}, "not UTF-8"),
        ("GroupNormalization", [X, normal(5), normal(5)], {"version": 18}, "num_groups is missing"),
        ("Attention", [Fed(codes(np.int32, 1, 1, 2, 2))] * 3, {"is_causal": 1}, "floating-point"),
        (MS + "MultiHeadAttention", [X, X, X, None, normal(2)], {"num_heads": 4}, "integers"),
        (MS + "MultiHeadAttention", [X], {"num_heads": 4}, "out of range|rank"),
        (MS + "MatMulNBits", [*WEIGHTS, codes(np.uint8, 5)], PACKED, "zero_points has 5"),
        (MS + "MatMulNBits", [*WEIGHTS, None, i32(*[1] * 32)], PACKED, "index 1 is out of range"),
        (MS + "GatherBlockQuantized", [WEIGHTS[1], i64(0), normal(6)], {}, "scales has shape"),
        (MS + "QLinearSigmoid", [*quantized(2), *quantized(2)], {}, "1 inputs more"),
        (MS + "QLinearConcat", [*quantized(2)[1:], ROWS], {"axis": 0}, "a scale and a zero point"),
        (ML + "Binarizer", [Fed(np.array(["a"], object))], {}, "must hold numbers"),
        (ML + "FeatureVectorizer", [ROWS], {"inputdimensions": [4, 4]}, "2 inputdimensions"),
        (ML + "LinearRegressor", [X], {"coefficients": [1.0] * 32}, "rank must be 1 or 2"),
        (ML + "SVMRegressor", [ROWS], SVM | {"n_supports": 2}, "1 coefficients"),
        (ML + "SVMRegressor", [ROWS], SVM | {"n_supports": 1, "kernel_params": [1.0]}, "params"),
    ],
)
def test_nodes(op, inputs, attributes, cause):
    with pytest.raises(ModelError, match=cause):
        run_passes(read_model(one_node(op, inputs, **attributes)[0]))


@pytest.mark.parametrize("indices", [[0, 6], [[0, 1], [2, 0]], [0.0, 1.0], 0])
def test_sparse_indices(indices):
    proto = model("g () => (float[2, 3] y) { y = Neg(w) }")
    parts = numpy_helper.from_array(normal(2), "w"), numpy_helper.from_array(np.array(indices))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 3]))
    with pytest.raises(ModelError, match="indices do not match"):
        read_model(proto)


def test_an_offset_that_is_no_number():
    proto = model("g () => (float[2] y) { y = Neg(w) }", w=normal(2))
    proto.graph.initializer[0].data_location = onnx.TensorProto.EXTERNAL
    proto.graph.initializer[0].external_data.add(key="offset", value="far")
    with pytest.raises(ModelError, match="offset 'far'"):
        read_model(proto)


def test_attributes_that_refer_to_arguments():
    text = """g (float[2] x) => (float[] y) { y = local.f <m = 3> (x) }
    <domain: "local", opset_import: ["" : 10]> f <m> (x) => (y) {
      y = Resize <mode: string = @m> (x, x) }"""
    with pytest.raises(ModelError, match="mode has the wrong type"):
        read_model(model(text, 10))
    nested = text.replace("Resize", "local.h") + '<domain: "local"> h <mode> (x, s) => (x) {}'
    with pytest.raises(ModelError, match="not UTF-8"):
        read_model(model(nested, 10).SerializeToString().replace(b"mode", b"mod\xff"))


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("s = SequenceEmpty() y = ConcatFromSequence <axis = 0> (s)", "is empty"),
        ("s = SequenceConstruct(x) y = SequenceAt(s, x)", "must be one value"),
        ("s = SplitToSequence <axis = 1> (x) y = SequenceLength(s)", "axis 1 is out of range"),
        ('y = Loop(x, "", x) <body = b (i, go, s) => (go, s) {}>', "trip count must be one value"),
    ],
)
def test_values_that_only_a_run_shows(nodes, cause):
    with pytest.raises(InputError, match=cause):
        run(model(f"g (int64[N] x) => (y) {{ {nodes} }}"), x=i64(0, 0))
