"""What the tests of the zoo's TFLite and ONNX models share."""

import json

import numpy as np
import onnx
from PIL import Image

import manylane as ml
from tests import zoo


def names(extension):
    manifest = zoo.FOLDER / "manifest.json"
    listed = json.loads(manifest.read_text()) if manifest.exists() else []
    return [name for name in listed if name.endswith(extension)]


def run(source, *feeds):
    """The outputs for each feed, as lists."""
    with ml.Runtime(threads=1) as runtime:
        net = runtime.load_blocking(source)
        return [list(net.run(feed).values()) for feed in feeds]


def assert_close(ours, theirs, name=""):
    """Floats agree to 1e-3 of the largest, and anything else exactly."""
    if isinstance(theirs, list):  # of maps from class to probability
        assert [list(row) for row in ours] == [list(row) for row in theirs]
        ours, theirs = (np.array([list(row.values()) for row in rows]) for rows in (ours, theirs))
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), name
    if theirs.dtype.kind == "f":
        bound = 1e-3 * float(np.abs(theirs).max())
        assert np.abs(ours.astype(np.float64) - theirs).max() <= bound, name
    else:
        np.testing.assert_array_equal(ours, theirs, name)


def assert_within_a_step(ours, theirs, name):
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), name
    assert np.abs(ours.astype(np.int32) - theirs).max() <= 1, name


def given(file):
    """The path of one of the zoo's labelled inputs."""
    zoo.catalogue()
    return zoo.FOLDER / "inputs" / file


def picture(file, size, mode="RGB"):
    return np.asarray(Image.open(given(file)).convert(mode).resize((size, size)))


def imagenet_label(scores):
    """Of 1,000 classes, or of 1,001 that start with the background."""
    labels = given("imagenet_labels.txt").read_text().splitlines()
    return labels[-scores.size :][scores.argmax()]


PHOTOGRAPHS = {"parrot.jpg": "macaw", "hot_dog.jpg": "hotdog", "cat.bmp": "cat"}
"""A word of each photograph's ImageNet label."""


def onnx_oracle(source, *feeds):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    # Without this, its integer products saturate on x86 processors that lack VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(source, options)
    return [session.run(None, feed) for feed in feeds]


SENSITIVE = "DynamicQuantizeLinear DynamicQuantizeLSTM Floor Round Sin Cos Atan Greater Less Div"


def layer_boundaries(graph):
    """Where a last bit becomes a step: after a fixed quantization, or before what magnifies it."""
    computed = {name for node in graph.node if node.op_type != "Constant" for name in node.output}
    weights = {initializer.name for initializer in graph.initializer}
    fixed = [n for n in graph.node if n.op_type == "QuantizeLinear" and n.input[0] not in weights]
    others = [x for n in graph.node if n.op_type in SENSITIVE.split() for x in n.input[:2]]
    return [*(node.output[0] for node in fixed), *(x for x in others if x in computed)]


def assert_layers_agree(path, feed):
    """Each layer reads ONNX Runtime's own tensors, so that differences do not add up."""
    model = onnx.load(path)
    graph, boundaries = model.graph, dict.fromkeys(layer_boundaries(model.graph))
    assert len(boundaries) > 20
    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, boundaries))
    names = [output.name for output in graph.output]
    expected = dict(zip(names, *onnx_oracle(model.SerializeToString(), feed), strict=True))
    for boundary in boundaries:
        value = feed[f"{boundary} given"] = expected[boundary]
        code = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        graph.input.append(
            onnx.helper.make_tensor_value_info(f"{boundary} given", code, value.shape)
        )
    for node in graph.node:
        node.input[:] = [f"{each} given" if each in boundaries else each for each in node.input]
    for output, ours in zip(names, *run(model, feed), strict=True):
        check = assert_within_a_step if ours.itemsize == 1 else assert_close
        check(ours, expected[output], output)
