"""A tensor's elements as the protocol sends them: as JSON, or as little-endian bytes."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, Protocol, TypeAlias

import ml_dtypes
import numpy as np
from pydantic_core import to_json

from manylane.errors import InputError
from manylane.graph import Array, DType, TensorInfo, Value
from manylane.limits import MAX_REQUEST_STRINGS, MAX_TENSOR_BYTES
from manylane.serving.pacing import SLICE_ELEMENTS, Steps
from manylane.serving.refusals import quote

DTYPES: dict[str, DType] = {
    "BOOL": np.dtype(np.bool_),
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": np.dtype(object),
}
_DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()}
_JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "O": {str}}
_JSON_NAMES = {bool: "a boolean", int: "an integer", float: "a fraction", str: "a string"}
_LENGTH = struct.Struct("<I")
_SLICE_ITEMS, _PIECES_PER_COPY = 64, 8


class Elements(Protocol):
    def pieces(self, shape: Sequence[int]) -> Iterator[list[Any]]:
        """In order, a slice at a time."""


Data: TypeAlias = list[Any] | memoryview | Elements


def describe(info: TensorInfo) -> dict[str, Any]:
    """A tensor's entry in a model's metadata."""
    datatype, shape = _DATATYPES.get(info.dtype, info.dtype.name), info.shape
    if info.kind != "tensor":
        datatype, shape = "BYTES", None
    sizes = [-1] if shape is None else [dim if isinstance(dim, int) else -1 for dim in shape]
    return {"name": info.name, "datatype": datatype, "shape": sizes}


def decode(datatype: str, shape: Sequence[int], data: Data) -> Steps[Array]:
    """Nothing is allocated from `shape` before `data` has been seen to be that large."""
    if datatype not in DTYPES:
        raise InputError(f"datatype {quote(datatype)} is not one of {', '.join(DTYPES)}")
    dtype, count = DTYPES[datatype], math.prod(shape)
    # NumPy cannot make even an empty array whose other dimensions overflow.
    if math.prod(filter(None, shape)) * dtype.itemsize > MAX_TENSOR_BYTES:
        raise InputError(f"shape {list(shape)} is past the limit of {MAX_TENSOR_BYTES:,} bytes")
    if dtype.hasobject and count > MAX_REQUEST_STRINGS:
        raise InputError(f"{count:,} strings are past the limit of {MAX_REQUEST_STRINGS:,}")
    if isinstance(data, memoryview) and not dtype.hasobject:
        return _numbers_from_bytes(data, count, dtype).reshape(shape)
    pieces: Iterable[list[Any]]
    if isinstance(data, memoryview):
        pieces = _strings_from_bytes(data, count)
    else:
        pieces = [_flatten(data, shape)] if isinstance(data, list) else data.pieces(shape)
    arrays, done = list[Array](), 0
    for piece in pieces:
        if done:
            yield
        if done > count:
            raise InputError(f"shape {list(shape)} has {count:,} elements, and data has more")
        arrays.append(_from_elements(piece, datatype, done))
        done += len(piece)
    if done != count:
        raise InputError(f"shape {list(shape)} has {count:,} elements, and data has {done:,}")
    return (yield from _joined(arrays, np.empty(count, dtype))).reshape(shape)


def _joined(arrays: list[Array], whole: Array) -> Steps[Array]:
    start = 0
    for number, array in enumerate(arrays, 1):
        whole[start : start + len(array)] = array
        start += len(array)
        if number % _PIECES_PER_COPY == 0:
            yield
    return whole


def decode_raw(info: TensorInfo, data: memoryview) -> Array:
    """The length tells one open dimension. If there are two, the first is a batch of one."""
    shape = describe(info)["shape"]
    if info.dtype.hasobject:
        try:
            return np.array(str(data, "utf-8"), object).reshape([1] * len(shape))
        except UnicodeDecodeError:
            raise InputError("it is not UTF-8") from None
    if shape.count(-1) == 2 and shape[0] == -1:
        shape[0] = 1
    count, rest = divmod(len(data), abs(math.prod(shape)) * info.dtype.itemsize or 1)
    if rest or shape.count(-1) > 1 or 0 in shape or (-1 not in shape and count != 1):
        raise InputError(f"{len(data):,} bytes do not tell or fill its shape, {info.dtype}{shape}")
    shape = [count if size < 0 else size for size in shape]
    return _numbers_from_bytes(data, math.prod(shape), info.dtype).reshape(shape)


def as_tensor(value: Value) -> Steps[tuple[str, Array]]:
    """The protocol has only tensors, so each element of a sequence, or a map, is a JSON string."""
    if not isinstance(value, np.ndarray):
        items = [] if value is None else value if isinstance(value, list) else [value]
        value = np.empty(len(items), object)
        for index, item in enumerate(items):
            value[index] = to_json(item, fallback=_nested).decode()
            if index % _SLICE_ITEMS == _SLICE_ITEMS - 1:
                yield
    if value.dtype not in _DATATYPES:
        raise InputError(f"the protocol has no datatype for {value.dtype}")
    return _DATATYPES[value.dtype], value


def to_bytes(array: Array) -> Steps[memoryview]:
    if not array.dtype.hasobject:
        return array.reshape(-1).view(np.uint8).data
    joined = bytearray()
    for piece in slices(array):
        if joined:
            yield
        joined += b"".join(_LENGTH.pack(len(text)) + text for text in map(str.encode, piece))
    return memoryview(joined)


def slices(array: Array) -> Iterator[list[Any]]:
    flat = array.reshape(-1)
    return (flat[at : at + SLICE_ELEMENTS].tolist() for at in range(0, flat.size, SLICE_ELEMENTS))


def _nested(array: Array) -> Any:
    """A shape such as [2**30, 0] costs a client nothing, and would make a billion empty lists."""
    return array.tolist() if array.size else []


def _flatten(data: list[Any], shape: Sequence[int]) -> list[Any]:
    """Data is either flat, or nested exactly as its shape says."""
    if shape and data and type(data[0]) is list:
        data = [data]
        for size in shape:
            if not all(type(row) is list and len(row) == size for row in data):
                raise InputError(f"the nested data does not have the shape {list(shape)}")
            data = list(chain.from_iterable(data))
    return data


def _from_elements(elements: list[Any], datatype: str, first: int) -> Array:
    dtype = DTYPES[datatype]
    allowed = _JSON_TYPES.get(dtype.kind, {int, float})
    if not allowed.issuperset(map(type, elements)):
        index = next(index for index, each in enumerate(elements) if type(each) not in allowed)
        found = _JSON_NAMES.get(type(elements[index]), "null, a list or an object")
        raise InputError(f"element {first + index} is {found}, which {datatype} cannot hold")
    out_of_range = f"data has a number outside the range of {datatype}"
    try:
        exact = np.array(elements, np.float64 if float in allowed else dtype)
    except OverflowError:
        raise InputError(out_of_range) from None
    if exact.dtype == dtype:
        return exact
    with np.errstate(all="ignore"):
        rounded = exact.astype(dtype)
    if (np.isfinite(exact) != np.isfinite(rounded)).any():
        raise InputError(out_of_range)
    return rounded


def _numbers_from_bytes(data: memoryview, count: int, dtype: DType) -> Array:
    if len(data) != (needed := count * dtype.itemsize):
        raise InputError(f"its shape needs {needed:,} bytes, and binary_data_size is {len(data):,}")
    if dtype.kind == "b":  # Kernels rely on a boolean being 0 or 1.
        return np.frombuffer(data, np.uint8) != 0
    return np.frombuffer(data, dtype)


def _strings_from_bytes(data: memoryview, count: int) -> Iterator[list[str]]:
    strings, end = [], 0
    for index in range(count):
        start = end + _LENGTH.size
        if start > len(data) or (end := start + _LENGTH.unpack_from(data, end)[0]) > len(data):
            raise InputError(f"the binary data ends inside element {index}")
        try:
            strings.append(str(data[start:end], "utf-8"))
        except UnicodeDecodeError:
            raise InputError(f"element {index} is not UTF-8") from None
        if len(strings) == SLICE_ELEMENTS // 4:
            yield strings
            strings = []
    if end != len(data):
        raise InputError(f"{len(data) - end:,} bytes follow its {count:,} strings")
    yield strings
