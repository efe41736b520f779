import numpy as np
import pytest

from manylane import InputError, UnsupportedError, onnx_backend
from tests.formats.helpers import floats, model

NEGATE = model("g (float[2] x) => (float[2] y) { y = Neg(x) }")
REFERENCE = {"backends": ("reference",)}


def test_inputs_go_by_position_or_name_and_so_do_outputs():
    prepared, x = onnx_backend.prepare(NEGATE, **REFERENCE), floats(2)
    for inputs in ([x], {"x": x}, x):
        outputs = prepared.run(inputs)
        np.testing.assert_array_equal(outputs[0], -x)
        np.testing.assert_array_equal(outputs["y"], -x)
    with pytest.raises(InputError, match="expected 1 inputs"):
        prepared.run([x, x])


def test_dropped_models_are_unloaded():
    for _ in range(5):
        onnx_backend.prepare(NEGATE, name="dropped", **REFERENCE)
    assert [network.name for network in onnx_backend._runtime.networks].count("dropped") == 1


def test_only_the_cpu_is_a_device():
    assert onnx_backend.supports_device("CPU")
    assert not onnx_backend.supports_device("CUDA:0")
    with pytest.raises(UnsupportedError, match="CUDA"):
        onnx_backend.prepare(NEGATE, "CUDA")
