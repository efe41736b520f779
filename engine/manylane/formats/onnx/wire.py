"""Just enough of protobuf's wire format to lift the weights out of a file before it is parsed.

The protobuf library would copy them, twice, while holding the GIL. In the skeleton that it gets
instead, a large tensor has no data, and its `segment` gives the data's place in the file.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from manylane.errors import ModelError

_LARGE = 8 << 10
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_SEGMENT, _FLOAT_DATA, _RAW_DATA = 3, 4, 9

_PATHS_TO_TENSORS: dict[str, dict[int, str]] = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
_MOST_FIELDS = {"attribute": 8, "tensor": 64}
"""With more fields than this, a message is a long list of numbers or strings, and is left alone."""
_DEEPEST = 100


class CutShort(ModelError):
    """A field runs past the end of what holds it."""


class _Field(NamedTuple):
    number: int
    delimited: bool
    start: int
    payload: int
    end: int


def skeleton(data: bytes) -> bytes:
    return _strip(data, 0, len(data), "model", depth=0)


def _strip(data: bytes, start: int, end: int, message: str, depth: int) -> bytes:
    most = _MOST_FIELDS.get(message)
    fields = list(itertools.islice(_fields(data, start, end), most))
    if len(fields) == most or depth > _DEEPEST:
        return data[start:end]
    large = [field for field in fields if field.delimited and field.end - field.payload >= _LARGE]
    # Packed floats are laid out as raw data is, unless they come in several pieces.
    liftable = (
        message == "tensor" and sum(f.number in (_FLOAT_DATA, _RAW_DATA) for f in fields) == 1
    )
    pieces = []
    for field in large:
        if inner := _PATHS_TO_TENSORS[message].get(field.number):
            new = _delimited(field.number, _strip(data, field.payload, field.end, inner, depth + 1))
        elif liftable and field.number in (_FLOAT_DATA, _RAW_DATA):
            new = _delimited(
                _SEGMENT, b"\x08%b\x10%b" % (_encode(field.payload), _encode(field.end))
            )
        else:
            continue
        pieces += [data[start : field.start], new]
        start = field.end
    return b"".join([*pieces, data[start:end]])


def _fields(data: bytes, position: int, end: int) -> Iterator[_Field]:
    while position < end:
        tag, payload = _decode(data, position, end)
        encoding = tag & 7
        if tag < 8 or encoding not in (_VARINT, _FIXED64, _DELIMITED, _FIXED32):
            raise ModelError(f"byte {position:,} does not begin a protobuf field")
        if encoding == _DELIMITED:
            length, payload = _decode(data, payload, end)
        elif encoding == _VARINT:
            length = _decode(data, payload, end)[1] - payload
        else:
            length = 8 if encoding == _FIXED64 else 4
        if payload + length > end:
            raise CutShort(f"a field ends at byte {payload + length:,}, past {end:,}")
        yield _Field(tag >> 3, encoding == _DELIMITED, position, payload, payload + length)
        position = payload + length


def _decode(data: bytes, position: int, end: int) -> tuple[int, int]:
    """A variable-length integer, and the position after it."""
    value = 0
    for shift in range(0, 70, 7):
        if position >= end:
            raise CutShort(f"a number runs past byte {end:,}")
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise ModelError(f"the number before byte {position:,} is too long")


def _encode(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def _delimited(number: int, payload: bytes) -> bytes:
    return _encode(number << 3 | _DELIMITED) + _encode(len(payload)) + payload
