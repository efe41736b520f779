"""The zoo's ONNX models against ONNX Runtime, and against their labels."""

import asyncio

import numpy as np
import pytest

import manylane as ml
from tests import zoo
from tests.models import checks

QUANTIZED = ["resnet50_qdq.onnx", "minilm_l6_dynq.onnx"]


def assert_agrees(name, *feeds):
    path = zoo.path(name)
    for actual, expected in zip(
        checks.run(path, *feeds), checks.onnx_oracle(path, *feeds), strict=True
    ):
        for ours, theirs in zip(actual, expected, strict=True):
            checks.assert_close(ours, theirs)


@pytest.mark.parametrize("name", [name for name in checks.names(".onnx") if name not in QUANTIZED])
def test_float_outputs(name):
    feed = zoo.feed(name)
    if name.startswith("yunet"):  # It takes pixels up to 255, and finds nothing at all in 0 to 1.
        feed["input"] *= 255
    assert_agrees(name, feed)


def test_minilm_at_many_lengths_and_batches():
    rng = np.random.default_rng(0)

    def sentences(batch, length):
        ids, lengths = (
            rng.integers(1, 30000, (batch, length)),
            rng.integers(length, size=(batch, 1)),
        )
        mask = (np.arange(length) <= lengths).astype(np.int64)
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}

    shapes = [(1, 1), (32, 1), (1, 7), (3, 33), (32, 9), (2, 129), (1, 512)]
    assert_agrees("minilm_l6_f32.onnx", *(sentences(*shape) for shape in shapes))


def test_other_shapes_and_branches():
    rng = np.random.default_rng(0)
    pixels = 255 * rng.random((2, 3, 96, 224), np.float32)
    assert_agrees("yunet_n_dynamic_f32.onnx", {"input": pixels})
    audio, state = rng.random((3, 288), np.float32), rng.random((2, 3, 128), np.float32)
    assert_agrees("silero_vad_f32.onnx", {"input": audio, "state": state, "sr": np.array(8000)})


@pytest.mark.parametrize("name", QUANTIZED)
def test_quantized_layers(name):
    checks.assert_layers_agree(zoo.path(name), zoo.feed(name))


@pytest.mark.parametrize("name", ["resnet50_f32.onnx", "resnet50_qdq.onnx", "squeezenet_f16.onnx"])
def test_imagenet_labels(name):
    def prepare(pixels):
        if "squeezenet" in name:  # it takes blue, green and red, from 0 to 255
            return np.float16(pixels[..., ::-1])
        return np.float32((pixels / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225))

    images = [prepare(checks.picture(file, 224)) for file in checks.PHOTOGRAPHS]
    results = checks.run(zoo.path(name), *(image.transpose(2, 0, 1)[None] for image in images))
    for (scores, *_), word in zip(results, checks.PHOTOGRAPHS.values(), strict=True):
        assert word in checks.imagenet_label(scores)


def test_digits():
    digits = [checks.picture(f"mnist_{digit}.png", 28, "L") for digit in range(10)]
    results = checks.run(zoo.path("mnist_cntk_f32.onnx"), *(np.float32([[x]]) for x in digits))
    assert [scores.argmax() for (scores,) in results] == list(range(10))


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("xgboost_classifier.onnx", "xgboost_classifier_io.npz"),
        ("nnsplit_bilstm_f32.onnx", "nnsplit_bilstm_io.npz"),
    ],
)
def test_published_answers(name, file):
    with np.load(checks.given(file)) as saved:
        arrays = dict(saved)
    (outputs,) = checks.run(zoo.path(name), arrays.pop("input"))
    (expected,) = arrays.values()
    checks.assert_close(outputs[-1], expected)


@pytest.mark.parametrize(
    "name",
    [
        "minilm_l6_f32.onnx",
        "resnet50_f32.onnx",
        "mnist_cntk_f32.onnx",
        "mlperf_vww_mobilenetv1_f32.onnx",
        "ultraface_rfb320_f32.onnx",
    ],
)
async def test_64_runs_at_once_give_the_bits_that_they_give_alone(name):
    def varied(seed):
        if name.startswith("minilm"):
            feed = {key: value[:, : 1 + seed] for key, value in zoo.feed(name, seed).items()}
            return {key: np.ascontiguousarray(value) for key, value in feed.items()}
        return {key: value * np.float32(1 - seed / 99) for key, value in picture.items()}

    picture = zoo.feed(name)
    feeds = [varied(seed) for seed in range(64)]
    alone = checks.run(zoo.path(name), *feeds)
    async with ml.Runtime(threads=2) as runtime:
        net = await runtime.load(zoo.path(name))
        together = await asyncio.gather(*map(net.infer, feeds))
    assert {layer.backend for layer in net.layers} == {"cpu"}
    for expected, outputs in zip(alone, together, strict=True):
        assert [x.tobytes() for x in outputs.values()] == [x.tobytes() for x in expected]
