import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from manylane import ModelError, UnsupportedError
from manylane.formats import read_model
from manylane.formats.onnx import survey
from tests import zoo
from tests.formats.helpers import assert_agrees, floats, model, run

FUNCTION = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'


def identity_of(tensor):
    proto = model("g () => (y) { y = Identity(w) }")
    proto.graph.initializer.append(tensor)
    return proto


def constant_of(proto):
    return read_model(proto).layers[0].operand(0).value


@pytest.mark.parametrize("count", [0, 7, 140_001])
@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("code", sorted(set(TensorProto.DataType.values()) - {0, 8}))
def test_every_element_type_in_both_encodings(code, raw, count):
    dtype = helper.tensor_dtype_to_np_dtype(code)
    values = np.resize([1, -1, 2, 4, -2, 1, 3], count).astype(np.int8).astype(dtype)
    listed = not raw and (count < 100 or code == TensorProto.FLOAT)
    tensor = helper.make_tensor("w", code, [count], values) if listed else None
    got = constant_of(identity_of(tensor or numpy_helper.from_array(values, "w")))
    assert got.dtype == dtype
    np.testing.assert_array_equal(got.astype(complex), values.astype(complex))


def test_large_weights_are_views_of_the_bytes_wherever_they_are():
    weights = floats(20_000)
    proto = model("g () => (y) { c = Constant<value_float=0.0>() y = Add(w, c) }", w=weights)
    proto.graph.node[0].attribute[0].CopyFrom(
        helper.make_attribute("value", numpy_helper.from_array(weights))
    )
    data = proto.SerializeToString()
    for tensor in read_model(data).layers[0].operands:
        np.testing.assert_array_equal(tensor.value, weights)
        assert np.shares_memory(tensor.value, np.frombuffer(data, np.uint8))


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers(indices):
    proto = model("g () => (y) { y = Identity(w) }")
    parts = (
        numpy_helper.from_array(np.float32([7, 8]), "w"),
        numpy_helper.from_array(np.int64(indices)),
    )
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 3]))
    assert constant_of(proto).tolist() == [[0, 7, 0], [0, 0, 8]]


def test_sparse_tensors_share_one_limit(monkeypatch):
    monkeypatch.setattr("manylane.formats.onnx.values.MAX_TENSOR_BYTES", 1000)
    proto = model("g () => (y) { y = Add(v, w) }")
    for name in "vw":
        parts = numpy_helper.from_array(floats(1), name), numpy_helper.from_array(np.int64([0]))
        proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [200]))
    with pytest.raises(ModelError, match="limit of 1,000 bytes"):
        read_model(proto)


def test_inputs_outputs_and_metadata():
    text = """g (bfloat16[n, n, ?, 0, 3] x, float[2] w) => (bfloat16[9] x, w, y, y, int64[a, b] z) {
      y = Neg(w) z = NonZero(w) }"""
    proto = model(text, w=floats(2))
    helper.set_model_props(proto, {"labels": "café"})
    graph = read_model(proto)
    (x,) = graph.inputs
    assert (x.dtype, x.info.shape) == (ml_dtypes.bfloat16, ("n", "n", None, None, 3))
    assert x.shape[0] != x.shape[1], "a shared name proves nothing"
    assert [each.name for each in graph.outputs] == ["x", "w", "y", "y", "z"]
    assert graph.outputs[0].shape == x.shape
    assert graph.output_infos[-1].shape == (1, "b")
    assert graph.metadata == {"labels": "café".encode()}
    assert "parse" in graph.profiler.phases


def test_ten_thousand_nodes_in_reverse_order():
    nodes = " ".join(f"t{i + 1} = Neg(t{i})" for i in reversed(range(10_000)))
    graph = read_model(model(f"g (float[2] t0) => (t10000) {{ {nodes} }}"))
    assert [layer.output.name for layer in graph.layers] == [f"t{i + 1}" for i in range(10_000)]


def test_functions_nest_and_take_attributes():
    text = f"""
    g (float[5] x) => (float[] y) {{ a = local.Outer<slope=0.5>(x) y = local.Leaky(a) }}
    {FUNCTION} Outer <slope> (p) => (q) {{ a = local.Leaky<alpha: float = @slope>(p) q = Sub(a, p) }}
    {FUNCTION} Leaky <alpha: float = 0.25> (p) => (q) {{ a = Neg(p) q = LeakyRelu<alpha: float = @alpha>(a) }}
    """  # noqa: E501
    assert_agrees(model(text), x=floats(5))


