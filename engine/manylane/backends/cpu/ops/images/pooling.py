"""Maximum and average pools."""

from __future__ import annotations

import math

import numpy as np

from manylane.backends.cpu.ops.images.cutting import cut
from manylane.backends.cpu.ops.images.quantized import Requantization, Requantizing
from manylane.backends.cpu.ops.images.records import Codes, PoolStep, Slide
from manylane.backends.cpu.workload import FLOAT, Settings
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape
from manylane.graph import Layer
from manylane.limits import MAX_TENSOR_BYTES
from manylane.operators.spatial.pooling import pool_window
from manylane.tracing import branching, maximum, minimum, no, surely, when, where

_LARGEST_WINDOW = 1 << 16  # pixels that one window may span, so that sums of bytes stay exact
_STRIP = 1 << 12  # elements of a strip that stay in the first-level cache
_TILE_READS = 1 << 17
_GLOBAL_ROWS = 512
_RUN = 64
_FLAT = Slide(1, 1, 1, 1, 1, 0, 0, 1)


class Pool(Requantizing):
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

    def arrange(self, tape: Tape, x: Operand) -> Operand:
        channels_last = self.attributes["channels_last"]
        y = self.output(tape, x)
        spatial = x.shape[1:-1] if channels_last else x.shape[2:]
        axes = [] if self.op.startswith("Global") else self._slides(spatial)
        # With channels first, each plane is an image of one channel.
        outer, inner = (x.shape[:1], x.shape[-1:]) if channels_last else (x.shape[:2], ())
        images, channels = math.prod(outer), math.prod(inner)
        for _ in when(y.count):
            if all(map(_covers_axis, axes)):
                pixels = minimum(math.prod(spatial), MAX_TENSOR_BYTES)  # which bounds the rounds
                self._pool_whole(tape, x, y, (images, pixels, channels), pixels, first=True)
            else:
                self._emit(tape, x, y, images, channels, axes, *self.stage(True, True))
            tape.count(math.prod(axis.kernel for axis in axes) * y.count if axes else x.count)
        return y

    def _slides(self, spatial: tuple[int, ...]) -> list[Slide]:
        padded, slides = self.attributes.get("count_include_pad"), []
        window = branching(lambda: pool_window(spatial, **self.attributes))
        for size, kernel, stride, gap, before, after, output in zip(spatial, *window, strict=True):
            low, high = (-before, size + after) if padded else (0, size)
            slides.append(Slide(size, output, kernel, stride, gap, before, low, high))
        return slides

    def _pool_whole(
        self, tape: Tape, x: Operand, y: Operand, shape: tuple[int, ...], total: int, first: bool
    ) -> None:
        """Reduces each image of `total` pixels to one, in enough rounds to keep items short."""
        images, pixels, channels = shape
        # Narrow pixels are laid side by side, to give the kernel runs of several vectors.
        abreast = 1
        for count in range(2, _RUN + 1):
            if surely((count - 1) * channels >= _RUN):
                break
            abreast = where(((count - 1) * channels < _RUN) & (pixels % count == 0), count, abreast)
        rows = pixels // abreast
        left, taps = (
            maximum(rows - 1, 0) // _GLOBAL_ROWS + 1,
            minimum(maximum(rows, 1), _GLOBAL_ROWS),
        )
        # No tap counts, which leaves sums to be divided once, by `total`.
        axes = [
            Slide(rows, left, taps, taps, 1, 0, 0, 0),
            Slide(abreast, 1, abreast, 1, 1, 0, 0, 0),
        ]
        for _ in when(left == 1):
            self._emit(tape, x, y, images, channels, axes, *self.stage(first, True), total)
        for _ in when(left != 1):
            sums = tape.allocate((images, left, channels), self.between)
            self._emit(tape, x, sums, images, channels, axes, *self.stage(first, False))
            self._pool_whole(tape, sums, y, sums.shape, total, first=False)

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
        fewest: int = 1,
    ) -> None:
        depth, height, width = (_FLAT, _FLAT, *axes)[-3:]
        above, span = depth.kernel * height.kernel, (width.kernel - 1) * width.dilation + 1
        pixels, most = minimum(_STRIP, _TILE_READS // above) // channels, _TILE_READS // above
        columns = minimum(maximum(pixels, 2 * span) - span, most // channels) // width.stride
        columns = minimum(columns + 1, _TILE_READS // (width.kernel * maximum(channels, 8)))
        reads = above * where(width.output > 1, minimum(width.stride, span), span) + width.kernel
        rows, block = images * depth.output * height.output, _TILE_READS // (above * span)
        items, tiles = cut(rows, width.output, channels, columns, block, reads / 8, self.by_rows)
        step = PoolStep(x, y, x.count, gain, fewest, codes, tiles, depth, height, width)
        tape.emit(self.kernel, items, step)


def _covers_axis(axis: Slide) -> bool:
    is_one = (axis.output == 1) & (axis.dilation == 1)
    return surely(is_one & (axis.kernel == axis.size) & no(axis.before))


def _changes_nothing(requantization: Requantization) -> bool:
    gain, codes = requantization
    return gain == 1 and codes.zero_in == codes.zero_out and codes.high - codes.low == 255
