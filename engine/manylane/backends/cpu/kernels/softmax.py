"""Softmax along the last axis."""

import numpy as np

from manylane.backends.cpu.vectors import (
    LANES,
    Floats,
    first_lanes,
    kernel,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    store,
    where,
)
from manylane.backends.cpu.vectors.functions import LOG2_E, exp2_negative


@kernel
def softmax(item: int, x: Floats, y: Floats, rows: int, chunk: int, length: int) -> None:
    for row in range(item * chunk, min(rows, (item + 1) * chunk)):
        source, target = x + row * length, y + row * length
        peaks = splat(np.float32(-np.inf))
        for at in range(0, length, LANES):
            left = length - at
            peaks = maximum(where(first_lanes(left), load(source + at, left), -np.inf), peaks)
        peak, totals = reduce_max(peaks), splat(np.float32(0))
        for at in range(0, length, LANES):
            left = length - at
            powers = exp2_negative((load(source + at, left) - peak) * LOG2_E)
            totals += where(first_lanes(left), powers, 0.0)
            store(target + at, powers, left)
        scale = 1 / reduce_sum(totals)
        for at in range(0, length, LANES):
            store(target + at, load(target + at, length - at) * scale, length - at)
