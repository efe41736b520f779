"""Maximum and average pools."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from manylane.backends.cpu.geometry import Codes, Slide
from manylane.backends.cpu.lowering.images import Requantization, TiledWorkload, cut
from manylane.backends.cpu.tape import Operand, Tape
from manylane.backends.cpu.workload import FLOAT, Settings
from manylane.graph import Layer
from manylane.operators.operands import split_channels
from manylane.operators.pooling import pool_window

_LARGEST_WINDOW = 1 << 16  # pixels that one window may span, so that sums of bytes stay exact
_STRIP = 1 << 12  # elements of a strip that stay in the first-level cache
_TILE_READS = 1 << 17
_GLOBAL_ROWS = 512
_FLAT = Slide(1, 1, 1, 1, 1, 0, 0, 1)


class Pool(TiledWorkload):
    ops = ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")

    @classmethod
    def accepts(cls, layer: Layer) -> bool:
        kernel = layer.attributes.get("kernel_shape", ())
        gaps = layer.attributes.get("dilations") or (1,) * len(kernel)
        span = math.prod((size - 1) * gap + 1 for size, gap in zip(kernel, gaps, strict=False))
        return (
            layer.output.dtype in (FLOAT, np.int8, np.uint8)
            and len(layer.outputs) == 1
            and len(kernel) <= 3
            and span <= _LARGEST_WINDOW
        )

    def __init__(
        self, layer: Layer, settings: Settings, requantization: Requantization | None = None
    ) -> None:
        average, dtype = "Average" in layer.op, layer.output.dtype
        if requantization and not average and _changes_nothing(requantization):
            requantization = None
        super().__init__(layer, settings, requantization)
        self.kernel = self.use(
            "pooling.pool", average=average, dtype=dtype.name, requantizes=self.requantizes
        )

    def plan(self, tape: Tape, *inputs: Any) -> Operand:
        x, channels_last = inputs[0], self.attributes["channels_last"]
        split_channels(x.shape, channels_last)
        spatial = x.shape[1:-1] if channels_last else x.shape[2:]
        axes = [] if self.op.startswith("Global") else self._slides(spatial)
        output = [axis.output for axis in axes] or [1] * len(spatial)
        # With channels first, each plane is an image of one channel.
        outer, inner = (x.shape[:1], x.shape[-1:]) if channels_last else (x.shape[:2], ())
        shape, images, channels = (*outer, *output, *inner), math.prod(outer), math.prod(inner)
        if 0 in shape:
            return tape.allocate(shape, x.dtype)
        if all(map(_covers_axis, axes)):
            y = self._pool_whole(tape, x, images, math.prod(spatial), channels).view(shape)
        else:
            y, gain, codes = self.stage(tape, shape, True, True)
            self._emit(tape, x, y, images, channels, axes, gain, codes)
        tape.count(math.prod(axis.kernel for axis in axes) * y.count or x.count)
        return y

    def _slides(self, spatial: tuple[int, ...]) -> list[Slide]:
        padded, slides = self.attributes.get("count_include_pad"), []
        window = pool_window(spatial, **self.attributes)
        for size, kernel, stride, gap, before, after, output in zip(spatial, *window, strict=True):
            low, high = (-before, size + after) if padded else (0, size)
            slides.append(Slide(size, output, kernel, stride, gap, before, low, high))
        return slides

    def _pool_whole(
        self, tape: Tape, x: Operand, images: int, pixels: int, channels: int
    ) -> Operand:
        """Reduces each image to one pixel, in as many rounds as keep the items short."""
        total, first, last = pixels, True, False
        while not last:
            # Narrow pixels are laid side by side, to give the kernel runs of several vectors.
            abreast = next(n for n in range(-(-64 // channels), 0, -1) if pixels % n == 0)
            rows = pixels // abreast
            pixels = max(-(-rows // _GLOBAL_ROWS), 1)
            last, taps = pixels == 1, min(max(rows, 1), _GLOBAL_ROWS)
            # No tap counts, which leaves sums to be divided once, by way of the gain.
            axes = [
                Slide(rows, pixels, taps, taps, 1, 0, 0, 0),
                Slide(abreast, 1, abreast, 1, 1, 0, 0, 0),
            ]
            y, gain, codes = self.stage(tape, (images, pixels, channels), first, last)
            if last and "Average" in self.op:
                gain = gain / total if total else math.nan
            self._emit(tape, x, y, images, channels, axes, gain, codes)
            x, first = y, False
        return x

    def _emit(
        self,
        tape: Tape,
        x: Operand,
        y: Operand,
        images: int,
        channels: int,
        axes: list[Slide],
        gain: float,
        codes: Codes,
    ) -> None:
        depth, height, width = (_FLAT, _FLAT, *axes)[-3:]
        above, span = depth.kernel * height.kernel, (width.kernel - 1) * width.dilation + 1
        pixels = min(_STRIP, _TILE_READS // above) // channels
        columns = (
            min(max(pixels, 2 * span) - span, _TILE_READS // above // channels) // width.stride
        )
        columns = min(columns + 1, _TILE_READS // (width.kernel * max(channels, 8)))
        reads = above * (min(width.stride, span) if width.output > 1 else span) + width.kernel
        rows, block = images * depth.output * height.output, _TILE_READS // (above * span)
        items, tiles = cut(rows, width.output, channels, columns, block, reads / 8)
        tape.emit(
            self.kernel,
            items,
            x=x,
            y=y,
            size=x.count,
            gain=gain,
            codes=codes,
            tiles=tiles,
            depth=depth,
            height=height,
            width=width,
        )


def _covers_axis(axis: Slide) -> bool:
    return axis.output == axis.dilation == 1 and axis.kernel == axis.size and not axis.before


def _changes_nothing(requantization: Requantization) -> bool:
    gain, codes = requantization
    return gain == 1 and codes.zero_in == codes.zero_out and codes.high - codes.low == 255
