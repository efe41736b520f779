"""Operators that rearrange elements, or make tensors from shapes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from manylane.errors import ModelError
from manylane.formats.tflite.emitter import END, TRANSLATIONS, Emitter, numbers, translates, zero_of
from manylane.graph import Tensor
from manylane.limits import MAX_RANK

TRANSLATIONS |= {
    "BROADCAST_TO": lambda emit, x, shape: emit.move("Expand", x, emit.cast(shape)),
    "FILL": lambda emit, shape, value: emit.move("Expand", value, emit.cast(shape)),
    "RANGE": lambda emit, *bounds: emit("Range", *map(emit.reshape, bounds)),
    "RANK": lambda emit, x: Tensor.constant(np.array(emit.rank(x))),
    "SHAPE": lambda emit, x: emit.dims(x),
    "TILE": lambda emit, x, repeats: emit.move("Tile", x, emit.cast(repeats)),
    "ZEROS_LIKE": lambda emit, x: emit.raw("Expand", np.zeros((), x.dtype), emit.dims(x)),
}


@translates("RESHAPE")
def reshape(
    emit: Emitter, x: Tensor, shape: Tensor | None = None, *, new_shape: tuple[int, ...] = ()
) -> Tensor:
    if shape is not None and emit.rank(shape) == 1:
        return emit.reshape(x, shape)
    return emit.reshape(x, *(() if new_shape == (0,) else new_shape))  # an old way to say "scalar"


@translates("SQUEEZE")
def squeeze(emit: Emitter, x: Tensor, *, axes: tuple[int, ...] = ()) -> Tensor:
    return emit.move(
        "Squeeze", x, sorted({normalize_axis_index(a, emit.rank(x)) for a in axes}) or None
    )


@translates("EXPAND_DIMS")
def expand_dims(emit: Emitter, x: Tensor, axis: Tensor) -> Tensor:
    return emit.move("Unsqueeze", x, emit.cast(emit.reshape(axis, 1)))


@translates("TRANSPOSE")
def transpose(emit: Emitter, x: Tensor, order: Tensor) -> Tensor:
    axes = numbers(order, "permutation")
    return emit.transpose(x, *(normalize_axis_index(axis, len(axes)) for axis in axes))


@translates("CONCATENATION")
def concatenation(emit: Emitter, *parts: Tensor, axis: int = 0, activation: int = 0) -> Tensor:
    parts = tuple(emit.quantize(part, emit.outputs[0]) for part in parts)
    return emit.activate(emit.move("Concat", *parts, axis=axis), activation)


@translates("PACK")
def pack(emit: Emitter, *parts: Tensor, axis: int = 0) -> Tensor:
    return emit.move("Concat", *(emit.move("Unsqueeze", x, [axis]) for x in parts), axis=axis)


@translates("UNPACK")
def unpack(emit: Emitter, x: Tensor, *, axis: int = 0) -> list[Tensor]:
    parts = _split(emit, x, [1] * len(emit.outputs), axis)
    return [emit.move("Squeeze", part, [axis]) for part in parts]


@translates("SPLIT")
def split(emit: Emitter, axis: Tensor, x: Tensor) -> list[Tensor]:
    (number,), count = numbers(axis, "axis"), len(emit.outputs)
    size = emit("Div", emit.dim(x, number), count)
    return _split(emit, x, emit.vector(*[size] * count), number)


@translates("SPLIT_V")
def split_v(emit: Emitter, x: Tensor, sizes: Tensor, axis: Tensor) -> list[Tensor]:
    (number,), sizes = numbers(axis, "axis"), emit.cast(sizes)
    if sizes.value is None or -1 in sizes.value:  # -1 takes whatever is left
        rest = emit("Sub", emit.dim(x, number), emit("Add", emit("ReduceSum", sizes), 1))
        sizes = emit("Where", emit("Equal", sizes, -1), rest, sizes)
    return _split(emit, x, sizes, number)


def _split(emit: Emitter, x: Tensor, sizes: Tensor | list[int], axis: int) -> list[Tensor]:
    parts = emit.several("Split", len(emit.outputs), x, sizes, axis=axis)
    for part in parts:
        part.quantization = x.quantization
    return parts


@translates("SLICE")
def slice_(emit: Emitter, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    begin, size = emit.cast(begin), emit.cast(size)
    end = emit("Where", emit("Less", size, 0), END, emit("Add", begin, size))
    return emit.move("Slice", x, begin, end)


@translates("STRIDED_SLICE")
def strided_slice(
    emit: Emitter,
    x: Tensor,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_mask: int = 0,
    offset: bool = False,
) -> Tensor:
    """Python's indexing. Bit i of each mask speaks of the i-th entry between the brackets."""
    steps = np.array(numbers(strides, "stride"))
    if len(steps) > MAX_RANK:
        raise ModelError(f"it has {len(steps)} strides")

    def flags(mask: int) -> np.typing.NDArray[np.bool_]:
        return (mask >> np.arange(len(steps))) & 1 == 1

    ellipsis = flags(ellipsis_mask)
    added = flags(new_axis_mask) & ~ellipsis
    whole = ellipsis | added
    dropped = flags(shrink_mask) & ~whole
    steps[whole | dropped] = 1
    axes = np.arange(len(steps))
    axes[np.cumsum(ellipsis) > ellipsis] -= len(steps)  # after an ellipsis, count from the end
    begin, end = emit.cast(begin), emit.cast(end)
    if offset:
        end = emit("Add", begin, end)
    begin = emit("Where", flags(begin_mask) | whole, np.where(steps > 0, 0, END), begin)
    end = emit("Where", flags(end_mask) | whole, np.where(steps > 0, END, -END), end)
    if dropped.any():
        following = emit("Where", emit("Equal", begin, -1), END, emit("Add", begin, 1))
        end = emit("Where", dropped, following, end)
    if added.any():
        x = emit.move("Unsqueeze", x, axes[added])
    if not whole.all():
        bounds = [emit("Gather", bound, np.flatnonzero(~whole)) for bound in (begin, end)]
        x = emit.move("Slice", x, *bounds, axes[~whole], steps[~whole])
    return emit.move("Squeeze", x, axes[dropped]) if dropped.any() else x


