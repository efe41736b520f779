"""What pools and resizing share: working on 8-bit values."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from manylane.backends.cpu.ops.elementwise.bounds import UNBOUNDED, bounds_of
from manylane.backends.cpu.ops.elementwise.requantization import eight_bit_levels
from manylane.backends.cpu.ops.images.records import Codes
from manylane.backends.cpu.workload import FLOAT, CpuWorkload, Settings
from manylane.backends.native.workload import Fusion
from manylane.graph import DType, Layer, Links
from manylane.tracing import no, where

_LARGEST_GAIN = 1 << 16  # keeps every result far inside an int32


class Requantization(NamedTuple):
    """`gain` is the input's scale over the output's."""

    gain: float
    codes: Codes

    @staticmethod
    def identity(dtype: DType) -> Requantization:
        return Requantization(1.0, Codes(0, 0, np.iinfo(dtype).min, np.iinfo(dtype).max))


class Requantizing(CpuWorkload):
    """An operator on floats that can also take the place of the quantizers around it."""

    def __init__(
        self, layer: Layer, settings: Settings, requantization: Requantization | None = None
    ) -> None:
        super().__init__(layer, settings)
        self.requantizes = requantization is not None
        self.gain, self.codes = requantization or (1.0, Codes())

    def stage(self, first: bool, last: bool) -> tuple[float, Codes]:
        """The gain and the codes of one step in a series."""
        zero_in, zero_out, low, high, _, _ = self.codes
        codes = Codes(zero_in * first, zero_out * last, low, high, no(first), no(last))
        return where(last, self.gain, 1.0), codes

    @property
    def between(self) -> DType:
        """The type of the tensors between the steps of a series."""
        return FLOAT if self.requantizes else self.dtypes[0]

    @classmethod
    def fuse_quantizers(cls, layer: Layer, links: Links) -> Fusion | None:
        """DequantizeLinear, one of `ops`, perhaps a Relu or a Clip, and QuantizeLinear."""
        if layer.op not in cls.ops or not cls.accepts(layer):
            return None
        before = links.producer(layer.operand(0), "DequantizeLinear")
        limiter = links.sole_consumer(layer.output, "Relu", "Clip")
        after = links.sole_consumer((limiter or layer).output, "QuantizeLinear")
        if not before or not after:
            return None
        part = [layer, limiter, after] if limiter else [layer, after]
        if any(t.value is None for each in (before, *part) for t in each.operands[1:]):
            return None
        if not (requantization := _requantization(before, limiter, after)):
            return None
        if links.sole_consumer(before.output):
            part.insert(0, before)
        build = functools.partial(cls, requantization=requantization)
        inputs = [before.operand(0), *layer.inputs[1:]]
        return Fusion(part, layer.op, inputs, after.outputs, layer.attributes, build)


def _requantization(before: Layer, limiter: Layer | None, after: Layer) -> Requantization | None:
    dtype, source, target = after.output.dtype, eight_bit_levels(before), eight_bit_levels(after)
    if dtype not in (np.int8, np.uint8) or before.operand(0).dtype != dtype:
        return None
    if after.operand(1).dtype != FLOAT or after.attributes["precision"] is not None:
        return None
    bounds = bounds_of(limiter) if limiter else UNBOUNDED
    if not source or not target or not bounds:
        return None
    gain, limits = float(source.scale) / float(target.scale), np.iinfo(dtype)
    steps = np.rint([bound / float(target.scale) for bound in bounds])
    low, high = np.clip(steps + target.zero, limits.min, limits.max)
    codes = Codes(source.zero, target.zero, int(low), int(high))
    return Requantization(gain, codes) if gain < _LARGEST_GAIN else None
