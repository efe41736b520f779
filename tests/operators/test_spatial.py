"""Convolutions, pools and resampling, beyond ONNX's own cases."""

import itertools

import numpy as np
import pytest

from manylane import ModelError
from manylane.graph import Tensor
from manylane.operators import OPERATORS, compute, make_layer
from tests.operators.oracle import Fed, check, codes, f32, i64, normal, one_node, run

IMAGE = normal(2, 4, 9, 8)
OPEN_IMAGE = Fed(IMAGE, (0, 2, 3))


def random_window(seed):
    rng = np.random.default_rng(seed)
    rank = rng.integers(1, 4)
    kernel = rng.integers(1, 4, rank)
    attributes = {"kernel_shape": kernel.tolist(), "strides": rng.integers(1, 4, rank).tolist()}
    if seed % 3:
        attributes["dilations"] = rng.integers(1, 3, rank).tolist()
        attributes["pads"] = rng.integers(0, np.tile(kernel, 2)).tolist()
    else:
        attributes["strides"] = np.minimum(attributes["strides"], kernel).tolist()
        attributes["auto_pad"] = str(rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))
    x = normal(2, 4, *rng.integers(5, 9, rank))
    return Fed(x, (0, *range(2, x.ndim))), attributes


@pytest.mark.parametrize("seed", range(24))
def test_windows(seed):
    x, attributes = random_window(seed)
    group, kernel, ceil_mode = (1, 2, 4, 1)[seed % 4], attributes["kernel_shape"], seed % 2
    check("Conv", x, normal(8, 4 // group, *kernel), normal(8), group=group, **attributes)
    check("ConvTranspose", x, normal(4, 3, *kernel), normal(3 * group), group=group, **attributes)
    check("MaxPool", x, outputs=2, storage_order=seed % 2, ceil_mode=ceil_mode, **attributes)
    check("AveragePool", x, ceil_mode=ceil_mode, count_include_pad=seed // 2 % 2, **attributes)
    check("LpPool", x, p=3, **attributes)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "transformation",
    ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"],
)
def test_resize(mode, transformation):
    settings = {"mode": mode, "coordinate_transformation_mode": transformation}
    for scales in (f32(1, 1, 2, 3), f32(1, 1, 0.7, 1.3)):
        check("Resize", OPEN_IMAGE, None, scales, **settings)
    check("Resize", OPEN_IMAGE, None, None, i64(2, 4, 4, 13), **settings)


@pytest.mark.parametrize(
    ("mode", "padding", "corners"),
    list(itertools.product(["nearest", "linear", "cubic"], ["zeros", "reflection"], [0, 1])),
)
def test_grid_sample(mode, padding, corners):
    grid = Fed(normal(2, 5, 3, 2) * 1.5)
    check("GridSample", OPEN_IMAGE, grid, mode=mode, padding_mode=padding, align_corners=corners)


def test_regions():
    boxes = f32([1, 2, 12, 9], [-4, -3, 5, 30], [3, 3, 3.5, 3.2])
    check(
        "RoiAlign", OPEN_IMAGE, boxes, i64(1, 0, 1), output_height=3, spatial_scale=0.5, version=16
    )
    rois = np.hstack([f32([1], [0], [1]), boxes])
    check("MaxRoiPool", OPEN_IMAGE, rois, pooled_shape=[3, 2], spatial_scale=0.5, version=21)
    many, scores = Fed(normal(2, 60, 4)), Fed(normal(2, 3, 60))
    for centred, given in enumerate((many, Fed(abs(many.array)))):
        settings = i64(9), f32(0.2), f32(-0.3)
        check("NonMaxSuppression", given, scores, *settings, center_point_box=centred)


@pytest.mark.parametrize(
    ("op", "constants", "attributes"),
    [
        ("Conv", [normal(6, 2, 3, 2), normal(6)], {"group": 2, "pads": (1, 0, 2, 1)}),
        ("ConvTranspose", [normal(4, 3, 3, 2)], {"strides": (2, 1)}),
        ("MaxPool", [], {"kernel_shape": (3, 2)}),
        ("AveragePool", [], {"kernel_shape": (3, 2), "pads": (1, 1, 1, 1)}),
        ("LpPool", [], {"kernel_shape": (3, 2)}),
        ("GlobalAveragePool", [], {}),
        ("GlobalMaxPool", [], {}),
        ("InstanceNormalization", [normal(4), normal(4, seed=1)], {}),
        ("GroupNormalization", [normal(4), normal(4, seed=1)], {"num_groups": 2}),
        ("DepthToSpace", [], {"blocksize": 2, "mode": "CRD"}),
        ("SpaceToDepth", [], {"blocksize": 2}),
    ],
)
@pytest.mark.parametrize("batch", [0, 2])
def test_channels_last_only_moves_the_channels(op, constants, attributes, batch):
    def apply(x, channels_last):
        values = [x, *constants]
        settings = attributes | {"channels_last": channels_last}
        layer = make_layer(op, list(map(Tensor.constant, values)), settings)
        y = compute(OPERATORS[op], values, layer.attributes)[0]
        assert y.shape == layer.output.shape
        return y

    x = normal(batch, 4, 6, 8)
    moved = apply(x.transpose(0, 2, 3, 1), True).transpose(0, 3, 1, 2)
    np.testing.assert_allclose(moved, apply(x, False), atol=1e-5)


@pytest.mark.parametrize(
    ("op", "constants", "attributes", "cause"),
    [
        ("Conv", [normal(6, 3, 3, 3)], {}, "has 4 channels"),
        ("Conv", [normal(6, 4, 3, 3), normal(5)], {}, "the bias"),
        ("Conv", [normal(5, 2, 3, 3)], {"group": 2}, "equal parts"),
        ("Conv", [normal(6, 4, 3, 3)], {"group": 0}, "equal parts"),
        ("Conv", [normal(6, 4, 3, 3)], {"kernel_shape": [2, 2]}, "the weight"),
        ("Conv", [normal(6, 4, 3, 3)], {"strides": [0, 1]}, "strides"),
        ("Conv", [normal(6, 4, 3, 3)], {"pads": [-1, 0, 0, 0]}, "pads"),
        ("Conv", [normal(6, 4, 3, 3)], {"dilations": [9, 1]}, "does not fit"),
        ("Conv", [normal(6, 4, 3, 3).astype(np.float16)], {}, "types"),
        ("ConvTranspose", [normal(3, 4, 3, 3)], {}, "has 4 channels"),
        ("MaxPool", [], {"kernel_shape": [2]}, "spatial axes"),
        ("MaxPool", [], {"kernel_shape": [1 << 15, 1 << 15]}, "limit"),
        ("BatchNormalization", [normal(4), normal(4), normal(3), normal(4)], {}, "the mean"),
        ("LayerNormalization", [normal(9)], {}, "the scale"),
        ("Softmax", [], {"axis": 4}, "axis 4"),
        ("MatMul", [normal(9, 2)], {}, "cannot be multiplied"),
        ("Resize", [None, f32(1, 1, 2)], {}, "one for each"),
        ("Resize", [None, f32(1, 1, 2, np.nan)], {}, "positive"),
        ("Resize", [None, f32(1, 1, 1e9, 1e9)], {}, "limit"),
        ("QuantizeLinear", [f32(1, 2, 3), codes(np.int8, 3)], {}, "the scale"),
        ("DepthToSpace", [], {"blocksize": 3}, "equal parts"),
    ],
)
def test_misfits_are_refused(op, constants, attributes, cause):
    with pytest.raises(ModelError, match=cause):
        run(*one_node(op, [Fed(IMAGE), *constants], **attributes))