@translates("REVERSE_V2")
def reverse(emit: Emitter, x: Tensor, axes: Tensor) -> Tensor:
    named = numbers(axes, "axis")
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
    if not symmetric:
        return emit.move("Pad", x, _pads(emit, paddings), mode="reflect")
    widths = numbers(paddings, "padding")
    if len(widths) != 2 * emit.rank(x) or min(widths) < 0:
        raise ModelError(f"its paddings are {widths}")
    for axis, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        head = [emit.move("Slice", x, [before - 1], [-END], [axis], [-1])] if before else []
        tail = [emit.move("Slice", x, [-1], [-1 - after], [axis], [-1])] if after else []
        x = emit.move("Concat", *head, x, *tail, axis=axis) if head or tail else x
    return x


def _pads(emit: Emitter, paddings: Tensor) -> Tensor:
    """From a pair per axis to ONNX's order: all the beginnings, then all the ends."""
    return emit.cast(emit.reshape(emit.transpose(paddings, 1, 0), -1))


@translates("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def move_blocks(emit: Emitter, x: Tensor, *, block_size: int = 0) -> Tensor:
    op = "DepthToSpace" if emit.operation.kind == "DEPTH_TO_SPACE" else "SpaceToDepth"
    return emit.move(op, x, blocksize=block_size, channels_last=True)


@translates("SPACE_TO_BATCH_ND")
def space_to_batch(emit: Emitter, x: Tensor, block_shape: Tensor, paddings: Tensor) -> Tensor:
    blocks = _blocks(block_shape)
    axes = range(1, len(blocks) + 1)
    x = emit.move("Pad", x, _pads(emit, paddings), zero_of(x), axes)
    batch, channels = emit.dim(x, 0), emit.dim(x, -1)
    counts = [emit("Div", emit.dim(x, axis), blocks[axis - 1]) for axis in axes]
    x = emit.reshape(x, batch, *_interleave(counts, blocks), channels)
    x = emit.transpose(x, *(2 * a for a in axes), 0, *(2 * a - 1 for a in axes), 2 * len(axes) + 1)
    return emit.reshape(x, emit("Mul", batch, math.prod(blocks)), *counts, channels)


@translates("BATCH_TO_SPACE_ND")
def batch_to_space(emit: Emitter, x: Tensor, block_shape: Tensor, crops: Tensor) -> Tensor:
    blocks = _blocks(block_shape)
    count, axes = len(blocks), range(1, len(blocks) + 1)
    batch, channels = emit("Div", emit.dim(x, 0), math.prod(blocks)), emit.dim(x, -1)
    sizes = emit("Mul", emit.dims(x, 1, -1), blocks)
    x = emit.reshape(x, *blocks, batch, emit.dims(x, 1))
    order = [axis for a in axes for axis in (count + a, a - 1)]
    x = emit.reshape(emit.transpose(x, count, *order, 2 * count + 1), batch, sizes, channels)
    before, after = (emit.cast(emit("Gather", crops, np.array(side), axis=1)) for side in (0, 1))
    return emit.move("Slice", x, before, emit("Sub", sizes, after), axes)


def _blocks(block_shape: Tensor) -> list[int]:
    blocks = numbers(block_shape, "block shape")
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
