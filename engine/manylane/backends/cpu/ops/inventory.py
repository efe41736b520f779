"""The closed list: every kernel that any model can need on a target, and no model needs another.

An option belongs here only if choosing it at run time would slow an inner loop.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from manylane.backends.cpu.isa import Target
from manylane.backends.cpu.ops.blocks.records import BITS
from manylane.backends.cpu.ops.computed.records import PACKED_VECTORS
from manylane.backends.cpu.ops.elementwise.signatures import NUMBERS, signatures
from manylane.backends.cpu.ops.normalization.records import KINDS
from manylane.backends.cpu.ops.products.records import (
    ACTIVATIONS,
    ANY_WINDOW,
    NARROW_GROUPS,
    NARROW_WINDOWS,
    SHARED_WINDOWS,
)
from manylane.backends.cpu.ops.recurrent.records import GATES
from manylane.backends.cpu.ops.reductions.records import FOLDS, RANGE_TYPES
from manylane.backends.cpu.toolchain.kernel import Kernel, Option, find_kernel
from manylane.backends.cpu.toolchain.linker import ROUTINES
from manylane.backends.cpu.weights.choice import formats_of
from manylane.backends.cpu.weights.formats import Format
from manylane.errors import InternalError

_Variants: TypeAlias = Iterator[tuple[str, dict[str, Option]]]

_BOTH, _SIZES, _BYTES = (False, True), (1, 2, 4, 8), ("int8", "uint8")
_WITHOUT_OPTIONS = """
    attention.attention calibration.multiply calibration.read chain.chain copy.copy
    refill.refill thin.few_columns thin.few_rows
    dynamic.quantize dynamic.quantize_rows dynamic.ranges forest.walk gather.slices
    groups.apply groups.local_response groups.merge groups.moments lookup.lookup matrices.multiply
    bytewise.border bytewise.join bytewise.strided bytewise.triangle overlap.overlap
    ranking.top_k rotary.rotate sampling.sample winograd.convolve winograd_lines.convolve
    appending.append banding.run decoding.attend table.decode
    bisection.count_grams bisection.look_up scatter.slices
"""


@functools.cache
def inventory(target: Target) -> dict[Kernel, None]:
    """The slowest to compile come first, so that the cores finish together."""
    variants = itertools.chain(
        _products(target),
        _each("blockwise.multiply", bits=BITS, rounded=_BOTH),
        _images(),
        _each("grouping.stage", bits=BITS, rounded=_BOTH),
        _each("recurrent.recur", cell=[*GATES], activation=("tanh", "relu")),
        _each("lines.normalize", kind=KINDS),
        *map(_each, [*_WITHOUT_OPTIONS.split(), *ROUTINES.values()]),
        _each("transpose.tiled", itemsize=_SIZES),
        _each("gather.columns", itemsize=_SIZES),
        _each("gather.elements", itemsize=_SIZES),
        _each("scatter.elements", itemsize=_SIZES),
        _reductions(),
        _elementwise(),
    )
    return dict.fromkeys(find_kernel(target, name, **options) for name, options in variants)


def listed_kernel(target: Target, name: str, **options: Option) -> Kernel:
    kernel = find_kernel(target, name, **options)
    if kernel not in inventory(target):
        raise InternalError(f"the kernel {kernel} is not in the inventory")
    return kernel


def _each(name: str, **choices: Sequence[Option]) -> _Variants:
    """Every combination of the choices."""
    for chosen in itertools.product(*choices.values()):
        yield name, dict(zip(choices, chosen, strict=True))


def _products(target: Target) -> _Variants:
    formats = formats_of(target)
    for kind in formats:
        yield from map(kind.kernel, kind.tiles(target))
    depthwise: list[tuple[bool, int, Sequence[tuple[int, ...]], Sequence[bool]]]
    depthwise = [(False, 1, SHARED_WINDOWS, _BOTH), (True, 1, NARROW_WINDOWS, _BOTH)]
    depthwise += [(False, n, NARROW_WINDOWS, (False,)) for n in NARROW_GROUPS if n < target.lanes]
    for narrow, group, windows, integers in depthwise:
        for taps, stride, gap in (*windows, ANY_WINDOW):
            window = {"taps": [taps], "stride": [stride], "dilation": [gap], "group": [group]}
            yield from _each("depthwise.depthwise", narrow=[narrow], integers=integers, **window)
    for kind in formats:
        yield "matrices.windows", {"staged": kind.inputs.name, "paired": kind.is_paired}
    computed = [Format.FLOAT32.best_tile(target, n * target.lanes) for n in PACKED_VECTORS]
    yield from _each("matrices.pack", vectors=[tile.vectors for tile in computed])
    yield from _each("activations.activate", function=ACTIVATIONS)
    narrow_too = (False,) if target.byte_dot else _BOTH
    for size, narrowness in ((2, narrow_too), (4, (False,))):
        yield from _each("winograd.spread", size=[size], integers=narrowness)
        yield from _each("winograd.gather", size=[size], in_bytes=narrowness)


def _images() -> _Variants:
    yield from _each("pooling.pool", average=_BOTH, dtype=["float32"], requantizes=[False])
    yield from _each("pooling.pool", average=_BOTH, dtype=_BYTES, requantizes=[True])
    yield from _each("pooling.pool", average=[False], dtype=_BYTES, requantizes=[False])
    yield from _each("resize.resize", dtype=("float32", *_BYTES))


def _reductions() -> _Variants:
    for fold in FOLDS:
        yield "folding.fold", fold._asdict()
    yield from _each("search.extreme", dtype=NUMBERS, smallest=_BOTH, last=_BOTH)
    yield from _each("sequence.running_sum", dtype=NUMBERS)
    yield from _each("sequence.arithmetic", dtype=RANGE_TYPES)


def _elementwise() -> _Variants:
    for operation, operands, result in signatures():
        yield "operations.apply", {"operation": operation, "operands": operands, "result": result}
    pairs = [*map(" ".join, itertools.product(_BYTES, _BYTES))]
    yield from _each(
        "operations.requantize", operation=("Add", "Mul", "Sub"), operands=pairs, result=_BYTES
    )
