import numpy as np
import pytest

from tests.cpu.harness import check, noise


@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((2, 5, 7, 6), 3),
        ((3, 1100, 3), 1),
        ((1, 40, 40, 64), 8),
        ((2, 2, 3, 2, 21), 7),
        ((2, 2, 33_000), 2),
        ((0, 3, 4), 2),
        ((2, 0, 4), 2),
    ],
)
def test_group_and_instance_norm(shape, groups):
    scale, bias = noise(shape[-1], seed=1), noise(shape[-1], seed=2)
    x = noise(*shape) + 3 * noise(shape[-1], seed=3)
    if len(x) > 1 and x.size:
        x.flat[0], x.flat[-1] = np.nan, np.inf
    check(
        lambda g, x: [
            g.GroupNormalization(x, scale, bias, num_groups=groups, channels_last=True),
            g.InstanceNormalization(x, scale, bias, epsilon=0.1, channels_last=True),
        ],
        x,
    )


def test_instance_norm_keeps_a_small_variance_beside_a_large_mean():
    ones = np.ones(5, np.float32)
    x = noise(1, 5, 40, 40) + 1000
    check(lambda g, x: g.InstanceNormalization(x, ones, ones), x, tolerance=1e-4)


@pytest.mark.parametrize("shape", [(2, 7, 5, 3), (1, 2, 30_000), (3, 9), (1, 3, 0)])
@pytest.mark.parametrize(("size", "beta"), [(5, 0.75), (4, 0.5), (1, 2.0)])
def test_local_response(shape, size, beta):
    x = noise(*shape) * 4
    x.flat[5::201], x.flat[20::203] = np.nan, np.inf
    check(lambda g, x: g.LRN(x, size=size, alpha=0.3, beta=beta, bias=2.0), x)
