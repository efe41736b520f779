import pytest

from tests.cpu.harness import check, noise


@pytest.mark.parametrize("shape", [(1,), (3, 7), (300, 64), (2, 1001), (0, 4), (4, 0)])
def test_softmax(shape):
    check(lambda g, x: g.Softmax(x), noise(*shape) * 5)
