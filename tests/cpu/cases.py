"""Seeded random shapes and values."""

import numpy as np

from tests.cpu.harness import noise

LENGTHS = [1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 21, 33, 70, 130, 1100]
SIZES = [np.uint8, np.int16, np.float32, np.int64]


def generators(count):
    return map(np.random.default_rng, range(count))


def random_shape(rng, least_rank=1, most_rank=4, most=30_000, empty=0.05):
    shape = rng.choice(LENGTHS, rng.integers(least_rank, most_rank + 1))
    while shape.prod() > most:
        shape[rng.integers(shape.size)] = rng.integers(1, 4)
    if shape.size and rng.random() < empty:
        shape[rng.integers(shape.size)] = 0
    return tuple(shape.tolist())


def random_tensor(rng, shape, dtype=None, special=0.0):
    """A share `special` of the elements is zero, extreme, infinite or NaN."""
    dtype = np.dtype(dtype or SIZES[rng.integers(len(SIZES))])
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    x = np.array(noise(*shape, seed=rng.integers(1 << 30), dtype=dtype))
    if dtype.kind == "f":
        odd = np.array([0, -0.0, 1, -1, np.inf, -np.inf, np.nan], dtype)
    else:
        odd = np.array([0, 1, 2, np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
        odd = np.append(odd, ~odd[0])
    return np.where(rng.random(shape) < special, rng.choice(odd, shape), x)
