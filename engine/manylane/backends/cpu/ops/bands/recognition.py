"""Finding chains of layers that pass large images on, and that can work row by row."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from manylane.backends.cpu.ops.bands.cutting import Rows, choose_band
from manylane.backends.cpu.ops.bands.lowering import TO_FIRST, TO_LAST, Bands, Link
from manylane.backends.cpu.ops.bands.records import MOST_STAGES, MOST_VIEWS, Reach
from manylane.backends.cpu.ops.elementwise.instructions import QUANTIZERS, TYPES
from manylane.backends.cpu.ops.products.fusion import Builder
from manylane.backends.cpu.workload import CpuWorkload, Settings
from manylane.backends.native.workload import Fusion
from manylane.graph import Layer, Links, Tensor
from manylane.operators.spatial.pooling import pool_window
from manylane.operators.spatial.windows import Window, window

_NARROWEST = 24
"""Pixels. Shorter rows make for short tiles."""
_ELEMENT_WORK = 8
"""What it costs to produce an element at all, in operations."""
_LEAST_SAVED = 2
"""Caches' worth of results between the stages. Less traffic hides behind the arithmetic."""
_LONGEST_LINE = 1 << 16


def fuse_bands(
    layers: Sequence[Layer],
    links: Links,
    builder_of: Callable[[Layer], Callable[..., CpuWorkload] | None],
    settings: Settings,
) -> Iterator[Fusion]:
    """`layers` are in running order, with their other fusions made."""
    link, taken = functools.cache(lambda x: _link(x, builder_of(x), settings)), set[Layer]()
    for layer in layers:
        if layer in taken or not _is_large(layer.output, settings) or not (first := link(layer)):
            continue
        chain, band = [first], 0
        while len(chain) < MOST_STAGES and (reader := _next(chain[-1].layer, links, settings)):
            if reader in taken or not (last := link(reader)) or not _follows(last, chain[-1]):
                break
            if not (rows := choose_band([x.rows for x in (*chain, last)], settings.cache_bytes)):
                break
            chain, band = [*chain, last], rows
        saved = sum(each.rows.height * each.rows.nbytes for each in chain[:-1])
        if saved >= _LEAST_SAVED * settings.cache_bytes:
            taken.update(each.layer for each in chain)
            yield _fusion(chain, band)


def _follows(link: Link, before: Link) -> bool:
    """Whether the rows that it reaches for are all that it reads of the result before it."""
    if link.has_windows and before.layer.output in link.layer.inputs[1:]:
        return False
    return link.rows.reach.size == before.rows.height and _order(link.layer) != TO_LAST


def _fusion(chain: Sequence[Link], band: int) -> Fusion:
    part = [each.layer for each in chain]
    made = {layer.output for layer in part}
    inputs = [x for layer in part for x in layer.inputs if x not in made]
    main = max(chain, key=lambda each: each.rows.height * each.rows.work).layer
    attributes = {"stages": tuple(layer.op for layer in part), "band": band}
    build = functools.partial(Bands, chain=chain, band=band)
    return Fusion(part, main.op, inputs, part[-1].outputs, attributes, build)


def _next(layer: Layer, links: Links, settings: Settings) -> Layer | None:
    goes_on = _is_large(layer.output, settings) and _order(layer) != TO_FIRST
    return links.sole_consumer(layer.output) if goes_on else None


def _is_image(x: Tensor) -> bool:
    return len(x.shape or ()) == 4 and all(type(dim) is int and dim > 0 for dim in x.dims[1:])


def _is_large(x: Tensor, settings: Settings) -> bool:
    """Beside another of its size, it would not stay in the cache."""
    return _is_image(x) and 2 * math.prod(x.dims[1:]) * x.dtype.itemsize >= settings.cache_bytes


def _order(layer: Layer) -> tuple[int, ...] | None:
    return tuple(layer.attributes["perm"] or ()) if layer.op == "Transpose" else None


def _link(
    layer: Layer, build: Callable[..., CpuWorkload] | None, settings: Settings
) -> Link | None:
    """The layer as a stage, if it can be one."""
    y, varying = layer.output, [x for x in layer.operands if x.value is None]
    if not build or len(layer.outputs) > 1 or not 0 < len(varying) < MOST_VIEWS:
        return None
    if not all(_is_image(x) and x.dims[0] == y.dims[0] for x in (y, *varying)):
        return None
    if not (found := _work_and_window(layer, build, settings)):
        return None
    shape: Any = layer.operand(0).dims if _order(layer) == TO_FIRST else y.dims
    (work, windows), (_, height, width, channels) = found, shape
    reach = Reach(height)
    if windows:
        span = (windows.kernel[0] - 1) * windows.dilations[0] + 1
        reach = Reach(int(varying[0].dims[1]), windows.strides[0], windows.before[0], span)
    elif not _order(layer) and any(x.dims[1] not in (1, height) for x in varying):
        return None
    count = width * channels
    rows = Rows(height, count * y.dtype.itemsize, count * (work + _ELEMENT_WORK), reach)
    return Link(layer, build, rows, windows is not None) if width >= _NARROWEST else None


def _work_and_window(
    layer: Layer, build: Callable[..., CpuWorkload], settings: Settings
) -> tuple[int, Window | None] | None:
    """Operations for an element, if one step computes it from its own pixel or from a window."""
    x, attributes = layer.operand(0), layer.attributes
    if isinstance(build, Builder):
        linear = build.linear
        if (
            not build.works_by_rows(settings)
            or 4 * linear.stored.array.nbytes > settings.cache_bytes
        ):
            return None
        work, taps = 2 * linear.weights.size // linear.channels, linear.weights.shape[2:]
        return work, None if linear.is_matrix else window(x.dims[1:-1], taps, **linear.sliding)
    if layer.op in ("MaxPool", "AveragePool") and attributes["channels_last"]:
        return math.prod(attributes["kernel_shape"]), pool_window(x.dims[1:-1], **attributes)
    if layer.op == "Concat" and attributes["axis"] in (3, -1):
        return (0, None) if all(each.value is None for each in layer.operands) else None
    if layer.op in ("LayerNormalization", "RMSNormalization") and attributes["axis"] in (3, -1):
        return (5, None) if x.value is None and int(x.dims[3]) <= _LONGEST_LINE else None
    if _order(layer) in (TO_FIRST, TO_LAST):
        return 0, None
    ops = attributes.get("chain", (layer.op,))
    constants = [each for each in layer.operands if each.value is not None]
    # A quantizer's parameters may lie along any axis, and other constants end at the last.
    along = 1 if any(op in QUANTIZERS for op in ops) else layer.output.dims[3]
    is_alike = all(x.size == 1 or x.size == x.dims[-1] == along for x in constants)
    return (len(ops), None) if layer.op in TYPES and is_alike else None
