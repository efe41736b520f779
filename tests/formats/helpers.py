"""Small models, written in ONNX's text syntax, and two engines to run them on."""

import numpy as np
import onnx
import onnxruntime

from manylane import onnx_backend


def model(text, opset=18, **constants):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>\n'
    proto = onnx.parser.parse_model(header + text)
    for name, value in constants.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return proto


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def run(source, **inputs):
    return onnx_backend.run_model(source, inputs, backends=("reference",))


def run_onnxruntime(proto, **inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, inputs)


def assert_agrees(proto, **inputs):
    for got, expected in zip(run(proto, **inputs), run_onnxruntime(proto, **inputs), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5, strict=True)
