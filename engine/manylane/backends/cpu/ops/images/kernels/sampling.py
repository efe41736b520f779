"""The tables of a Resize: for each output along an axis, its source elements and their weights.

The arithmetic is the operator's own, step for step, so that ties fall the same way.
"""

from typing import Any

import numpy as np

from manylane.backends.cpu.ops.images import records as r
from manylane.backends.cpu.ops.images.records import Sampler, SampleStep
from manylane.backends.cpu.vectors import inline, item_range, kernel, typed


@kernel
def sample(item: int, p: SampleStep) -> None:
    """An output that lies outside the source gets the index -1."""
    sampler = p.sampler
    t, taps = typed(p.terms, np.float64), sampler.taps
    last = int(t[r.SIZE]) - 1
    for output in item_range(item, sampler.chunk, int(t[r.LENGTH])):
        places, shares = p.indices + output * taps, p.weights + output * taps
        source = _source(sampler.transformation, t, float(output))
        if sampler.is_unchanged:
            places[0], shares[0] = output, 1
        elif sampler.transformation == r.CROP and not 0 <= source <= last:
            for tap in range(taps):
                places[tap], shares[tap] = -1, tap == 0
        elif sampler.mode == r.NEAREST:
            shifted = np.float32(source) + np.float32(t[r.SHIFT])
            nearest = -_floor(-shifted) if sampler.ceils else _floor(shifted)
            places[0], shares[0] = min(max(nearest, 0), last), 1
        else:
            first, total = _floor(source) + 1 - taps // 2, 0.0
            for tap in range(taps if sampler.normalizes else 0):
                total += _weight(sampler, t, first + tap, source)
            for tap in range(taps):
                places[tap] = min(max(first + tap, 0), last)
                shares[tap] = _weight(sampler, t, first + tap, source) / (total or 1.0)


@inline
def _floor(x: float) -> int:
    whole = int(min(max(x, -(2.0**60)), 2.0**60)) if x == x else 0
    return whole - (whole > x)


@inline
def _source(transformation: int, t: Any, index: float) -> float:
    size, length, above, below = t[r.SIZE], t[r.LENGTH], t[r.ABOVE], t[r.BELOW]
    if transformation in (r.CORNERS, r.CROP):
        start, end = t[r.START], t[r.END]
        if length == 1:
            return 0.0 if transformation == r.CORNERS else (start + end) * (size - 1) / 2
        return start * (size - 1) + index * (end - start) * (size - 1) / (length - 1)
    if transformation == r.ASYMMETRIC:
        return index * below / above
    centre = (index + 0.5) * below / above
    if transformation == r.CENTRES:
        return centre
    if transformation == r.PYTORCH and length == 1:
        return 0.0
    if transformation == r.SYMMETRIC:
        centre += size / 2 * (1 - length * below / (size * above))
    return centre - 0.5


@inline
def _weight(sampler: Sampler, t: Any, index: int, source: float) -> float:
    distance, a = max(index - source, source - index) * t[r.SQUEEZE], t[r.CURVE]
    if sampler.excludes_outside and not 0 <= index < t[r.SIZE]:
        return 0.0
    if sampler.mode == r.LINEAR:
        return max(1 - distance, 0.0)
    if distance <= 1:
        return ((a + 2) * distance - (a + 3)) * (distance * distance) + 1
    return a * (distance - 1) * ((distance - 2) * (distance - 2)) if distance < 2 else 0.0
