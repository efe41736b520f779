import numpy as np
import pytest

from tests.cpu.harness import check, noise
from tests.cpu.quantized import between_quantizers

TRANSFORMATIONS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]


def resize(sizes, **attributes):
    return lambda g, x: g.Resize(x, None, None, np.array(sizes), **attributes)


def random_resizes(mode, count, seed):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        shape = rng.integers(1, 12, rng.integers(1, 5))
        sizes = np.where(rng.random(shape.size) < 0.6, rng.integers(1, 20, shape.size), shape)
        build = resize(
            sizes,
            mode=mode,
            coordinate_transformation_mode=str(rng.choice(TRANSFORMATIONS)),
            nearest_mode=str(rng.choice(["round_prefer_floor", "floor", "ceil"])),
            antialias=int(rng.integers(2)),
            exclude_outside=int(rng.integers(2)),
        )
        yield shape.tolist(), build


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_any_axes(mode):
    for shape, build in random_resizes(mode, 25, 0):
        x = noise(*shape)
        x.flat[50::397], x.flat[70::389] = np.nan, np.inf
        check(build, x, tolerance=0 if mode == "nearest" else 1e-5)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_bytes(dtype):
    for shape, build in random_resizes("nearest", 8, 1):
        check(build, noise(*shape, dtype=dtype))
    for index, (shape, build) in enumerate(random_resizes("linear", 12, 2)):
        quantized = between_quantizers(build, dtype, clip=(0, 6) if index % 2 else None)
        check(quantized, noise(*shape, dtype=dtype), steps=1, ops=["Resize"])


@pytest.mark.parametrize(
    ("shape", "sizes"),
    [
        ((2, 5, 33, 21), (2, 40, 513, 21)),
        ((1, 3, 2, 4500), (1, 5, 3, 4500)),
        ((0, 3, 3, 2), (0, 6, 6, 2)),
        ((1, 3, 3, 2), (1, 0, 6, 2)),
    ],
)
def test_tiles(shape, sizes):
    check(resize(sizes, mode="linear"), noise(*shape))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_crop_that_reaches_outside(mode):
    roi, sizes = np.float32([-0.3, 0.2, 1.2, 1.4]), np.array([13, 11])
    attributes = {"coordinate_transformation_mode": "tf_crop_and_resize", "axes": (1, 2)}
    check(
        lambda g, x: g.Resize(
            x, roi, None, sizes, mode=mode, extrapolation_value=3.0, **attributes
        ),
        noise(2, 6, 7, 5),
    )


def test_scales_that_are_an_input():
    check(lambda g, x, scales: g.Resize(x, None, scales), noise(3, 4), np.float32([2, 1.5]))
