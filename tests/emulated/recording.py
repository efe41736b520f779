"""Answers that the host works out for an emulated core, which has no other engine."""

import pickle
import sys
from pathlib import Path

from tests import zoo
from tests.models import checks

FLOATS = """mnist_cntk_f32.onnx mlperf_vww_mobilenetv1_f32.onnx mlperf_resnet8_f32.tflite
    tflm_mnist_lstm_f32.tflite silero_vad_f32.onnx"""
QUANTIZED = """mlperf_resnet8_int8.tflite mlperf_vww_mobilenetv1_int8.tflite
    mlperf_kws_dscnn_int8.tflite mlperf_kws_dscnn_dynq.tflite
    coral_mobilenetv1_025_128_uint8.tflite"""
MODELS = [*FLOATS.split(), *QUANTIZED.split()]


def record(folder):
    """Floats come from the format's own engine. Quantized models have the host's own answers,
    which its tests hold to that engine's layer by layer: no two engines agree on a whole network.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for name in MODELS if zoo.FOLDER.exists() else ():
        path, feed = zoo.path(name), zoo.feed(name)
        if name in FLOATS.split():
            outputs = zoo.catalogue().oracle(name)(path, 1)(feed)
        else:
            (outputs,) = checks.run(path, feed)
        (folder / name).write_bytes(pickle.dumps((str(path), feed, outputs)))


if __name__ == "__main__":
    record(Path(sys.argv[1]))
