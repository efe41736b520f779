"""Quantizing activations by their own range, at run time."""

from typing import Any

import numpy as np

from manylane.backends.cpu.ops.quantization.records import QuantizeStep, RangesStep, RowsStep
from manylane.backends.cpu.vectors import (
    LANES,
    Floats,
    Vector,
    clamp,
    convert,
    inline,
    item_range,
    kernel,
    load,
    local,
    magnitude,
    maximum,
    minimum,
    reduce_max,
    reduce_min,
    round_even,
    splat,
    store,
    typed,
    where,
    with_sign,
)
from manylane.backends.cpu.vectors.narrowing import join, nearest_int, saturate

CHAINS = 4


@inline
def _range(x: Floats, count: int) -> tuple[float, float]:
    """The least and the greatest of the values and zero."""
    zero = splat(np.float32(0))
    lows, highs = local(zero, CHAINS), local(zero, CHAINS)
    for j in range(CHAINS):
        lows[j] = highs[j] = zero
    whole = count - count % (CHAINS * LANES)
    for at in range(0, whole, CHAINS * LANES):
        for j in range(CHAINS):
            values = load(x + at + j * LANES)
            lows[j], highs[j] = minimum(values, lows[j]), maximum(values, highs[j])
    low, high = zero, zero
    for at in range(whole, count, LANES):
        values = load(x + at, count - at)
        low, high = minimum(values, low), maximum(values, high)
    for j in range(CHAINS):
        low, high = minimum(lows[j], low), maximum(highs[j], high)
    return reduce_min(low), reduce_max(high)


@inline
def byte_levels(low: float, high: float) -> tuple[Any, Vector]:
    """The scale and the zero point with which uint8 spans a range that includes zero."""
    step = (high - low) / np.float32(255) if high != low else np.float32(1)
    return step, clamp(round_even(splat(-low) / step), 0.0, 255.0)


@kernel
def ranges(item: int, p: RangesStep) -> None:
    p.y[2 * item], p.y[2 * item + 1] = _range(
        p.x + item * p.chunk, min(p.chunk, p.length - item * p.chunk)
    )


@kernel
def quantize(item: int, p: QuantizeStep) -> None:
    """DynamicQuantizeLinear, given the `ranges` of its parts."""
    low, high = _range(p.extremes, p.extreme_count)
    step, offset = byte_levels(low, high)
    if item == 0:
        p.scale[0], p.zero[0] = step, reduce_max(offset)
    shift = convert(offset, np.int32)
    start, end = item * p.chunk, min(p.length, (item + 1) * p.chunk)
    whole = end - (end - start) % (2 * LANES)
    for at in range(start, whole, 2 * LANES):
        first = nearest_int(load(p.x + at) / step) + shift
        second = nearest_int(load(p.x + at + LANES) / step) + shift
        store(p.y + at, saturate(saturate(join(first, second), np.int16), np.uint8))
    for at in range(whole, end, LANES):
        store(
            p.y + at, clamp(nearest_int(load(p.x + at, end - at) / step) + shift, 0, 255), end - at
        )


@kernel
def quantize_rows(item: int, p: RowsStep) -> None:
    """TFLite's dynamic range: int8, a scale for each row, and halves rounded away from zero."""
    length = p.length
    for row in item_range(item, p.chunk, p.rows):
        source, target = p.x + row * length, typed(p.y, np.int8) + row * length
        least, greatest = _range(source, length)
        low, high = float(np.float64(least)), float(np.float64(greatest))
        step, offset = (high - low) / 255 if p.asymmetric else max(high, -low) / 127, 0
        if not step > 0:
            step = 1.0
        elif p.asymmetric:
            exact = -128 - low / step
            offset = int(exact + (0.5 if exact > 0 else -0.5))
        p.scales[row], p.zeros[row] = step, offset
        for at in range(0, length, LANES):
            positions = load(source + at, length - at) * np.float32(1 / step) + offset
            nearest = round_even(positions)
            is_half = magnitude(positions - nearest) == 0.5
            rounded = where(is_half, positions + with_sign(0.5, positions), nearest)
            whole = nearest_int(clamp(rounded, -128 if p.asymmetric else -127, 127))
            store(target + at, whole, length - at)
