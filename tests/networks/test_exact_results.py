"""Where the exact result is whole and an operator that jumps comes next, it must be met."""

import numpy as np
import pytest

import manylane as ml
from tests.networks.helpers import model

SIDES = [3, 5, 7, 9, 11]
CASES = {
    "pool": "AveragePool <kernel_shape = [{n}, {n}]> (x)",
    "padded pool": "AveragePool <kernel_shape = [{n}, {n}], pads = [1, 1, 1, 1]> (x)",
    "global pool": "GlobalAveragePool(x)",
    "mean": "ReduceMean(x, image)",
    "root mean square": "RMSNormalization <epsilon = 0.0> (x, gain)",
    "layer norm": "LayerNormalization <epsilon = 0.0> (signed, gain)",
    "instance norm": "InstanceNormalization <epsilon = 0.0> (signed, ones, zeros)",
    "box filter": "Conv(x, box)",
    "attention": "MatMul(weights, x)",
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("n", SIDES)
def test_whole_results_survive_a_floor(case, n):
    """Each plane is one value, which all of these leave whole, or make into 1 or -1."""
    channels, side = 64, 16
    source = model(
        f"""g (float[1, {channels}, {side}, {side}] x) => (float[A, B, C, D] y) {{
            signed = Mul(x, signs)
            flat = Mul(x, nothing)
            scores = MatMul(flat, signed)
            weights = Softmax(scores)
            a = {CASES[case].format(n=n)}
            y = Floor(a)
        }}""",
        opset=23,
        image=[2, 3],
        signs=np.float32([1, -1] * (side // 2)),
        nothing=np.zeros(side, np.float32),
        gain=np.ones(side, np.float32),
        ones=np.ones(channels, np.float32),
        zeros=np.zeros(channels, np.float32),
        box=np.ones((16, channels, 3, 3), np.float32),
    )
    levels = np.arange(1, channels + 1, dtype=np.float32).reshape(1, -1, 1, 1) + 10 * n
    with ml.Runtime(threads=1) as runtime:
        y = runtime.load_blocking(source).run(levels * np.ones((side, side), np.float32))[0]
    signs = np.float32([1, -1] * (side // 2))
    special = {"root mean square": 1, "layer norm": signs, "instance norm": signs}
    expected = (special | {"box filter": 9 * levels.sum()}).get(case, levels)
    np.testing.assert_array_equal(y, np.broadcast_to(expected, y.shape))
