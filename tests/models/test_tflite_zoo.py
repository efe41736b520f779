"""The zoo's TFLite models against LiteRT's reference kernels, and against their labels."""

import copy

import numpy as np
import pytest
from PIL import Image

from tests import zoo
from tests.models import checks
from tests.tflite import engines
from tests.tflite.writer import pack, unpack

MODELS = checks.names(".tflite")
QUANTIZED = [name for name in MODELS if "int8" in name or "dynq" in name]


@pytest.mark.parametrize("name", [name for name in MODELS if "int8" not in name])
def test_float_outputs(name):
    feed = zoo.feed(name)
    (actual,) = checks.run(zoo.path(name), feed)
    expected = engines.litert(zoo.path(name).read_bytes(), list(feed.values()))
    for ours, theirs in zip(actual, expected, strict=True):
        checks.assert_close(ours, theirs)


def acceptable_to_litert(model):
    """One old file gives its biases the quantized axis of their filters, which LiteRT refuses."""
    for tensor in model.subgraphs[0].tensors:
        if tensor.quantization and tensor.shape is not None and len(tensor.shape) == 1:
            tensor.quantization.quantizedDimension = 0
    return pack(model)


def cut_apart(model):
    """Makes each operator read inputs and write outputs of the model. Gives the inputs' origins."""
    graph, model.signatureDefs = model.subgraphs[0], None
    graph.outputs = [int(index) for operator in graph.operators for index in operator.outputs]
    origins = {int(index): int(index) for index in graph.inputs}
    for operator in graph.operators:
        operator.inputs = operator.inputs.tolist()
        for slot, index in enumerate(operator.inputs):
            if index in graph.outputs:
                operator.inputs[slot] = len(graph.tensors)
                origins[len(graph.tensors)] = index
                graph.tensors.append(copy.copy(graph.tensors[index]))
    graph.inputs = list(origins)
    return origins.values()


@pytest.mark.parametrize("name", QUANTIZED)
def test_quantized_layers(name):
    data = zoo.path(name).read_bytes()
    oracle = engines.invoke(acceptable_to_litert(unpack(data)), list(zoo.feed(name).values()))
    model = unpack(data)
    inputs = [oracle.get_tensor(index) for index in cut_apart(model)]
    graph = model.subgraphs[0]
    for index, ours in zip(graph.outputs, engines.manylane(pack(model), inputs), strict=True):
        check = checks.assert_within_a_step if ours.itemsize == 1 else checks.assert_close
        check(ours, oracle.get_tensor(index), str(graph.tensors[index].name))


def classify(name, images):
    return [outputs[0] for outputs in checks.run(zoo.path(name), *(x[None] for x in images))]


@pytest.mark.parametrize("kind", ["uint8", "int8"])
def test_imagenet_labels(kind):
    name = f"coral_mobilenetv2_224_{kind}.tflite"
    results = classify(name, [checks.picture(file, 224) for file in checks.PHOTOGRAPHS])
    for scores, word in zip(results, checks.PHOTOGRAPHS.values(), strict=True):
        assert word in checks.imagenet_label(scores)


def test_the_smallest_imagenet_model_knows_the_animals():
    """It takes the hot dog for a gecko, in LiteRT too."""
    images = [checks.picture(file, 128) for file in ("parrot.jpg", "cat.bmp")]
    parrot, cat = classify("coral_mobilenetv1_025_128_uint8.tflite", images)
    assert "macaw" in checks.imagenet_label(parrot)
    assert "cat" in checks.imagenet_label(cat)


def test_person_detection():
    # The files hold the model's own signed bytes.
    pictures = [checks.picture(file, 96, "L") for file in ("no_person.bmp", "person.bmp")]
    results = classify(
        "tflm_person_detect_int8.tflite", [x.view(np.int8)[..., None] for x in pictures]
    )
    assert [scores.argmax() for scores in results] == [0, 1]


@pytest.mark.parametrize("precision", ["f32", "int8"])
def test_visual_wake_words(precision):
    pictures = [checks.picture(file, 96) for file in ("hot_dog.jpg", "grace_hopper.bmp")]
    inputs = [
        np.float32(x / 255) if precision == "f32" else (x ^ 128).view(np.int8) for x in pictures
    ]
    results = classify(f"mlperf_vww_mobilenetv1_{precision}.tflite", inputs)
    assert [scores.argmax() for scores in results] == [0, 1]


def test_digits():
    digits = [
        np.float32(checks.picture(f"mnist_{digit}.png", 28, "L") / 255) for digit in range(10)
    ]
    results = classify("tflm_mnist_lstm_f32.tflite", digits)
    assert [scores.argmax() for scores in results] == list(range(10))


def test_the_bird_is_segmented():
    image = checks.picture("bird_segmentation.bmp", 513)
    (classes,) = classify("coral_deeplabv3_dm05_uint8.tflite", [image])
    labels = checks.given("pascal_voc_segmentation_labels.txt").read_text().splitlines()
    found = classes[0] == labels.index("bird")
    mask = Image.open(checks.given("bird_segmentation_mask.bmp")).convert("L")
    truth = np.asarray(mask.resize((513, 513), Image.Resampling.NEAREST)) > 0
    assert (found & truth).sum() / (found | truth).sum() > 0.8
