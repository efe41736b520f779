"""Resize, as one step for each axis or pair of adjacent axes that changes."""

from __future__ import annotations

import math

import numpy as np

from manylane.backends.cpu.ops.images.cutting import cut
from manylane.backends.cpu.ops.images.quantized import Requantization, Requantizing
from manylane.backends.cpu.ops.images.records import ResizeStep, Sampler, SampleStep, Stretch
from manylane.backends.cpu.workload import FLOAT, Settings
from manylane.backends.native.operands import Operand, known
from manylane.backends.native.tape import Tape, split
from manylane.backends.native.workload import Fusion
from manylane.executable.layout import SCRATCH_BYTES
from manylane.graph import Layer, Links
from manylane.operators import OPERATORS
from manylane.operators.spatial.resize import Stretching, changing_axes, reach
from manylane.tracing import branching, maximum, minimum, require, when, where
from manylane.tracing.word import real

_STRIPS = 1 << 12  # the floats of all strips together, which stay in the first-level cache
_INT64, _TRANSFORMATION = np.dtype(np.int64), "coordinate_transformation_mode"
_MOST_TAPS = SCRATCH_BYTES // 1024


_UNCHANGED = Stretch(1, 1, 1, known([0]), known(np.ones(1, FLOAT)))


class Resize(Requantizing):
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
        self.sample = self.use("sampling.sample")

    def arrange(self, tape: Tape, x: Operand, *others: Operand | None) -> Operand:
        y = self.output(tape, x, *others)
        stretches = branching(lambda: changing_axes(x, *others, **self.attributes))
        for _ in when(y.count):
            tables = {each.axis: self._table(tape, each) for each in stretches}
            tape.count(2 * y.count * sum(each.taps for each in tables.values()))
            if not tables:  # the values may still have to be requantized
                self._emit(tape, x, y.view((1, y.count)), 0, _UNCHANGED, _UNCHANGED, True, True)
            source = x
            while tables:
                across = tables.pop(axis := max(tables))
                down = tables.pop(axis - 1, _UNCHANGED)
                start = axis if down is _UNCHANGED else axis - 1
                partly = (*x.shape[:start], *y.shape[start:])
                target = tape.allocate(partly, self.between) if tables else y
                self._emit(tape, source, target, axis, down, across, source is x, target is y)
                source = target
        return y

    def _table(self, tape: Tape, each: Stretching) -> Stretch:
        """Adds the step that finds the source elements, and their weights, along one axis."""
        options, choices = self.attributes, OPERATORS["Resize"].choices
        squeeze, taps = reach(each, options["mode"], options["antialias"])
        taps = where(each.is_unchanged, 1, taps)
        require(
            taps <= _MOST_TAPS,
            lambda: f"antialiasing needs {taps:,} taps, and the limit is {_MOST_TAPS:,}",
        )
        indices, weights = (tape.allocate((each.length, taps), x) for x in (_INT64, FLOAT))
        items, chunk = split(each.length, 10 + 5 * taps)
        rounding = options["nearest_mode"]
        sampler = Sampler._make(
            (
                *[choices[key].index(options[key]) for key in ("mode", _TRANSFORMATION)],
                rounding in ("ceil", "round_prefer_floor"),
                bool(options["exclude_outside"]),
                bool(options["exclude_outside"] or options["antialias"]),
                each.is_unchanged,
                taps,
                chunk,
            )
        )
        shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
        terms = [*map(real, (*each[1:], squeeze, options["cubic_coeff_a"], shift))]
        tape.emit(self.sample, items, SampleStep(terms, sampler, indices, weights))
        return Stretch(each.size, each.length, taps, indices, weights)

    def _emit(
        self,
        tape: Tape,
        x: Operand,
        y: Operand,
        axis: int,
        height: Stretch,
        width: Stretch,
        first: bool,
        last: bool,
    ) -> None:
        shape, (gain, codes) = y.shape, self.stage(first, last)
        channels = math.prod(shape[axis + 1 :])
        strip = _STRIPS // maximum(height.taps, width.taps // 4)
        fresh_rows = minimum(height.size / height.output, height.taps)
        value_ns = (height.taps + fresh_rows * width.taps * (1 + 8 / channels)) / 24
        rows = math.prod(shape[:axis])
        items, tiles = cut(rows, width.output, channels, strip // channels, strip, value_ns)
        outside = self.attributes["extrapolation_value"]
        tape.emit(
            self.kernel,
            items,
            ResizeStep(x, y, x.count, gain, outside, codes, tiles, height, width),
        )


def _crops(layer: Layer) -> bool:
    return layer.attributes[_TRANSFORMATION] == "tf_crop_and_resize"
