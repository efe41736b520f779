import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from tests.operators.oracle import Fed, codes, one_node, run

BLOCK_BYTES = {
    "q4_0": 18,
    "q4_1": 20,
    "q5_0": 22,
    "q5_1": 24,
    "q8_0": 34,
    "iq4_nl": 18,
    "mxfp4": 17,
}


@pytest.mark.parametrize(("name", "size"), BLOCK_BYTES.items())
def test_random_blocks_decode_as_the_standard_says(name, size):
    attributes = {"format": f"gguf:{name}", "shape": [4, 64]}
    model, feed = one_node(
        "DequantizePacked", [Fed(codes(np.uint8, 8 * size))], version=29, **attributes
    )
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(onnx.load_from_string(model)).run(None, feed)
    np.testing.assert_array_equal(run(model, feed), expected)
