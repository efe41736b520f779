"""What the passes leave of real models. Their answers are checked where they are run."""

import pytest

from manylane.backends.reference import ReferenceBackend
from manylane.errors import UnsupportedError
from manylane.formats import read_model
from manylane.optimizer import optimize, prove_rows_independent
from tests import zoo
from tests.optimizer.helpers import operators


def optimized(name, **options):
    graph = read_model(zoo.path(name))
    optimize(graph, [ReferenceBackend()], **options)
    return graph


@pytest.mark.parametrize(
    ("name", "transposes"),
    [
        ("resnet50_f32.onnx", 1),
        ("resnet50_qdq.onnx", 1),
        ("ultraface_rfb320_f32.onnx", 1),
        ("yunet_n_dynamic_f32.onnx", 1),
        ("squeezenet_f16.onnx", 1),
        ("fastestdet_coco_f32.onnx", 2),
        ("coral_deeplabv3_dm05_uint8.tflite", 0),
        ("mediapipe_blazeface_short_f16w.tflite", 0),
    ],
)
def test_layout_changes_only_at_the_edges(name, transposes):
    counts = operators(optimized(name))
    assert counts["Transpose"] == transposes
    assert counts["BatchNormalization"] == 0


def test_minilm_is_left_with_its_arithmetic_and_can_be_batched():
    graph = optimized("minilm_l6_f32.onnx", batched=True)
    assert graph.has_independent_rows
    counts = operators(graph)
    assert (counts["LayerNormalization"], counts["Gelu"], counts["Gather"]) == (13, 6, 3)
    assert counts["Shape"] == counts["Concat"] == 0
    assert counts["Dimensions"] <= 2
    assert graph.outputs[0].info.shape == ("batch_size", "sequence_length", 384)


@pytest.mark.parametrize(
    "name", ["yunet_n_dynamic_f32.onnx", "mlperf_resnet8_int8.tflite", "xgboost_classifier.onnx"]
)
def test_models_that_can_be_batched(name):
    assert optimized(name, batched=True).has_independent_rows


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("minilm_l6_dynq.onnx", "one scale from all the rows"),
        ("mnist_cntk_f32.onnx", "is fixed at 1"),
        ("silero_vad_f32.onnx", "input 'state'"),
    ],
)
def test_models_that_cannot_be_batched(name, reason):
    with pytest.raises(UnsupportedError, match=reason):
        prove_rows_independent(optimized(name))
