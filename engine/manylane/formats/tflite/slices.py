"""SLICE and STRIDED_SLICE, whose bounds mean other things than those of ONNX's Slice."""

from __future__ import annotations

import numpy as np

from manylane.errors import ModelError, UnsupportedError
from manylane.formats.tflite.emitter import END, Emitter, translates
from manylane.graph import Array, Tensor
from manylane.limits import MAX_RANK
from manylane.operators.checks import expect_shape


@translates("SLICE")
def slice_(emit: Emitter, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    """A size of -1 takes the rest. Bounds are never clamped, and never count from the end."""
    begin = emit.natural(emit.cast(emit.settled(begin)), "start")
    size = emit.cast(emit.settled(size))
    is_open = emit("Equal", size, -1)
    y = emit.move("Slice", x, begin, emit("Where", is_open, END, emit("Add", begin, size)))
    lengths = emit.natural(emit("Where", is_open, emit("Sub", emit.dims(x), begin), size), "size")
    if size.value is not None and y.shape is not None:
        expect_shape(size, "its size", y.rank)
        asked = zip(size.value.tolist(), y.shape, strict=True)
        if all(n in (-1, got) for n, got in asked) and begin.value is not None:
            return y
    return emit.reshape(y, lengths)  # which refuses a slice that was cut short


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
    """Python's indexing. Bit i of each mask speaks of the i-th entry between the brackets.

    With `offset`, an end is a distance from its beginning.
    """
    steps = np.array(emit.numbers(strides, "stride"), np.int64)
    if len(steps) > MAX_RANK:
        raise ModelError(f"it has {len(steps)} strides")
    if offset and end_mask | ellipsis_mask | new_axis_mask:
        raise UnsupportedError("offsets with open ends, an ellipsis or new axes")
    expect_shape(begin, "its beginning", len(steps))
    expect_shape(end, "its end", len(steps))

    def flags(mask: int) -> Array:
        return (mask >> np.arange(len(steps))) & 1 == 1

    def lengths(where: Array) -> Tensor:
        pairs = zip(axes.tolist(), where, strict=True)
        return emit.vector(*(emit.dim(x, axis) if wanted else 0 for axis, wanted in pairs))

    ellipsis = flags(ellipsis_mask)
    if ellipsis.sum() > 1:
        raise ModelError("it has more than one ellipsis")
    added = flags(new_axis_mask) & ~ellipsis
    whole = ellipsis | added
    dropped = flags(shrink_mask) & ~whole
    steps[whole | dropped] = 1
    axes = np.arange(len(steps))
    axes[np.cumsum(ellipsis) > ellipsis] -= len(steps)  # after an ellipsis, count from the end
    if added.any():
        x = emit.move("Unsqueeze", x, axes[added])
    begin, end = (emit.cast(emit.settled(bound)) for bound in (begin, end))
    begin = emit("Where", flags(begin_mask) | whole, np.where(steps > 0, 0, END), begin)
    end = emit("Where", flags(end_mask) | whole, np.where(steps > 0, END, -END), end)
    if offset:
        begin = _clamped(emit, begin, lengths(~whole), steps)
        end = emit("Add", begin, end)
        end = emit("Where", emit("Less", end, 0), -END, end)
    # Going back from before the first element gives nothing, where ONNX starts at that element.
    if (back := (steps < 0) & (begin.value is None or begin.value < -1)).any():
        outside = emit("And", back, emit("Less", begin, emit("Neg", lengths(back))))
        end = emit("Where", outside, 0, end)
    if dropped.any():
        following = emit("Where", emit("Equal", begin, -1), END, emit("Add", begin, 1))
        end = emit("Where", dropped, following, end)
    if not whole.all():
        bounds = [emit("Gather", bound, np.flatnonzero(~whole)) for bound in (begin, end)]
        x = emit.move("Slice", x, *bounds, axes[~whole], steps[~whole])
    return emit.move("Squeeze", x, axes[dropped]) if dropped.any() else x


def _clamped(emit: Emitter, begin: Tensor, lengths: Tensor, steps: Array) -> Tensor:
    """Beginnings counted from the front, and moved into their axes."""
    begin = emit("Add", begin, emit("Where", emit("Less", begin, 0), lengths, 0))
    return emit("Min", emit("Max", begin, 0), emit("Sub", lengths, (steps < 0).astype(np.int64)))
