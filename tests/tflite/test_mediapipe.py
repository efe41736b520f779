"""MediaPipe's custom operators, which LiteRT does not have, on cases that can be worked out."""

import struct

import numpy as np
import pytest
from flatbuffers import flexbuffers

from tests.tflite import engines
from tests.tflite.writer import Net, Op, Value, fed, write

SAME = 1
POOL = struct.pack("<10i", SAME, 2, 2, 2, 2, 0, 0, 0, 0, 0)


def run(*ops, outputs=None):
    net = Net(list(ops), outputs=outputs)
    return engines.manylane(write(net), net.feed)


def test_unpooling_puts_each_maximum_back():
    image = np.float32([[1, 5, -3], [2, 0, -1], [7, 7, -9]]).reshape(1, 3, 3, 1)
    pooled, places, restored = outputs = [Value(), Value(), Value()]
    maxima, found, sparse = run(
        Op("MaxPoolingWithArgmax2D", [fed(image)], [pooled, places], POOL),
        Op("MaxUnpooling2D", [pooled, places], [restored], POOL),
        outputs=outputs,
    )
    assert maxima.squeeze().tolist() == [[5, -1], [7, -9]]
    assert found.squeeze().astype(int).tolist() == [[1, 2], [0, 0]]
    assert sparse.squeeze().tolist() == [[0, 5, 0, 0], [0, 0, -1, 0], [7, 0, -9, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize("tilt", [0.0, 0.6, -2.0])
def test_a_crop_of_a_tilted_box_has_the_box_s_corners(tilt):
    turn = np.array([[np.cos(tilt), np.sin(tilt)], [-np.sin(tilt), np.cos(tilt)]])
    box = np.array([[-4, -2], [4, -2], [4, 2], [-4, 2]])
    landmarks = np.float32(np.c_[box @ turn + (20, 30), np.ones(4)])[None]
    corners = np.float32([[[0, 0, 7], [16, 0, 7], [16, 8, 7], [0, 8, 7]]])
    settings = {"subset_idxs": [0, 1, 2, 3], "left_rotation_idx": 0, "right_rotation_idx": 1}
    settings |= {"output_width": 16, "output_height": 8, "scale_x": 1.5, "scale_y": 2.0}
    matrix = Value()
    (moved,) = run(
        Op("Landmarks2TransformMatrix", [fed(landmarks)], [matrix], flexbuffers.Dumps(settings), 2),
        Op("TransformLandmarks", [fed(corners), matrix], [Value()], version=2),
    )
    expected = np.c_[box * (1.5, 2) @ turn + (20, 30), np.full(4, 7)]
    np.testing.assert_allclose(moved[0], expected, atol=1e-4)


def test_a_crop_samples_at_pixel_centres_and_is_zero_outside():
    rows, columns = np.indices((6, 5), np.float32)
    ramp = (10 * rows + columns).reshape(1, 6, 5, 1)
    matrix = np.float32([[[2, 0, 0, 0.25], [0, 1, 0, 1.5], [0, 0, 1, 0], [0, 0, 0, 1]]])
    settings = flexbuffers.Dumps({"output_height": 2, "output_width": 3})
    (crop,) = run(Op("TransformTensorBilinear", [fed(ramp), fed(matrix)], [Value()], settings, 2))
    np.testing.assert_allclose(crop.squeeze(), [[15.75, 17.75, 0], [25.75, 27.75, 0]], atol=1e-5)
