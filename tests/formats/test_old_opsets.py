"""Each opset's own meaning, with ONNX Runtime as the oracle."""

import numpy as np
import pytest

from manylane import UnsupportedError
from manylane.formats import read_model
from tests.formats.helpers import assert_agrees, floats, model, run

X = floats(2, 4, 5, 6)
CONSTANTS = {
    "grow": np.float32([1, 1, 1.5, 2.4]),
    "shrink": np.float32([1, 1, 0.6, 0.7]),
    "mixed": np.float32([1, 1, 0.6, 1.7]),
    "nothing": np.float32([]),
    "sizes": np.int64([2, 4, 3, 9]),
    "channel": floats(4) ** 2,
    "group": floats(2),
    "place": floats(4, 5, 6) ** 2,
    "slope": floats(4, 1, 1),
    "grid": floats(2, 3, 3, 2),
    "rois": np.float32([[0, 1, 4, 3.5]]),
    "first": np.int64([0]),
    "two": np.int64([2]),
    "where": np.int64([[[[1, 0]]]]),
    "what": floats(1, 1, 1, 2),
    "half": np.float32(0.5),
    "six": np.int64(6),
}
CASES = [
    *[(11, f"y = {op}(x)") for op in ("Softmax", "LogSoftmax", "Hardmax")],
    *[(opset, f"y = Softmax<axis={axis}>(x)") for opset in (7, 12, 13) for axis in (0, 2, 3)],
    (11, "y = Softmax<axis=-2>(x)"),
    (7, "y = Clip<min=-0.5, max=0.25>(x)"),
    (10, "y = Clip<min=0.0>(x)"),
    (11, 'y = Clip(x, "", half)'),
    (7, "y = Pad<pads=[0, 0, 1, 2, 0, 1, 0, -1], value=1.5>(x)"),
    (10, 'y = Pad<pads=[0, 0, 1, 2, 0, 0, 3, 1], mode="reflect">(x)'),
    (9, "y = Slice<starts=[1, -4], ends=[1000, -1], axes=[1, 3]>(x)"),
    (7, "y = Slice<starts=[1], ends=[2]>(x)"),
    (11, "a, y = Split<axis=3, split=[2, 4]>(x)"),
    (13, "a, y, b = Split<axis=3>(x)"),
    (11, "a = Unsqueeze<axes=[-1, 1]>(x) y = Squeeze<axes=[1]>(a)"),
    (7, "a = Unsqueeze<axes=[0]>(x) y = Squeeze(a)"),
    (12, "y = ReduceSum<axes=[1, -1], keepdims=0>(x)"),
    (17, "y = ReduceMean<axes=[2]>(x)"),
    (7, "y = ReduceMax(x)"),
    (13, "y = ReduceLogSumExp<axes=[0]>(x)"),
    (9, "y, i = TopK<k=2, axis=2>(x)"),
    (10, "y, i = TopK(x, two)"),
    (9, "y = Scatter<axis=3>(x, where, what)"),
    (7, "y = Dropout<ratio=0.3>(x)"),
    (10, "y, mask = Dropout<ratio=0.3>(x)"),
    (12, "y = Dropout(x, half)"),
    (7, "y = PRelu(x, slope)"),
    (7, "y = BatchNormalization<spatial=1>(x, channel, channel, channel, channel)"),
    (7, "y = BatchNormalization<spatial=0>(x, place, place, place, place)"),
    (9, "y = BatchNormalization<momentum=0.5>(x, channel, channel, channel, channel)"),
    (7, "y = Upsample<scales=[1.0, 1.0, 2.0, 1.5]>(x)"),
    *[(9, f'y = Upsample<mode="{mode}">(x, grow)') for mode in ("nearest", "linear")],
    *[
        (10, f'y = Resize<mode="{mode}">(x, {scales})')
        for mode in ("nearest", "linear")
        for scales in ("grow", "shrink", "mixed")
    ],
    (11, "y = Resize(x, nothing, nothing, sizes)"),
    (11, 'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(x, nothing, grow)'),
    (10, "y = RoiAlign<output_height=2, output_width=2>(x, rois, first)"),
    (16, "y = GridSample(x, grid)"),
    (16, 'y = GridSample<mode="bicubic">(x, grid)'),
    (17, "a = ReduceMax<axes=[3]>(x) y = DFT(a)"),
    (17, "y = HammingWindow(six)"),
    (11, "y = LayerNormalization<axis=2>(x, half)"),
    (7, "y = DepthToSpace<blocksize=2>(x)"),
]


def graph(nodes, opset, shape="2, 4, 5, 6"):
    used = {name: value for name, value in CONSTANTS.items() if name in nodes}
    return model(f"g (float[{shape}] x) => (float[] y) {{ {nodes} }}", opset, **used)


@pytest.mark.parametrize("shape", ["2, 4, 5, 6", "n, c, h, w"])
@pytest.mark.parametrize(("opset", "nodes"), CASES)
def test_agrees_with_onnxruntime(opset, nodes, shape):
    assert_agrees(graph(nodes, opset, shape), x=X)


@pytest.mark.parametrize("bounds", ["", "<min=0.0>", "<max=0.0>"])
def test_clip_made_infinities_finite(bounds):
    assert_agrees(graph(f"y = Clip{bounds}(x)", 9, "3"), x=np.float32([np.inf, -np.inf, 1]))


def test_group_normalization_had_a_scale_per_group():
    (y,) = run(graph("y = GroupNormalization<num_groups=2>(x, group, group)", 18), x=X)
    rows, each = X.reshape(2, 2, -1), CONSTANTS["group"][:, None]
    normal = (rows - rows.mean(-1, keepdims=True)) / np.sqrt(rows.var(-1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(y, (normal * each + each).reshape(X.shape), atol=1e-5)


@pytest.mark.parametrize("nodes", ["y = Softmax<axis=3>(x)", "y = Upsample(x, grow)"])
def test_common_cases_stay_one_layer(nodes):
    assert len(read_model(graph(nodes, 9)).layers) == 1


def test_opsets_before_7_serve_only_operators_that_did_not_change():
    np.testing.assert_array_equal(run(graph("y = Identity(x)", 1), x=X)[0], X)
    with pytest.raises(UnsupportedError, match="Add at opset 6"):
        read_model(graph("y = Add<broadcast=1, axis=1>(x, channel)", 6))
