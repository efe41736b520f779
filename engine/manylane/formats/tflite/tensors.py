"""A file's tensors: types, shapes, quantization, and the values of dense and sparse constants."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np

from manylane.errors import ModelError, UnsupportedError
from manylane.faults import blame
from manylane.formats.tflite.flatbuffer import Table
from manylane.formats.tflite.model import Model, pick
from manylane.formats.tflite.schema import ELEMENT_TYPES, PACKED_BITS
from manylane.graph import Array, DType, Quantization, Tensor
from manylane.operators.application import check_size

_INDEX_CODES = {1: "i", 2: "H", 3: "B"}


@dataclass(frozen=True, slots=True)
class Declared:
    """What the file says of a tensor. A dimension of None is dynamic.

    `bits` is the width of an element that is narrower than its `dtype`.
    """

    name: str
    dtype: DType
    shape: tuple[int | None, ...]
    quantization: Quantization | None
    bits: int | None


def declare(table: Table, index: int) -> Declared:
    name, code = table.text(3) or f"tensor_{index}", table.number(1, "b")
    if code not in ELEMENT_TYPES:
        raise UnsupportedError(f"element type number {code}")
    dtype, shape = np.dtype(ELEMENT_TYPES[code]), table.ints(0)
    with blame(f"tensor {name!r}", ModelError):
        dims = tuple(None if dim == -1 else dim for dim in table.ints(7) or shape)
        check_size(tuple(1 if dim is None else dim for dim in dims), dtype.itemsize)
        return Declared(
            name, dtype, dims, _quantization(table.table(4), dtype, shape), PACKED_BITS.get(code)
        )


def initial_value(model: Model, table: Table, declared: Declared) -> Tensor | None:
    """The constant that a tensor holds before any operator has run, if it holds one."""
    if table.number(10, "I"):
        raise UnsupportedError("weights in a separate file")
    if (value := model.given.get(table.position)) is not None:
        return Tensor(
            declared.name, value.dtype, value.shape, value, quantization=declared.quantization
        )
    data, shape = model.buffer(table.number(2, "I")), table.ints(0)
    bits, sparsity = declared.bits, table.table(6)
    if declared.dtype == np.void:
        return None
    dtype, quantization = declared.dtype, declared.quantization
    with blame(f"tensor {declared.name!r}", ModelError):
        check_size(shape, dtype.itemsize)
        if sparsity:
            value = _densify(sparsity, shape, data, dtype, bits)
        elif data:
            value = _elements(data, dtype, bits, math.prod(shape)).reshape(shape)
        elif table.number(5, "?") or 0 in shape:  # a variable, or an empty constant
            value = np.broadcast_to(stored_zero(dtype, quantization), shape)
        else:
            return None
    return Tensor(declared.name, dtype, shape, value, quantization=quantization)


def stored_zero(dtype: DType, quantization: Quantization | None) -> Array:
    """What LiteRT pads and starts a tensor with."""
    if quantization and quantization.axis is None:
        return np.array(quantization.zero_point, dtype)
    return np.full((), "", dtype) if dtype.kind == "O" else np.zeros((), dtype)


def _quantization(table: Table | None, dtype: DType, shape: tuple[int, ...]) -> Quantization | None:
    """Wider integers have none: a bias takes its scale from the product that it is added to."""
    if table is None or dtype.kind not in "iu" or dtype.itemsize > 2:
        return None
    if table.number(4, "B"):
        raise UnsupportedError("blockwise or custom quantization")
    scales, zeros = table.array(2, "f").tolist(), table.array(3, "q").tolist()
    if scales in ([], [0.0]):
        return None
    if len(zeros) not in (1, len(scales)):
        raise ModelError(f"it has {len(scales)} scales and {len(zeros)} zero points")
    if not math.isfinite(sum(scales)) or min(scales) < 0:
        raise ModelError("a scale is negative or not finite")
    if not np.iinfo(dtype).min <= min(zeros) <= max(zeros) <= np.iinfo(dtype).max:
        raise ModelError(f"a zero point is outside the range of {dtype}")
    if len(scales) == 1:
        return Quantization(scales[0], zeros[0])
    axis = table.number(6, "i")
    if not 0 <= axis < len(shape) or shape[axis] != len(scales):
        raise ModelError(f"it has {len(scales)} scales for axis {axis} of shape {list(shape)}")
    return Quantization(tuple(scales), tuple(zeros * (len(scales) // len(zeros))), axis)


def _elements(data: memoryview, dtype: DType, bits: int | None, count: int) -> Array:
    if dtype.kind == "O":
        return _strings(data, count)
    size = -(-count * bits // 8) if bits else count * dtype.itemsize
    if len(data) < size:
        raise ModelError(f"it needs {size:,} bytes, and its buffer has {len(data):,}")
    if bits:  # the lowest bits come first; shifting up and back down extends the sign
        shifts = np.arange(8 - bits, -1, -bits, dtype=np.uint8)
        raised = np.frombuffer(data, np.uint8, size)[:, None] << shifts
        return (raised.view(dtype) >> (8 - bits)).ravel()[:count]
    if dtype.kind == "b":
        return np.frombuffer(data, np.uint8, count) != 0
    return np.require(np.frombuffer(data, dtype, count), requirements="A")


def _strings(data: memoryview, count: int) -> Array:
    """Strings are stored as their number, the offsets of their bounds, and then their bytes."""
    if len(data) < 4 * (count + 2):
        raise ModelError("its table of strings is cut short")
    stored, *bounds = np.frombuffer(data, "<i4", count + 2).tolist()
    if stored != count or bounds != sorted(bounds) or bounds[0] < 0 or bounds[-1] > len(data):
        raise ModelError("its table of strings is damaged")
    try:
        return np.array([str(data[a:b], "utf-8") for a, b in itertools.pairwise(bounds)], object)
    except UnicodeDecodeError:
        raise UnsupportedError("strings that are not UTF-8") from None


def _densify(
    sparsity: Table, shape: tuple[int, ...], data: memoryview, dtype: DType, bits: int | None
) -> Array:
    """Walks the levels of a sparse tensor: its axes, and then the axes of its blocks."""
    order, blocked, levels = sparsity.ints(0), sparsity.ints(1), sparsity.tables(2)
    rank = len(shape)
    if (
        len(blocked) > rank
        or sorted(order) != list(range(rank + len(blocked)))
        or len(levels) != len(order)
    ):
        raise ModelError("the order of its sparse axes is damaged")
    extents = list(shape)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for block, axis in enumerate(blocked):
        size = levels[order.index(rank + block)].number(1, "i")
        if size < 1 or pick(extents[:rank], axis, "axis") % size:
            raise ModelError(f"blocks of {size} do not divide axis {axis} of shape {list(shape)}")
        extents.append(size)
        strides.append(strides[axis])
        extents[axis] //= size
        strides[axis] *= size
    places = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        places = _descend(places, level, extents[axis], strides[axis])
    dense = np.full(math.prod(shape), stored_zero(dtype, None), dtype)
    dense[places] = _elements(data, dtype, bits, len(places))
    return dense.reshape(shape)


def _descend(places: Array, level: Table, extent: int, stride: int) -> Array:
    """The flat positions of a level's entries, given those of the level above."""
    if level.number(0, "b") == 0:
        if level.number(1, "i") != extent:
            raise ModelError(f"a dense level has {level.number(1, 'i')} entries, and not {extent}")
        check_size((len(places), extent), places.itemsize)
        return (places[:, None] + stride * np.arange(extent)).ravel()
    counts, indices = np.diff(_indices(level, 2)), _indices(level, 4)
    fits = len(counts) == len(places) and (counts >= 0).all() and counts.sum() == len(indices)
    if not fits or ((indices < 0) | (indices >= extent)).any():
        raise ModelError("its sparse indices are damaged")
    return np.repeat(places, counts) + stride * indices


def _indices(level: Table, slot: int) -> Array:
    code, vector = _INDEX_CODES.get(level.number(slot, "B")), level.table(slot + 1)
    if code is None or vector is None:
        raise ModelError("its sparse indices are missing")
    return vector.array(0, code).astype(np.int64)
