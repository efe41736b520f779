"""Models written as text, and their comparison with ONNX Runtime over a series of requests."""

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

import manylane as ml


def model(text, opset=21, **constants):
    parsed = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]>\n{text}')
    for name, value in constants.items():
        parsed.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return parsed.SerializeToString()


def noise(*shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), np.float32)


def oracle(source):
    import onnxruntime  # which an emulated core lacks

    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(source, options)


def agree(source, *feeds, refused=(), backend="cpu"):
    """One load answers each feed rightly, with the same bits before and after all the others.

    A feed is a tuple in the order of the inputs. Every layer must run on `backend`, if given.
    """
    session = oracle(source)
    with ml.Runtime(threads=2) as runtime:
        network = runtime.load_blocking(source)
        assert backend is None or {layer.backend for layer in network.layers} == {backend}

        def named(feed):
            return {info.name: np.asarray(x) for info, x in zip(network.inputs, feed, strict=True)}

        answers = [list(network.run(named(feed)).values()) for feed in feeds]
        for feed in refused:
            with pytest.raises(ml.InputError):
                network.run(named(feed))
        for feed, answer in reversed([*zip(feeds, answers, strict=True)]):
            assert_close(answer, session.run(None, named(feed)))
            assert bits(network.run(named(feed)).values()) == bits(answer)


def assert_close(answer, expected):
    for got, want in zip(answer, expected, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.kind == "f":
            largest = np.abs(want[np.isfinite(want)]).max(initial=0)
            np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * largest)
        else:
            np.testing.assert_array_equal(got, want)


def bits(arrays):
    return [(array.shape, array.tobytes()) for array in arrays]
