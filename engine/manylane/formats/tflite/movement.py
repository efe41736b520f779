"""Operators that rearrange elements, or make tensors from shapes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from manylane.errors import ModelError
from manylane.formats.tflite.conversions import saturate
from manylane.formats.tflite.emitter import END, TRANSLATIONS, Emitter, translates, zero_of
from manylane.graph import Tensor
from manylane.operators.arguments import is_float, normalize_axis

TRANSLATIONS |= {
    "BROADCAST_TO": lambda emit, x, shape: emit.move("Expand", x, emit.cast(shape)),
    "FILL": lambda emit, shape, value: emit.move("Expand", value, emit.cast(shape)),
    "RANK": lambda emit, x: Tensor.constant(np.array(emit.rank(x))),
    "SHAPE": lambda emit, x: emit.dims(x),
    "TILE": lambda emit, x, repeats: emit.move("Tile", x, emit.cast(repeats)),
    "ZEROS_LIKE": lambda emit, x: emit.raw("Expand", np.zeros((), x.dtype), emit.dims(x)),
}


@translates("RANGE")
def range_(emit: Emitter, start: Tensor, limit: Tensor, step: Tensor) -> Tensor:
    """Floats are counted, and added up, in their own precision."""
    start, limit, step = (emit.reshape(x) for x in (start, limit, step))
    if not is_float(start.dtype):
        return emit("Range", start, limit, step)
    count = emit("Ceil", emit("Div", emit("Sub", limit, start), step))
    positions = emit("Range", 0, saturate(emit, count, np.dtype(np.int64)), 1)
    return emit("CumSum", emit("Where", emit("Equal", positions, 0), start, step), np.array(0))


@translates("RESHAPE")
def reshape(
    emit: Emitter, x: Tensor, shape: Tensor | None = None, *, new_shape: tuple[int, ...] = ()
) -> Tensor:
    if shape is not None and emit.rank(shape) == 1 and (shape.dtype == np.int32 or not new_shape):
        return emit.reshape(x, shape)
    return emit.reshape(x, *(() if new_shape == (0,) else new_shape))  # an old way to say "scalar"


@translates("SQUEEZE")
def squeeze(emit: Emitter, x: Tensor, *, axes: tuple[int, ...] = ()) -> Tensor:
    return emit.move("Squeeze", x, sorted({normalize_axis(a, emit.rank(x)) for a in axes}) or None)


@translates("EXPAND_DIMS")
def expand_dims(emit: Emitter, x: Tensor, axis: Tensor) -> Tensor:
    return emit.move("Unsqueeze", x, emit.cast(emit.reshape(axis, 1)))


@translates("TRANSPOSE")
def transpose(emit: Emitter, x: Tensor, order: Tensor) -> Tensor:
    axes = emit.numbers(order, "permutation")
    return emit.transpose(x, *(normalize_axis(axis, len(axes)) for axis in axes))


@translates("CONCATENATION")
def concatenation(
    emit: Emitter, first: Tensor, *rest: Tensor, axis: int = 0, activation: int = 0
) -> Tensor:
    parts = [emit.quantize(part, emit.outputs[0]) for part in (first, *rest)]
    return emit.activate(emit.move("Concat", *parts, axis=axis), activation)


@translates("PACK")
def pack(emit: Emitter, first: Tensor, *rest: Tensor, axis: int = 0) -> Tensor:
    parts = [emit.move("Unsqueeze", x, [axis]) for x in (first, *rest)]
    return emit.move("Concat", *parts, axis=axis)


@translates("UNPACK")
def unpack(emit: Emitter, x: Tensor, *, axis: int = 0) -> list[Tensor]:
    parts = _split(emit, x, [1] * len(emit.outputs), axis)
    return [emit.move("Squeeze", part, [axis]) for part in parts]


@translates("SPLIT")
def split(emit: Emitter, axis: Tensor, x: Tensor) -> list[Tensor]:
    number, count = emit.axis(axis), len(emit.outputs)
    size = emit("Div", emit.dim(x, number), count)
    return _split(emit, x, emit.vector(*[size] * count), number)


@translates("SPLIT_V")
def split_v(emit: Emitter, x: Tensor, sizes: Tensor, axis: Tensor) -> list[Tensor]:
    number, sizes = emit.axis(axis), emit.cast(emit.settled(sizes))
    if sizes.value is None or -1 in sizes.value:  # -1 takes whatever is left
        rest = emit("Sub", emit.dim(x, number), emit("Add", emit("ReduceSum", sizes), 1))
        sizes = emit("Where", emit("Equal", sizes, -1), rest, sizes)
    return _split(emit, x, sizes, number)


def _split(emit: Emitter, x: Tensor, sizes: Tensor | list[int], axis: int) -> list[Tensor]:
    parts = emit.several("Split", len(emit.outputs), x, sizes, axis=axis)
    for part in parts:
        part.quantization = x.quantization
    return parts


@translates("REVERSE_V2")
def reverse(emit: Emitter, x: Tensor, axes: Tensor) -> Tensor:
    named = emit.numbers(axes, "axis")
    return emit.move("Slice", x, [-1] * len(named), [-END] * len(named), named, [-1] * len(named))


@translates("REVERSE_SEQUENCE")
def reverse_sequence(
    emit: Emitter, x: Tensor, lengths: Tensor, *, time_axis: int = 0, batch_axis: int = 0
) -> Tensor:
    order = [time_axis, batch_axis]
    order += [axis for axis in range(emit.rank(x)) if axis not in order]
    x = emit.move("ReverseSequence", emit.transpose(x, *order), emit.cast(lengths))
    return emit.transpose(x, *np.argsort(order).tolist())


@translates("PAD", "PADV2")
def pad(emit: Emitter, x: Tensor, paddings: Tensor, value: Tensor | None = None) -> Tensor:
    filler = zero_of(x) if value is None else emit.reshape(value)
    return emit.move("Pad", x, _pads(emit, paddings), filler)


@translates("MIRROR_PAD")
def mirror_pad(emit: Emitter, x: Tensor, paddings: Tensor, *, symmetric: int = 0) -> Tensor:
    if symmetric not in (0, 1):
        raise ModelError(f"its mode is number {symmetric}")
    if not symmetric:
        return emit.move("Pad", x, _pads(emit, paddings), mode="reflect")
    widths = emit.numbers(paddings, "padding")
    if len(widths) != 2 * emit.rank(x) or min(widths, default=0) < 0:
        raise ModelError(f"its paddings are {widths}")
    for axis, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        if isinstance(length := emit.extents(x)[axis], int) and max(before, after) > length:
            raise ModelError(f"it mirrors {max(before, after)} of {length} elements")
        head = [emit.move("Slice", x, [before - 1], [-END], [axis], [-1])] if before else []
        tail = [emit.move("Slice", x, [-1], [-1 - after], [axis], [-1])] if after else []
        x = emit.move("Concat", *head, x, *tail, axis=axis) if head or tail else x
    return x


def _pads(emit: Emitter, paddings: Tensor) -> Tensor:
    """From a pair per axis to ONNX's order: all the beginnings, then all the ends."""
    widths = emit.natural(emit.cast(paddings), "padding")
    return emit.reshape(emit.transpose(widths, 1, 0), -1)


