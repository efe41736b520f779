"""Which format suits a product's weights on a target."""

from __future__ import annotations

import numpy as np

from manylane.backends.cpu.isa import Target
from manylane.backends.cpu.weights.formats import Format
from manylane.derivations import derivation
from manylane.graph import Array

WIDENED_FROM_BYTES = 16 << 10
"""Integer weights of this size stay in bytes, and are widened as they are read."""


def formats_of(target: Target) -> list[Format]:
    """All that `choose_format` may give."""
    if target.is_neon and target.has("i8mm"):
        return [Format.FLOAT32, Format.PAIRED_BFLOAT16, Format.PAIRED_BYTES]
    if target.is_neon:
        return [Format.FLOAT32, Format.SIGNED_BYTES]
    formats = [Format.FLOAT32, Format.WORDS, Format.OFFSET]
    formats += [Format.BFLOAT16] * target.bfloat_dot
    if target.byte_dot:
        return [*formats, Format.BYTES]
    return [*formats, Format.WIDENED] + [Format.SMALL_BYTES] * target.is_x86


@derivation
def choose_format(weights: Array, target: Target, bfloat16: bool) -> Format:
    """For [groups, segments, run, columns] of float32, or of integers less their zero point."""
    if target.is_neon:
        if weights.dtype.kind == "f":
            return Format.PAIRED_BFLOAT16 if bfloat16 else Format.FLOAT32
        return Format.PAIRED_BYTES if target.has("i8mm") else Format.SIGNED_BYTES
    # An odd run pairs its last value with a neighbour's, which only a true integer zero cancels.
    is_even, is_large = weights.shape[2] % 2 == 0, weights.size >= WIDENED_FROM_BYTES
    if weights.dtype.kind == "f":
        return Format.BFLOAT16 if bfloat16 and is_even else Format.FLOAT32
    if weights.dtype != np.int8:
        return Format.OFFSET if is_large and is_even else Format.WORDS
    if target.byte_dot:
        return Format.BYTES
    if target.is_x86 and _pairs_are_small(weights):
        return Format.SMALL_BYTES
    return Format.WIDENED if is_large else Format.WORDS


def lanewise_format(target: Target, integers: bool) -> Format:
    return Format.LANEWISE_WORDS if integers and target.is_neon else Format.LANEWISE


@derivation
def fits_half(weights: Array) -> bool:
    """Whether these are float32 weights of which float16 would lose nothing."""
    with np.errstate(over="ignore"):
        return weights.dtype == np.float32 and all(
            np.array_equal(row, row.astype(np.float16)) for row in (weights.flat[:4], *weights)
        )


def _pairs_are_small(weights: Array) -> bool:
    """Whether 255 times each two neighbours in a run fits 16 bits, as with seven-bit weights."""
    first, second = weights[:, :, 0:-1:2], weights[:, :, 1::2]
    return bool(np.abs(np.add(first, second, dtype=np.int16)).max(initial=0) <= 128)
