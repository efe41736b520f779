"""Models of one structure share a compilation, and each is what it would be if compiled alone."""

import gc
import tracemalloc
from unittest import mock

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import manylane as ml
from manylane import templates
from manylane.executable.codec import encode
from manylane.optimizer import driver
from manylane.vm import Program
from tests.networks.helpers import bits, model, noise
from tests.runtime.helpers import Recorder
from tests.tflite.writer import Net, Op, Value, const, fed, options, write


def two_layers(draw, outputs=3):
    text = """g (float[n, 16] x) => (float[n, m] y) {
        h = Gemm <transB = 1> (x, w, b)  r = Relu(h)  y = Gemm <alpha = 0.5> (r, v, c) }"""
    return model(text, w=draw(24, 16), b=draw(24), v=draw(24, outputs), c=draw(outputs))


def one_output(draw):
    return two_layers(draw, outputs=1)


def twins(draw):
    """Equal weights make one layer of two."""
    text = """g (float[n, 16] x) => (float[n, 4] y) {
        a = MatMul(x, w)  b = MatMul(x, v)  c = Tanh(a)  y = Mul(c, b) }"""
    return model(text, w=draw(16, 4), v=draw(16, 4))


def convolution(draw):
    """Scales fold only if finite, and Winograd has less room beside weights that float16 holds."""
    text = """g (float[n, 16] x) => (float[n, 16, 8, 8] y) {
        u = Unsqueeze(x, axes)  i = Mul(u, image)  c = Conv <pads = [1, 1, 1, 1]> (i, w)
        v = Abs(variance)  m = BatchNormalization(c, scale, shift, mean, v)  y = Div(m, by) }"""
    channels = {name: draw(16) for name in ("scale", "shift", "mean", "variance")}
    others = {"image": draw(8, 8), "w": draw(16, 16, 3, 3), "by": draw(16, 1, 1)}
    return model(text, axes=[2, 3], **channels, **others)


def jumping(draw):
    """What comes before a jump is rewritten only if its weights look trained."""
    text = """g (float[n, 16] x) => (float[n, 8] y) {
        p = MatMul(x, w)  q = Div(p, by)  y = Floor(q) }"""
    return model(text, w=draw(16, 8), by=draw(8))


def small_constants(draw):
    """These are carried among the instructions' words."""
    text = """g (float[n, 16] x) => (float[n, 16] y) {
        s = Sub(x, mean)  l = LayerNormalization(s, gain, shift)  y = PRelu(l, slope) }"""
    return model(text, **{name: draw(16) for name in ("mean", "gain", "shift", "slope")})


def scalars(draw):
    text = """g (float[n, 16] x) => (float[n, 16] y) {
        a = Mul(x, factor)  b = Clip(a, low, high)  y = Pow(b, power) }"""
    return model(text, **{name: draw() for name in ("factor", "low", "high", "power")})


def rescaled(draw):
    text = """g (float[n, 16] x) => (float[n, 1] y) {
        p = MatMul(x, w)  q = Add(p, b)  s = Sigmoid(q)  m = Mul(s, spread)  y = Add(m, mean) }"""
    return model(text, w=draw(16, 1), b=draw(1), spread=draw(), mean=draw())


def shapes(draw):
    text = """g (float[n, 16] x) => (float[a, b] y) {
        wide = Cast <to = 7> (target)  r = Reshape(x, wide)  y = Gather <axis = 1> (r, picks) }"""
    width = 4 if draw() > 0 else 8
    return model(text, target=np.int32([-1, width]), picks=np.int32(draw(12) > 0))


def recurrent(draw):
    text = """g (float[n, 16] x) => (float[n, 1, 1, 5] y) {
        u = Unsqueeze(x, axes)  y = GRU <hidden_size = 5, linear_before_reset = 1> (u, w, r, b) }"""
    return model(text, axes=[1], w=draw(1, 15, 16), r=draw(1, 15, 5), b=draw(1, 30))


def looping(draw):
    """With weights in a subgraph's Constant, and in a layer that NumPy runs."""
    text = """g (float[n, 16] x) => (float[n, 16] y) {
        z = Loop (trips, , x) <body = b (int64 i, bool go, float[n, 16] s) => (bool on, t) {
            on = Identity(go)  w = Constant <value = float {0}> ()  t = MatMul(s, w) }>
        y = Einsum <equation = "ab,bb->ab"> (z, v) }"""
    proto = onnx.load_from_string(model(text, trips=2, v=draw(16, 16)))
    constant = proto.graph.node[0].attribute[0].g.node[1].attribute[0]
    constant.t.CopyFrom(onnx.numpy_helper.from_array(draw(16, 16)))
    return proto.SerializeToString()


def quantized(draw):
    text = """g (float[n, 16] x) => (float[n, 8] y) {
        q, scale, zero = DynamicQuantizeLinear(x)  s = Mul(scale, scales)
        i = MatMulInteger(q, w, zero, zeros)  f = Cast <to = 1> (i)  y = Mul(f, s) }"""
    w, zeros = (np.nan_to_num(draw(*at)).clip(-2, 2) * 60 for at in [(16, 8), (8,)])
    return model(text, w=w.astype(np.int8), zeros=zeros.astype(np.int8), scales=draw(8))