@translates("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def move_blocks(emit: Emitter, x: Tensor, *, block_size: int = 0) -> Tensor:
    op = "DepthToSpace" if emit.operation.kind == "DEPTH_TO_SPACE" else "SpaceToDepth"
    return emit.move(op, x, blocksize=block_size, channels_last=True)


@translates("SPACE_TO_BATCH_ND")
def space_to_batch(emit: Emitter, x: Tensor, block_shape: Tensor, paddings: Tensor) -> Tensor:
    blocks = _blocks(emit, block_shape)
    axes = range(1, len(blocks) + 1)
    x = emit.move("Pad", x, _pads(emit, paddings), zero_of(x), axes)
    batch, channels = emit.dim(x, 0), emit.dim(x, -1)
    counts = [emit("Div", emit.dim(x, axis), blocks[axis - 1]) for axis in axes]
    x = emit.reshape(x, batch, *_interleave(counts, blocks), channels)
    x = emit.transpose(x, *(2 * a for a in axes), 0, *(2 * a - 1 for a in axes), 2 * len(axes) + 1)
    return emit.reshape(x, emit("Mul", batch, math.prod(blocks)), *counts, channels)


@translates("BATCH_TO_SPACE_ND")
def batch_to_space(emit: Emitter, x: Tensor, block_shape: Tensor, crops: Tensor) -> Tensor:
    blocks, crops = _blocks(emit, block_shape), emit.natural(crops, "crop")
    count, axes = len(blocks), range(1, len(blocks) + 1)
    batch, channels = emit("Div", emit.dim(x, 0), math.prod(blocks)), emit.dim(x, -1)
    sizes = emit("Mul", emit.dims(x, 1, -1), blocks)
    x = emit.reshape(x, *blocks, batch, emit.dims(x, 1))
    order = [axis for a in axes for axis in (count + a, a - 1)]
    x = emit.reshape(emit.transpose(x, count, *order, 2 * count + 1), batch, sizes, channels)
    before, after = (emit.cast(emit("Gather", crops, np.array(side), axis=1)) for side in (0, 1))
    y = emit.move("Slice", x, before, ends := emit("Sub", sizes, after), axes)
    kept = emit.natural(emit("Sub", ends, before), "size")
    # Slice would clamp a computed crop that is out of range.
    return emit.reshape(y, batch, kept, channels) if emit.settled(crops).value is None else y


def _blocks(emit: Emitter, block_shape: Tensor) -> list[int]:
    blocks = emit.numbers(block_shape, "block shape")
    if len(blocks) not in (1, 2) or min(blocks) < 1:
        raise ModelError("its block shape is not one or two positive numbers")
    return blocks


def _interleave(first: Sequence[Tensor], second: Sequence[int]) -> list[Tensor | int]:
    return list(itertools.chain.from_iterable(zip(first, second, strict=True)))


@translates("BROADCAST_ARGS")
def broadcast_args(emit: Emitter, first: Tensor, second: Tensor) -> Tensor:
    rank = max(emit.extent(first, 0), emit.extent(second, 0))
    a, b = (emit("Pad", x, [rank - emit.extent(x, 0), 0], 1) for x in (first, second))
    return emit("Where", emit("Equal", a, 1), b, a)
