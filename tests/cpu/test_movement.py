import numpy as np
import pytest

from tests.cpu.cases import SIZES, generators, random_shape, random_tensor
from tests.cpu.harness import check, noise


def exact(op, x, *constants, **attributes):
    check(lambda g, x: getattr(g, op)(x, *constants, **attributes), x, tolerance=0)


def test_random_transposes():
    for rng in generators(60):
        x = random_tensor(rng, random_shape(rng, 2, 5))
        exact("Transpose", x, perm=tuple(rng.permutation(x.ndim).tolist()))


@pytest.mark.parametrize("dtype", SIZES)
def test_images_change_layout(dtype):
    for channels in (2, 3, 4, 5, 24):
        exact("Transpose", noise(2, channels, 67, 43, dtype=dtype), perm=(0, 2, 3, 1))
        exact("Transpose", noise(2, 67, 43, channels, dtype=dtype), perm=(0, 3, 1, 2))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_blocks_move_between_depth_and_space(mode, channels_last):
    for side in (2, 3):
        x = noise(2, 36, 6, 36)
        exact("DepthToSpace", x, blocksize=side, mode=mode, channels_last=channels_last)
        exact("SpaceToDepth", x, blocksize=side, channels_last=channels_last)


def test_random_slices():
    for rng in generators(60):
        x = random_tensor(rng, random_shape(rng))
        axes = rng.permutation(x.ndim)[: rng.integers(1, x.ndim + 1)]
        steps = rng.choice([1, 1, 1, 2, 3, -1, -2], axes.size)
        low, high = rng.integers(0, 3, axes.size), rng.choice([-1, -2, 5, 10**9], axes.size)
        exact(
            "Slice", x, np.where(steps > 0, low, high), np.where(steps > 0, high, low), axes, steps
        )


@pytest.mark.parametrize("length", [0, 1, 7])
def test_a_slice_that_takes_all_backwards_is_no_view(length):
    def build(g, x):
        return g.Neg(g.Slice(x, [-1], [-(2**63)], [0], [-1]))

    check(build, noise(length, 3), open_axes=(0,), tolerance=0)


def test_a_small_constant_is_sliced_backwards():
    table = np.arange(12, dtype=np.float32)
    check(lambda g, start: g.Slice(table, start, [0], [0], [-2]), np.array([9]))


def test_random_splits_and_joins():
    for rng in generators(40):
        x = random_tensor(rng, random_shape(rng))
        axis = int(rng.integers(-x.ndim, x.ndim))
        cuts = np.sort(rng.integers(0, x.shape[axis] + 1, rng.integers(1, 12)))
        parts = [np.ascontiguousarray(part) for part in np.split(x, cuts, axis)]
        exact("Split", x, [part.shape[axis] for part in parts], axis=axis, outputs=len(parts))
        check(lambda g, *parts, axis=axis: g.Concat(*parts, axis=axis), *parts, tolerance=0)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_random_pads(mode):
    for rng in generators(25):
        x = random_tensor(rng, random_shape(rng, most=3000, empty=0.2 * (mode == "constant")))
        pads = rng.choice([0, 0, 0, 1, 2, 7, -1], (2, x.ndim))
        pads = np.where(np.array(x.shape) > 2, pads, np.abs(pads))
        value = random_tensor(rng, (), x.dtype) if rng.random() < 0.5 else None
        exact("Pad", x, pads.ravel(), value, mode=mode)
    exact("Pad", noise(2, 5), [0, 5000, 1, 3001], mode=mode)


def test_random_repeats():
    for rng in generators(30):
        shape = random_shape(rng)
        x = random_tensor(rng, tuple(np.where(rng.random(len(shape)) < 0.5, 1, shape).tolist()))
        exact("Expand", x, shape)
        exact("Tile", x, rng.integers(1, 4, x.ndim))


@pytest.mark.parametrize("dtype", SIZES)
def test_fills(dtype):
    for shape in ([1], [3, 7], [0, 2], [20_001]):
        exact("ConstantOfShape", np.array(shape), value=noise(1, dtype=dtype))


@pytest.mark.parametrize(
    "terms", [(3, 9000, 2), (5, -7, -3), (4, 4, 1), np.float32([0.5, 99, 0.1])]
)
def test_ranges(terms):
    check(lambda g, *terms: g.Range(*terms), *map(np.asarray, terms), tolerance=0)


def test_random_triangles():
    for rng in generators(30):
        x, upper = random_tensor(rng, random_shape(rng, 2)), int(rng.integers(2))
        diagonal = np.array(rng.choice([0, 1, -1, 5, -20, 2**62, -(2**62)]))
        check(lambda g, x, k, upper=upper: g.Trilu(x, k, upper=upper), x, diagonal, tolerance=0)
    exact("Trilu", noise(3, 5000))