def classical(*nodes):
    ports = [helper.make_tensor_value_info(x, TensorProto.FLOAT, ["n", 16]) for x in "xy"]
    graph = helper.make_graph(nodes, "g", ports[:1], ports[1:])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", 3)]
    return helper.make_model(graph, opset_imports=opsets).SerializeToString()


def ml_node(op, x, y, **attributes):
    lists = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in attributes.items()}
    return helper.make_node(op, [x], [y], domain="ai.onnx.ml", **lists)


def regression(draw):
    return classical(
        ml_node("Scaler", "x", "s", offset=draw(16), scale=draw(16)),
        ml_node("LinearRegressor", "s", "y", coefficients=draw(16), intercepts=draw(1)),
    )


def forest(draw, trees=150):
    stumps = np.arange(trees)
    nodes = {
        "treeids": stumps.repeat(3),
        "nodeids": np.tile([0, 1, 2], trees),
        "modes": ["BRANCH_LT", "LEAF", "LEAF"] * trees,
        "featureids": stumps.repeat(3) % 16,
        "truenodeids": np.tile([1, 0, 0], trees),
        "falsenodeids": np.tile([2, 0, 0], trees),
        "values": draw(3 * trees),
    }
    leaves = {
        "treeids": stumps.repeat(2),
        "nodeids": np.tile([1, 2], trees),
        "ids": np.tile([0, 1], trees),
        "weights": draw(2 * trees),
    }
    tables = {f"nodes_{k}": v for k, v in nodes.items()}
    tables |= {f"target_{k}": v for k, v in leaves.items()}
    op = "TreeEnsembleRegressor"
    return classical(ml_node(op, "x", "y", n_targets=2, base_values=draw(2), **tables))


def tflite(draw):
    inputs = [fed(X), const(draw(5, 16)), const(draw(5))]
    return write(Net([Op("FULLY_CONNECTED", inputs, [Value()], options("FullyConnected"))]))


SHARING = [two_layers, one_output, twins, convolution, jumping, small_constants, recurrent]
SHARING += [rescaled, looping, quantized, regression, forest, tflite]
X = noise(2, 16)


def trained(seed):
    random = np.random.default_rng(seed)
    return lambda *shape: np.asarray(random.standard_normal(shape), np.float32)


def awkward(seed):
    """Weights on which a compiler's decisions turn."""
    random, usual = np.random.default_rng(seed), trained(seed)

    def with_one(x, value):
        x.flat[random.integers(x.size)] = value
        return x

    kinds = [
        np.zeros_like,
        np.ones_like,
        np.rint,
        lambda x: -np.zeros_like(x),
        lambda x: np.full_like(x, 2),
        lambda x: noise(*x.shape),
        lambda x: x.astype(np.float16),
        lambda x: x.astype(ml_dtypes.bfloat16),
        lambda x: with_one(x, np.nan),
        lambda x: with_one(x, np.inf),
        lambda x: with_one(x, 0),
    ]
    kind, share = random.choice(kinds), random.choice([0, 0.3, 1])

    def draw(*shape):
        x = usual(*shape)
        return np.asarray(kind(x) if random.random() < share else x, np.float32)

    return draw


@pytest.fixture
def compiles():
    with mock.patch.object(driver, "run_passes", wraps=driver.run_passes) as spy:
        yield spy


@pytest.fixture
def runtime():
    with ml.Runtime(threads=1) as runtime:
        yield runtime


def outcome(runtime, source, **keywords):
    """The executable to the last byte, and its answer."""
    with mock.patch.object(Program, "__init__", autospec=True, side_effect=Program.__init__) as spy:
        network = runtime.load_blocking(source, **keywords)
    text, pieces = encode(spy.call_args.args[1])
    answer = bits(network.run(X).values())
    network.unload_blocking()
    return text, [*map(bytes, pieces)], answer


def alone(source, **keywords):
    with ml.Runtime(threads=1) as runtime:
        return outcome(runtime, source, **keywords)


def prime(runtime, make, **keywords):
    for seed in (100, 101):
        runtime.load_blocking(make(trained(seed)), **keywords).unload_blocking()


@pytest.mark.parametrize("make", SHARING)
def test_further_models_of_a_structure_are_not_compiled(runtime, compiles, make):
    prime(runtime, make)
    compiles.reset_mock()
    shared = outcome(runtime, source := make(trained(0)))
    assert not compiles.called
    assert shared == alone(source)


@pytest.mark.parametrize("make", [*SHARING, scalars, shapes])
def test_any_weights_give_what_they_give_alone(runtime, make):
    for seed in range(40):
        source = make(awkward(seed))
        assert outcome(runtime, source) == alone(source), seed


@pytest.mark.parametrize(
    "keywords",
    [{"backends": ["reference"]}, {"precision": "bfloat16"}, {"input_shapes": {"x": (2, 16)}}],
)
def test_other_options_have_templates_of_their_own(runtime, compiles, keywords):
    prime(runtime, two_layers)
    prime(runtime, two_layers, **keywords)
    assert compiles.call_count == 4
    shared = outcome(runtime, source := two_layers(trained(0)), **keywords)
    assert compiles.call_count == 4
    assert shared == alone(source, **keywords)


