"""Fusing products with constant weights, and choosing the algorithm for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from manylane.backends.cpu.ops.products import winograd
from manylane.backends.cpu.ops.products.convolution import Windowed
from manylane.backends.cpu.ops.products.depthwise import Depthwise
from manylane.backends.cpu.ops.products.matmul import Dense
from manylane.backends.cpu.ops.products.recognition import Linear, find_linear
from manylane.backends.cpu.ops.products.transposed import Enlarging, FewFilters, Transposed
from manylane.backends.cpu.ops.products.weighted import Weighted
from manylane.backends.cpu.ops.products.winograd_lines import WinogradLines
from manylane.backends.cpu.weights.choice import WIDENED_FROM_BYTES, fits_half
from manylane.backends.cpu.weights.winograd import LINES, LineFormat, WinogradFormat
from manylane.backends.cpu.workload import Settings
from manylane.backends.native.workload import Fusion
from manylane.graph import Layer, Links


@dataclass
class Builder:
    linear: Linear
    tiles: WinogradFormat | LineFormat | None = None

    def __call__(self, layer: Layer, settings: Settings) -> Weighted:
        linear = self.linear
        if isinstance(self.tiles, WinogradFormat):
            return winograd.Winograd(layer, settings, linear, self.tiles)
        if self.tiles:
            return WinogradLines(layer, settings, linear)
        return self._direct(settings)(layer, settings, linear)

    def works_by_rows(self, settings: Settings) -> bool:
        """Whether its workload is one step, whose items `Settings.by_rows` can keep to a row."""
        kind = None if self.tiles or self.linear.input_scale else self._direct(settings)
        if kind is Depthwise:
            return self.linear.is_depthwise or self.linear.weights.shape[1] > 1
        return kind in (Dense, Windowed)

    def _direct(self, settings: Settings) -> Callable[..., Weighted]:
        linear = self.linear
        if linear.anchor.op == "ConvTranspose":
            return Enlarging if Enlarging.suits(linear, settings.cache_bytes) else Transposed
        for kind in (Depthwise, FewFilters) if linear.is_convolution else ():
            if kind.suits(linear, settings.target.lanes):
                return kind
        in_place = linear.scale is None and not settings.bfloat16 and linear.is_matrix
        return Dense if in_place else Windowed


def fuse_linear(layer: Layer, links: Links) -> Fusion | None:
    linear = find_linear(layer, links)
    if linear is None:
        return None
    inputs = [linear.x, linear.stored, linear.residual, linear.input_scale, linear.input_zero]
    attributes = dict(layer.attributes)
    if linear.activation != "none":
        attributes["activation"] = linear.activation
    if linear.is_gated:
        attributes["gated"] = True
    if np.isfinite(linear.bounds).any():
        attributes["bounds"] = linear.bounds
    return Fusion(linear.part, layer.op, inputs, [linear.y], attributes, Builder(linear))


def grant_winograd(fusions: Sequence[Fusion], settings: Settings) -> None:
    """Winograd's weights are up to four times the size, and all must stay within twice the file's.

    The smallest layers are served first, since they tend to have the most pixels to a weight.
    Weights that float16 holds exactly may grow to three times their size in that type.
    """
    found = [(each, each.build) for each in fusions if isinstance(each.build, Builder)]
    wanting = (_formats_for(builder.linear, settings) for _, builder in found)
    if settings.bfloat16 or not any(map(list, wanting)):
        return
    budget = sum(_spare_bytes(builder.linear) for _, builder in found)
    for fusion, builder in sorted(found, key=lambda each: each[1].linear.weights.size):
        linear = builder.linear
        for each in _formats_for(linear, settings):
            if (extra := each.nbytes(linear.weights) - _plain_bytes(linear)) <= budget:
                builder.tiles, fusion.attributes["winograd"] = each, each.size
                budget -= extra
                break


def _formats_for(linear: Linear, settings: Settings) -> Sequence[WinogradFormat | LineFormat]:
    return [LINES] if WinogradLines.suits(linear) else winograd.formats_for(linear, settings.target)


def _plain_bytes(linear: Linear) -> int:
    size = linear.weights.size
    return size * (4 if linear.scale is None else 1 if size >= WIDENED_FROM_BYTES else 2)


def _spare_bytes(linear: Linear) -> float:
    stored = linear.stored.array
    return stored.nbytes * (1.4 if fits_half(stored) else 1.9) - _plain_bytes(linear)
