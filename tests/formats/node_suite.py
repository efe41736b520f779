"""ONNX's own node tests: one small model for each behaviour of each operator."""

import functools
import warnings
from contextlib import closing

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

from manylane import onnx_backend


@functools.cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return load_model_tests(kind="node")


def check(case, **options):
    with closing(onnx_backend.prepare(case.model, **options)) as prepared:
        for inputs, expected in case.data_sets:
            results = prepared.run([plain(value) for value in inputs])
            assert_same(list(results), [plain(value) for value in expected], case)


def plain(value):
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return [plain(each) for each in value]
    if value is None or isinstance(value, dict):
        return value
    value = np.asarray(value)
    return value.astype(object) if value.dtype.kind == "U" else value


def assert_same(got, expected, case):
    if expected is None:
        assert got is None
    elif isinstance(expected, list):
        assert isinstance(got, list)
        for pair in zip(got, expected, strict=True):
            assert_same(*pair, case)
    else:
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        if "float" not in got.dtype.name:
            np.testing.assert_array_equal(got, expected)
            return
        # As ONNX's runner does, allow two steps of bfloat16, which are wider than any case's rtol.
        rtol = max(case.rtol, 2**-6) if got.dtype.name == "bfloat16" else case.rtol
        np.testing.assert_allclose(got.astype(float), expected.astype(float), rtol, case.atol)
