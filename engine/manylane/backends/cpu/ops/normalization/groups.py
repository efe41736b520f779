"""Normalizations over the channels of images."""

from __future__ import annotations

import math

from manylane.backends.cpu.ops.images.cutting import cut
from manylane.backends.cpu.ops.normalization.records import (
    ApplyStep,
    Groups,
    MergeStep,
    MomentsStep,
    ResponseStep,
)
from manylane.backends.cpu.workload import FLOAT, CpuWorkload, Settings
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape, split
from manylane.graph import Layer
from manylane.tracing import maximum, minimum, when

_PIECE_PIXELS = 512
_TILE = 1 << 15


class GroupNormalization(CpuWorkload):
    ops = ("GroupNormalization", "InstanceNormalization")

    @classmethod
    def accepts(cls, layer: Layer) -> bool:
        in_float32 = layer.attributes.get("stash_type") != "float64"
        # The kernel multiplies by a reciprocal, which an `exact` output does not allow.
        suits = layer.attributes["channels_last"] and in_float32 and not layer.output.exact
        return suits and super().accepts(layer)

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        self.steps = [self.use(f"groups.{name}") for name in ("moments", "merge", "apply")]

    def arrange(self, tape: Tape, x: Operand, scale: Operand, bias: Operand) -> Operand:
        y = self.output(tape, x, scale, bias)
        for _ in when(x.count):
            self._emit(tape, x, scale, bias, y)
        return y

    def _emit(self, tape: Tape, x: Operand, scale: Operand, bias: Operand, y: Operand) -> None:
        images, pixels, channels = x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1]
        size = channels // self.attributes.get("num_groups", channels)
        vectors, pieces = -(-channels // self.target.lanes), -(-pixels // _PIECE_PIXELS)
        groups = Groups(pixels, channels, size, _PIECE_PIXELS, pieces, vectors * self.target.lanes)
        found = tape.allocate((images, pieces, 2, groups.padded), FLOAT)
        factors = tape.allocate((images, 2, groups.padded), FLOAT)
        moments, merge, apply = self.steps

        tasks = images * pieces * vectors
        items, chunk = split(tasks, 10 + 2 * minimum(pixels, _PIECE_PIXELS))
        tape.emit(moments, items, MomentsStep(x, found, groups, tasks, chunk))
        tasks = images * channels // size
        items, chunk = split(tasks, 10 + 2 * pieces * size)
        epsilon = self.attributes["epsilon"]
        tape.emit(merge, items, MergeStep(found, scale, factors, epsilon, groups, tasks, chunk))
        items, tiles = cut(images, pixels, channels, _TILE // maximum(channels, 8), _TILE, 0.3)
        tape.emit(apply, items, ApplyStep(x, factors, bias, y, groups, tiles))
        tape.count(6 * x.count, 2 * x.nbytes)


class LocalResponse(CpuWorkload):
    ops = ("LRN",)

    @classmethod
    def accepts(cls, layer: Layer) -> bool:
        """The power is taken by way of a logarithm, so its base has to be positive."""
        return super().accepts(layer) and all(
            layer.attributes[name] > 0 for name in ("alpha", "beta", "bias")
        )

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        self.kernel = self.use("groups.local_response")

    def arrange(self, tape: Tape, x: Operand) -> Operand:
        y = self.output(tape, x)
        for _ in when(x.count):
            images, channels, *spatial = x.shape
            work = 10 + minimum(self.attributes["size"], channels)
            items, tiles = cut(
                images * channels, 1, math.prod(spatial), 1, 8 * _TILE // work, work / 8
            )
            tape.emit(
                self.kernel, items, ResponseStep(x, y, channels, tiles=tiles, **self.attributes)
            )
            tape.count(2 * work * x.count)
        return y
