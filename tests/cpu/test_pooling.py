import numpy as np
import pytest

from tests.cpu.harness import check, noise
from tests.cpu.quantized import between_quantizers


def random_pools(op, count, seed):
    """Pairs of an input shape and a pool over it."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        rank = int(rng.integers(1, 4))
        kernel, strides, dilations = (rng.integers(1, top, rank) for top in (5, 4, 3))
        spatial = (kernel - 1) * dilations + rng.integers(1, 9, rank)
        attributes = {
            "kernel_shape": tuple(kernel.tolist()),
            "strides": tuple(strides.tolist()),
            "dilations": tuple(dilations.tolist()),
            "pads": tuple(rng.integers(0, 4, 2 * rank).tolist()),
            "auto_pad": str(rng.choice(["NOTSET", "NOTSET", "SAME_UPPER", "SAME_LOWER"])),
            "ceil_mode": int(rng.integers(2)),
        }
        if op == "AveragePool":
            attributes["count_include_pad"] = int(rng.integers(2))
        shape = (int(rng.integers(1, 3)), *spatial.tolist(), int(rng.choice([1, 3, 8, 21, 70])))
        yield shape, pool(op, **attributes)


def pool(op, **attributes):
    return lambda g, x: getattr(g, op)(x, channels_last=True, **attributes)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_random_windows(op):
    for shape, build in random_pools(op, 40, 0):
        x = noise(*shape)
        x.flat[::97], x.flat[5::89], x.flat[7::83] = np.nan, np.inf, -np.inf
        check(build, x)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_maximum_of_bytes_is_exact(dtype):
    for shape, build in random_pools("MaxPool", 10, 1):
        x = noise(*shape, dtype=dtype)
        check(build, x)
        check(between_quantizers(build, dtype, 0.1, 0), x, ops=["MaxPool"])


@pytest.mark.parametrize(("op", "dtype"), [("MaxPool", np.uint8), ("AveragePool", np.int8)])
def test_quantizers_are_fused(op, dtype):
    for index, (shape, build) in enumerate(random_pools(op, 16, 2)):
        quantized = between_quantizers(build, dtype, clip=(-1, 6) if index % 2 else None)
        check(quantized, noise(*shape, dtype=dtype), steps=1, ops=[op])


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize(
    ("shape", "kernel"),
    [
        ((1, 4, 700, 19), (3, 3)),
        ((1, 21, 22, 400), (20, 20)),
        ((2, 7, 7, 5), (7, 7)),
        ((0, 4, 4, 3), (2, 2)),
        ((1, 0, 4, 3), (2, 2)),
    ],
)
def test_tiles(op, shape, kernel):
    check(pool(op, kernel_shape=kernel), noise(*shape))


@pytest.mark.parametrize(
    "shape", [(2, 7, 7, 130), (1, 1, 9), (2, 4099, 3), (1, 30, 40, 300), (1, 2, 3, 4, 16)]
)
def test_global_pools(shape):
    for op, dtype in [("GlobalMaxPool", np.uint8), ("GlobalAveragePool", np.int8)]:
        check(pool(op), noise(*shape) + 1)
        check(between_quantizers(pool(op), dtype, 0.13), noise(*shape, dtype=dtype), steps=1)


@pytest.mark.parametrize("op", ["GlobalMaxPool", "GlobalAveragePool"])
def test_global_pools_of_nothing(op):
    check(pool(op), noise(2, 0, 3, 5))
    check(pool(op), noise(2, 3, 3, 0))


def test_channels_first(monkeypatch):
    """The layout pass leaves a pool as it is where the rank of its input is open."""
    monkeypatch.setattr("manylane.optimizer.driver._PASSES", ())
    x = noise(2, 3, 9, 11)
    check(lambda g, x: [g.GlobalAveragePool(x), g.MaxPool(x, kernel_shape=(2, 3))], x)
