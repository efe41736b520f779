"""Resize, as one step for each axis or pair of adjacent axes that changes."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from manylane.backends.cpu.geometry import Stretch
from manylane.backends.cpu.layout import SCRATCH_BYTES
from manylane.backends.cpu.lowering.images import Requantization, TiledWorkload, cut
from manylane.backends.cpu.tape import Operand, Tape, known
from manylane.backends.cpu.workload import FLOAT, Fusion, Settings
from manylane.errors import ModelError
from manylane.graph import Layer, Links
from manylane.operators.application import check_size
from manylane.operators.resize import Sampling, samplings

_STRIPS = 1 << 12  # the floats of all strips together, which stay in the first-level cache
_MOST_TAPS = SCRATCH_BYTES // 1024


class _Table(NamedTuple):
    stretch: Stretch
    indices: Operand
    weights: Operand


_UNCHANGED = _Table(Stretch(1, 1, 1), known([0]), known(np.ones(1, FLOAT)))


class Resize(TiledWorkload):
    ops = ("Resize",)

    @classmethod
    def accepts(cls, layer: Layer) -> bool:
        dtype, roi = layer.output.dtype, layer.input(1)
        if _crops(layer):
            # Positions outside are blended like any other, so they must survive a weight of zero.
            infinite = math.isinf(layer.attributes["extrapolation_value"])
            return dtype == FLOAT and not infinite and (roi is None or roi.value is not None)
        copies = layer.attributes["mode"] == "nearest"
        return dtype == FLOAT or (copies and dtype in (np.int8, np.uint8))

    @classmethod
    def fuse_quantizers(cls, layer: Layer, links: Links) -> Fusion | None:
        if layer.op not in cls.ops or _crops(layer):
            return None
        return super().fuse_quantizers(layer, links)

    def __init__(
        self, layer: Layer, settings: Settings, requantization: Requantization | None = None
    ) -> None:
        dtype = layer.output.dtype
        if dtype != FLOAT and not requantization:
            requantization = Requantization.identity(dtype)
        super().__init__(layer, settings, requantization)
        self.kernel = self.use("resize.resize", dtype=dtype.name)

    def plan(self, tape: Tape, *inputs: Any) -> Operand:
        x, shape = inputs[0], self.shapes(*inputs)[0]
        if 0 in shape:
            return tape.allocate(shape, x.dtype)
        check_size(shape, x.dtype.itemsize)
        values = [None if each is None else each.value for each in inputs[1:]]
        found = samplings(x.shape, *values, **self.attributes)
        tables = {each.axis: _table(each, x.shape[each.axis]) for each in found}
        if not tables:  # the values may still have to be requantized
            return self._emit(tape, x, (1, x.count), 0, _UNCHANGED, _UNCHANGED, True, True).view(
                shape
            )
        steps = []
        while tables:
            axis = max(tables)
            steps.append((axis, tables.pop(axis - 1, _UNCHANGED), tables.pop(axis, _UNCHANGED)))
        y = x
        for index, (axis, down, across) in enumerate(steps):
            start = axis if down is _UNCHANGED else axis - 1
            partly = (*x.shape[:start], *shape[start:])
            last = index == len(steps) - 1
            y = self._emit(tape, y, partly, axis, down, across, index == 0, last)
        tape.count(2 * y.count * sum(each.indices.shape[1] for each in found))
        return y

    def _emit(
        self,
        tape: Tape,
        x: Operand,
        shape: tuple[int, ...],
        axis: int,
        down: _Table,
        across: _Table,
        first: bool,
        last: bool,
    ) -> Operand:
        y, gain, codes = self.stage(tape, shape, first, last)
        height, width, channels = down.stretch, across.stretch, math.prod(shape[axis + 1 :])
        strip = _STRIPS // max(height.taps, width.taps // 4)
        fresh_rows = min(height.size / height.output, height.taps)
        value_ns = (height.taps + fresh_rows * width.taps * (1 + 8 / channels)) / 24
        rows = math.prod(shape[:axis])
        items, tiles = cut(rows, width.output, channels, strip // channels, strip, value_ns)
        tape.emit(
            self.kernel,
            items,
            x=x,
            y=y,
            size=x.count,
            gain=gain,
            outside=self.attributes["extrapolation_value"],
            codes=codes,
            tiles=tiles,
            height=height,
            width=width,
            row_indices=down.indices,
            row_weights=down.weights,
            column_indices=across.indices,
            column_weights=across.weights,
        )
        return y


def _crops(layer: Layer) -> bool:
    return layer.attributes["coordinate_transformation_mode"] == "tf_crop_and_resize"


def _table(sampling: Sampling, size: int) -> _Table:
    (output, taps), weights = sampling.indices.shape, sampling.weights.astype(FLOAT)
    if taps > _MOST_TAPS:
        raise ModelError(f"antialiasing needs {taps:,} taps, and the limit is {_MOST_TAPS:,}")
    if sampling.outside.any():
        sampling.indices[sampling.outside] = -1
        weights[sampling.outside] = np.arange(taps) == 0
    return _Table(Stretch(size, output, taps), known(sampling.indices), known(weights))
