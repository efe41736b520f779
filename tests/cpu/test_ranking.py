import numpy as np
import pytest

from tests.cpu.harness import check, noise


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize(
    ("shape", "k"),
    [((1,), 1), ((40, 3, 37), 5), ((2, 9000), 50), ((5000,), 5000), ((3, 4), 0), ((0, 4), 2)],
)
def test_top_k_with_ties_and_special_values(shape, k, largest):
    x = np.round(noise(*shape) * 3)
    x.flat[3::701], x.flat[4::503], x.flat[5::401], x.flat[6::907] = (
        np.nan,
        np.inf,
        -np.inf,
        -np.nan,
    )
    check(lambda g, x: g.TopK(x, [k], largest=largest, outputs=2), x, tolerance=0)
