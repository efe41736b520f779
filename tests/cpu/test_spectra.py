import numpy as np
import pytest

from tests.cpu.harness import check, noise


@pytest.mark.parametrize(("frame", "step"), [(20, 5), (7, 9), (400, 160), (1, 1)])
@pytest.mark.parametrize("shape", [(1, 400), (3, 1001, 1), (0, 500)])
def test_short_time_transforms(shape, frame, step):
    def build(g, x):
        windowed = g.STFT(x, np.int64(step), noise(frame))
        return windowed, g.STFT(x, np.int64(step), None, np.int64(frame))

    check(build, noise(*shape), ops=["STFT", "STFT"])
