"""ONNX's types, tensors and attributes, as NumPy and plain Python."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, SparseTensorProto, TensorProto, TypeProto

from manylane.errors import ModelError, UnsupportedError
from manylane.graph import Array, DType, Kind, Tensor, dims
from manylane.limits import MAX_TENSOR_BYTES
from manylane.operators.application import check_size
from manylane.operators.arithmetic.casts import bit_width
from manylane.operators.signature import TYPE_ATTRIBUTES
from manylane.sources.files import relative_location
from manylane.sources.mistakes import mistake

_LIST_TYPES = {
    "float_data": np.float32,
    "double_data": np.float64,
    "int32_data": np.int32,
    "int64_data": np.int64,
    "uint64_data": np.uint64,
}


def element_type(code: int) -> DType:
    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ModelError(f"{code} is not an ONNX element type") from None


def declared_tensor(name: str, declared: TypeProto) -> Tensor:
    """A tensor of the declared type, in which every open dimension is a symbol of its own."""
    kind, code = _kind_and_element(declared)
    tensor = Tensor(name, element_type(code), kind=kind)
    if kind == "tensor" and declared.tensor_type.HasField("shape"):
        tensor.shape = tuple(
            dim.dim_value
            if dim.dim_value > 0
            else dims.symbol(name, axis, str(dim.dim_param) or None)
            for axis, dim in enumerate(declared.tensor_type.shape.dim)
        )
        check_size(tensor.shape, tensor.dtype.itemsize)
    return tensor


def _kind_and_element(declared: TypeProto) -> tuple[Kind, int]:
    match declared.WhichOneof("value"):
        case "tensor_type":
            return "tensor", declared.tensor_type.elem_type
        case "sequence_type":
            return "sequence", _kind_and_element(declared.sequence_type.elem_type)[1]
        case "map_type":
            return "map", _kind_and_element(declared.map_type.value_type)[1]
        case "optional_type":
            kind, code = _kind_and_element(declared.optional_type.elem_type)
            return "optional sequence" if kind == "sequence" else "optional", code
        case None:
            raise ModelError("its type is missing")
        case other:
            raise UnsupportedError(f"inputs of {other}")


class Decoder:
    """Decodes the tensors of one model. Large ones are read-only views of its files' bytes.

    `given` has values for some tensors and attributes, by the `id` of their message.
    """

    def __init__(
        self,
        data: bytes,
        read_external: Callable[[str], bytes] | None,
        given: Mapping[int, Array] | None = None,
    ) -> None:
        self._data, self._given = memoryview(data), given or {}
        self.untaken = set(self._given)
        self._read_external = read_external
        self._files: dict[str, memoryview] = {}
        self._densified_bytes = 0

    def attribute(self, attribute: AttributeProto) -> Any:
        """Graphs and types stay as they are, since only their operator knows what they mean."""
        if id(attribute) in self._given:
            return self._take(attribute)
        match attribute.type:
            case AttributeProto.INT if attribute.name in TYPE_ATTRIBUTES:  # 0 is "not given"
                return element_type(attribute.i) if attribute.i else None
            case AttributeProto.INT:
                return attribute.i
            case AttributeProto.INTS:
                return tuple(attribute.ints)
            case AttributeProto.FLOAT:
                return attribute.f
            case AttributeProto.FLOATS:
                return tuple(attribute.floats)
            case AttributeProto.STRING:
                return _text(attribute.s)
            case AttributeProto.STRINGS:
                return tuple(map(_text, attribute.strings))
            case AttributeProto.TENSOR:
                return self.tensor(attribute.t)
            case AttributeProto.SPARSE_TENSOR:
                return self.sparse_tensor(attribute.sparse_tensor)
            case AttributeProto.GRAPH:
                return attribute.g
            case AttributeProto.TYPE_PROTO:
                return attribute.tp
        raise ModelError(f"attribute {attribute.name!r} has a type that no operator takes")

    def tensor(self, proto: TensorProto) -> Array:
        if id(proto) in self._given:
            return self._take(proto)
        dtype, shape = element_type(proto.data_type), tuple(proto.dims)
        check_size(shape, dtype.itemsize)
        count = math.prod(shape)
        if dtype.kind == "O":
            values = np.array([*map(_text, proto.string_data)], object)
        elif proto.data_location == TensorProto.EXTERNAL:
            values = _from_bytes(self._external(proto, _byte_count(dtype, count)), dtype, count)
        elif proto.HasField("raw_data"):
            values = _from_bytes(proto.raw_data, dtype, count)
        elif proto.HasField("segment"):  # left by `skeleton`
            values = _from_bytes(self._data[proto.segment.begin : proto.segment.end], dtype, count)
        else:
            values = _from_list(proto, dtype, count)
        if values.size != count:
            raise ModelError(f"shape {list(shape)} needs {count} values, and has {values.size}")
        return values.reshape(shape)

    def sparse_tensor(self, proto: SparseTensorProto) -> Array:
        values, indices = self.tensor(proto.values), self.tensor(proto.indices)
        shape = tuple(proto.dims)
        check_size(shape, values.itemsize)
        self._densified_bytes += math.prod(shape) * values.itemsize
        if self._densified_bytes > MAX_TENSOR_BYTES:
            raise ModelError(f"sparse tensors expand past the limit of {MAX_TENSOR_BYTES:,} bytes")
        dense = (
            np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
        )
        bounds = (dense.size,) if indices.ndim == 1 else shape
        places = indices[:, None] if indices.ndim == 1 else indices
        fits = indices.dtype.kind == "i" and places.shape == (values.size, len(bounds))
        if not (bounds and fits) or ((places < 0) | (places >= bounds)).any():
            raise ModelError("a sparse tensor's indices do not match its values")
        dense.reshape(bounds)[tuple(places.T)] = values.ravel()
        return dense

    def _take(self, message: object) -> Array:
        self.untaken.discard(id(message))
        return self._given[id(message)]

    def _external(self, proto: TensorProto, needed: int) -> memoryview:
        # Protobuf gives bytes for a name that is not UTF-8.
        entries = {str(entry.key): os.fsdecode(entry.value) for entry in proto.external_data}
        location, offset = entries.get("location", ""), _count(entries, "offset")
        if self._read_external is None:
            raise ModelError(
                f"its data is in the external file {location!r}: load the model by path"
            )
        name = relative_location(location)  # one copy, however its name is spelled
        if name not in self._files:
            try:
                self._files[name] = memoryview(self._read_external(name))
            except ModelError as error:
                raise ModelError(f"its external data is not available: {error}") from error
        file = self._files[name]
        end = offset + (_count(entries, "length") or needed)
        if not 0 <= offset <= end <= len(file):
            cause = (
                mistake(bytes(file[:512])) or f"is cut short: it has {len(file):,} of {end:,} bytes"
            )
            raise ModelError(f"the external data file {location!r} {cause}")
        return file[offset:end]


def _text(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        raise ModelError(f"the string {raw!r:.80} is not UTF-8") from None


def _count(entries: Mapping[str, str], key: str) -> int:
    try:
        return int(entries.get(key) or 0)
    except ValueError:
        raise ModelError(f"its external data has the {key} {entries[key]!r:.80}") from None


def _byte_count(dtype: DType, count: int) -> int:
    return -(-count * bit_width(dtype) // 8)


def _from_bytes(raw: bytes | memoryview, dtype: DType, count: int) -> Array:
    needed, bits = _byte_count(dtype, count), bit_width(dtype)
    if len(raw) != needed:
        raise ModelError(f"{count} values of {dtype} take {needed} bytes, and it has {len(raw)}")
    if dtype.kind == "b":
        return np.frombuffer(raw, np.uint8) != 0
    if bits >= 8:
        return np.frombuffer(raw, dtype)
    # Narrow elements form a stream of bits, lowest first. In memory each has a byte of its own.
    stream = np.append(np.frombuffer(raw, np.uint8), np.uint8(0))
    codes, period = np.empty(count, np.uint8), math.lcm(bits, 8)
    for slot in range(period // bits):
        byte, shift = divmod(slot * bits, 8)
        column = codes[slot :: period // bits]
        low, high = (stream[at :: period // 8][: len(column)] for at in (byte, byte + 1))
        column[:] = (low >> shift | high << (8 - shift)) & (1 << bits) - 1
    return codes.view(dtype)


def _from_list(proto: TensorProto, dtype: DType, count: int) -> Array:
    field = onnx.helper.tensor_dtype_to_field(proto.data_type)
    listed: Array = np.array(getattr(proto, field), _LIST_TYPES[field])
    if dtype.kind == "b":
        return listed != 0
    if bit_width(dtype) in (2, 4):
        return _from_bytes(listed.astype(np.uint8).tobytes(), dtype, count)
    if dtype.kind == "c" and listed.size % 2:
        raise ModelError("its last complex number lacks an imaginary part")
    # An integer in the list holds the bits of one narrower element, be that a float.
    return (listed if listed.dtype.kind == "f" else listed.astype(f"u{dtype.itemsize}")).view(dtype)
