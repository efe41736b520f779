import numpy as np
import pytest
from onnx import parser

import manylane as ml
from manylane.operators import OPERATORS


@pytest.fixture
def b():
    return ml.GraphBuilder()


@pytest.fixture(scope="module")
def load():
    with ml.Runtime() as runtime:
        yield lambda source: runtime.load_blocking(source, backends=["reference"])


@pytest.fixture(autouse=True)
def _forget_custom_operators():
    yield
    for name in [name for name in OPERATORS if name.startswith("org.example.")]:
        del OPERATORS[name]


def test_a_built_graph_loads_again_and_again_and_owns_its_constants(b, load):
    matrix = np.eye(4, dtype=np.float32)
    x = b.input("x", "float32", ("batch", 4))
    left, right = b.add("Split", b.add("MatMul", x, matrix), axis=1, outputs=2)
    assert left.info.shape == ("batch", 2)
    graph = b.build({"left": left, "double": b.add("Mul", right, 2)})
    matrix[:] = 0
    for _ in range(2):
        outputs = load(graph).run(np.float32([[1, 2, 3, 4]]))
        assert {name: y.tolist() for name, y in outputs.items()} == {
            "left": [[1, 2]],
            "double": [[6, 8]],
        }


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.uint8])
def test_python_numbers_take_the_type_beside_them(b, dtype):
    assert b.add("Add", 1, b.input("x", dtype, (2,))).dtype == dtype


MISTAKES = {
    "operator Rulu": (ml.UnsupportedError, lambda b, x: b.add("Rulu", x)),
    "attribute slope": (ml.UnsupportedError, lambda b, x: b.add("Relu", x, slope=1)),
    "do not broadcast": (ml.ModelError, lambda b, x: b.add("Add", x, [1, 2])),
    "different element types": (ml.ModelError, lambda b, x: b.add("Add", x, 0.5)),
    "out of bounds": (ml.ModelError, lambda b, x: b.add("Add", x, 300)),
    "axis is missing": (ml.ModelError, lambda b, x: b.add("Concat", x, x)),
    "2 outputs": (ml.ModelError, lambda b, x: b.add("Relu", x, outputs=2)),
    "outputs is": (ml.UsageError, lambda b, x: b.add("Relu", x, outputs="y")),
    "not an element type": (ml.ModelError, lambda b, x: b.add("Cast", x, to="real")),
    "numbers or strings": (ml.ModelError, lambda b, x: b.constant({})),
    "negative": (ml.ModelError, lambda b, x: b.input("z", np.float32, (-1,))),
    "not a size": (ml.ModelError, lambda b, x: b.input("z", np.float32, (1.5,))),
    "an input needs a name": (ml.UsageError, lambda b, x: b.input("x", np.float32, ())),
    "an output needs a name": (ml.UsageError, lambda b, x: b.build({"x": x})),
    "outputs by name": (ml.UsageError, lambda b, x: b.build([x])),
    "not a tensor of this builder": (ml.UsageError, lambda b, x: ml.GraphBuilder().add("Abs", x)),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_mistakes_are_reported_at_once(b, cause):
    error, mistake = MISTAKES[cause]
    with pytest.raises(error, match=cause):
        mistake(b, b.input("x", np.int8, (3,)))


def test_a_custom_operator_in_an_onnx_file(load):
    model = parser.parse_model(
        """<ir_version: 9, opset_import: ["" : 20, "org.example" : 1]>
        scale (float[n] x) => (float[n] y) { y = org.example.Scale<factor = 3.0>(x) }"""
    )
    with pytest.raises(ml.UnsupportedError, match=r"org\.example\.Scale"):
        load(model)

    @ml.custom_operator("org.example.Scale")
    def scale(x, *, factor=1.0):
        return x * factor

    assert load(model).run(np.float32([1, 2]))["y"].tolist() == [3, 6]


def test_a_custom_operator_with_its_own_shapes_and_types(b, load):
    def shapes(x, *, above):
        return [(None,), x[:-1]]

    @ml.custom_operator("org.example.Large", shape=shapes, dtype=[np.float16, np.int64])
    def large(x, *, above):
        return x[x > above], (x > above).sum(-1)

    x = b.input("x", np.float16, ("n", 2))
    values, counts = b.add("org.example.Large", x, above=1, outputs=2)
    network = load(b.build({"values": b.add("Neg", values), "counts": counts}))
    assert [info.shape for info in network.outputs] == [(None,), ("n",)]
    outputs = network.run(np.float16([[0, 2], [3, 4]]))
    assert [y.tolist() for y in outputs.values()] == [[-2, -3, -4], [1, 2]]


def _overwrite(x):
    x += 1
    return x


def _give_up(x):
    raise RuntimeError("no luck")


MISBEHAVIOUR = {
    r"float32\[1\], and declared float32\[2\]": lambda x: x[:1],
    r"float64\[2\], and declared float32\[2\]": lambda x: x.astype(np.float64),
    "gave 2 outputs": lambda x: (x, x),
    "read-only": _overwrite,
    "no luck": _give_up,
}


@pytest.mark.parametrize("cause", MISBEHAVIOUR)
def test_a_custom_operator_is_held_to_what_it_declares(b, load, cause):
    ml.custom_operator("org.example.Odd")(MISBEHAVIOUR[cause])
    network = load(b.build({"y": b.add("org.example.Odd", b.input("x", np.float32, (2,)))}))
    with pytest.raises(ml.InputError, match=cause):
        network.run(np.float32([1, 2]))


@pytest.mark.parametrize("name", ["Relu", "Mine", "ai.onnx.ml.Mine", "tflite.Rfft2d", None])
def test_a_custom_operator_needs_a_domain_of_its_own(name):
    with pytest.raises(ml.UsageError):
        ml.custom_operator(name)