def test_everything_unsupported_is_listed_at_once():
    text = f"""
    g (float[2] x, bool p) => (y) {{
      a = acme.Warp(x)  b = Fold(a)  c = Relu<leak=1>(b)  d = Pad<mode="mirror">(c, x)
      e = Conv<channels_last=1>(d, d)  f = local.Call(e)
      y = If(p) <then_branch = t () => (u) {{ u = Deep(f) }}, else_branch = e () => (f) {{}}>
    }}
    {FUNCTION} Call (p) => (q) {{ q = Inner(p) }}
    {FUNCTION} Unused (p) => (q) {{ q = Never(p) }}"""
    with pytest.raises(UnsupportedError) as caught:
        read_model(model(text))
    for name in ("acme.Warp", "Fold", "leak", "mirror", "channels_last", "Deep", "Inner"):
        assert name in str(caught.value)
    assert "Never" not in str(caught.value)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Add(x, z) z = Neg(y)", "cycle"),
        ("y = Neg(y)", "cycle"),
        ("y = Neg(z)", "'z' is used, and nothing defines it"),
        ("y = Neg(x) y = Abs(x)", "defined twice"),
        ("y = Flatten<axis=1.5>(x)", "wrong type"),
        ("y = Concat(x, x)", "axis is missing"),
        ("y = Add(x)", "takes 2"),
        ("y, z = Neg(x)", "2 outputs"),
        ("s = SequenceConstruct(x) y = Neg(s)", "kind sequence"),
        ("y = SequenceLength(x)", "kind tensor"),
        ("i = Shape(x) y = Add(x, i)", "different element types"),
        ("s = Constant<value_ints=[65536, 65536]>() y = ConstantOfShape(s)", "limit"),
    ],
)
def test_malformed_graphs(nodes, message):
    with pytest.raises(ModelError, match=message):
        read_model(model(f"g (float[2] x) => (y) {{ {nodes} }}"))


def calling(levels, calls):
    """A model whose every function calls the next one `calls` times."""
    text = "g (float[2] x) => (y) { y = local.F0(x) }"
    for level in range(levels):
        body = " ".join(f"t{i + 1} = local.F{level + 1}(t{i})" for i in range(calls))
        text += f"{FUNCTION} F{level} (t0) => (t{calls}) {{ {body} }}"
    return model(text + f"{FUNCTION} F{levels} (p) => (q) {{ q = Neg(p) }}")


def test_limits_on_functions():
    np.testing.assert_array_equal(run(calling(20, 1), x=floats(2))[0], -floats(2))
    with pytest.raises(ModelError, match="limit of 32 levels"):
        read_model(calling(40, 1))
    with pytest.raises(ModelError, match="limit of 200,000 layers"):
        read_model(calling(30, 3))
    circular = calling(2, 1)
    circular.functions[1].node[0].op_type = "F0"
    with pytest.raises(ModelError, match="calls itself"):
        read_model(circular)


def test_limit_on_nested_subgraphs(monkeypatch):
    monkeypatch.setattr(survey, "MAX_NESTING", 2)
    nodes = "y0 = Neg(x)"
    for level in range(3):
        branches = f"then_branch = t () => (y{level}) {{ {nodes} }}, else_branch = e () => (x) {{}}"
        nodes = f"y{level + 1} = If(p) <{branches}>"
    with pytest.raises(ModelError, match="limit of 2 levels"):
        read_model(model(f"g (bool p, float[2] x) => (y3) {{ {nodes} }}"))


@pytest.mark.parametrize("name", ["silero_vad_f32.onnx", "squeezenet_f16.onnx"])
def test_real_weights_are_what_onnx_reads(name):
    stored = {}
    graphs = [onnx.load(zoo.path(name)).graph]
    for graph in graphs:
        stored |= {each.name: each for each in graph.initializer}
        for node in graph.node:
            graphs += [each.g for each in node.attribute if each.HasField("g")]
            if node.op_type == "Constant":
                stored[node.output[0]] = node.attribute[0].t
    layers = [layer for graph in read_model(zoo.path(name)).walk() for layer in graph.layers]
    weights = [each for layer in layers for each in layer.operands if each.name in stored]
    assert len(weights) > 20
    for each in weights:
        np.testing.assert_array_equal(
            each.value, numpy_helper.to_array(stored[each.name]), strict=True
        )