def large(draw):
    """Past the size from which weights and indices are left in the file as it is parsed."""
    text = """g (float[n, 16] x) => (float[n, 3000] y) {
        p = MatMul(x, w)  y = Gather <axis = 1> (p, picks) }"""
    return model(text, w=draw(16, 4000), picks=np.abs(draw(3000) * 100).astype(np.int64))


def test_large_indices_are_not_taken_from_another_model(runtime):
    for seed in range(5):
        source = large(trained(seed))
        assert outcome(runtime, source) == alone(source)


def test_weights_in_external_files(runtime, compiles, tmp_path):
    def saved(draw):
        path = tmp_path / f"{len([*tmp_path.iterdir()])}.onnx"
        proto, location = onnx.load_from_string(convolution(draw)), f"{path.stem}.bin"
        onnx.save(proto, path, save_as_external_data=True, location=location, size_threshold=0)
        return path

    prime(runtime, saved)
    shared = outcome(runtime, path := saved(trained(0)))
    assert compiles.call_count == 2
    assert shared == alone(path)
    path.with_suffix(".bin").write_bytes(b"short")
    with pytest.raises(ml.ModelError, match="cut short"):
        runtime.load_blocking(path)


def test_weights_that_a_function_takes_as_attributes(runtime):
    """The importer copies such an attribute."""

    def make(draw):
        proto = onnx.load_from_string(classical(ml_node("Scaler", "x", "y", scale=draw(16))))
        inner = helper.make_node("Constant", [], ["c"])
        inner.attribute.add(name="value_floats", ref_attr_name="scale", type="FLOATS")
        body = [inner, helper.make_node("ReduceSum", ["c"], ["s"])]
        body.append(helper.make_node("Add", ["x", "s"], ["y"]))
        function = "ai.onnx.ml", "Scaler", ["x"], ["y"], body, proto.opset_import, ["scale"]
        proto.functions.append(helper.make_function(*function))
        return proto.SerializeToString()

    prime(runtime, make)
    assert outcome(runtime, source := make(trained(0))) == alone(source)


def test_a_damaged_model_of_a_known_structure_is_refused(runtime):
    prime(runtime, two_layers)
    proto = onnx.load_from_string(two_layers(trained(0)))
    proto.graph.initializer[0].raw_data = bytes(5)
    with pytest.raises(ml.ModelError, match="tensor 'w'"):
        runtime.load_blocking(proto)


def test_a_load_that_is_refused_is_refused_each_time(runtime):
    for seed in range(3):
        with pytest.raises(ml.UsageError, match="only TFLite"):
            runtime.load_blocking(two_layers(trained(seed)), signature="serve")


def test_a_tflite_file_whose_weights_are_also_its_names(runtime):
    """The weights' buffer is stretched over all that follows it, such as the output's name."""

    def make(name):
        net = Net([Op("ADD", [fed(X), const(noise(16))], [Value(fields={"name": name})])])
        data = bytearray(write(net))
        start = data.index(noise(16).tobytes())
        assert start < data.index(name.encode())
        data[start - 4 : start] = (len(data) - start).to_bytes(4, "little")
        return bytes(data)

    for name in ("ash", "elm", "oak"):
        assert runtime.load_blocking(make(name)).outputs[0].name == name


def test_each_model_has_its_own_name_and_metadata(compiles):
    log = Recorder()
    with ml.Runtime(threads=1, logger=log) as runtime:
        for seed, customer in enumerate(["ash", "birch", "cedar"]):
            proto = onnx.load_from_string(two_layers(trained(seed)))
            proto.graph.name = proto.doc_string = proto.producer_name = customer
            helper.set_model_props(proto, {"owner": customer})
            network = runtime.load_blocking(proto, network_details=True)
        assert (network.name, network.metadata) == ("cedar", {"owner": b"cedar"})
    assert compiles.call_count == 2
    last = str([log.named(name)[-1] for name in ("network.loaded", "network.details")])
    assert "cedar" in last
    assert "birch" not in last


def held_by(action):
    gc.collect()
    tracemalloc.start()
    try:
        action()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_a_template_holds_no_weights(runtime, compiles):
    prime(runtime, two_layers)
    wide = lambda draw: two_layers(draw, outputs=50_000)  # noqa: E731
    assert held_by(lambda: (prime(runtime, wide), compiles.reset_mock())) < 50_000 * 4
    runtime.load_blocking(wide(trained(0)))
    assert not compiles.called


def test_the_least_recently_used_templates_make_room(runtime, compiles, monkeypatch):
    monkeypatch.setattr(templates, "MAX_TEMPLATE_BYTES", 600_000)
    for outputs in range(2, 22):
        prime(runtime, lambda draw, outputs=outputs: two_layers(draw, outputs))
    for outputs, count in [(21, 40), (2, 41)]:
        runtime.load_blocking(two_layers(trained(0), outputs))
        assert compiles.call_count == count
