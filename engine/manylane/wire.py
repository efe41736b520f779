"""Protobuf's wire format, for taking large fields out of a message without copying them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from manylane.errors import ModelError

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


class CutShort(ModelError):
    """A field runs past the end of what holds it."""


class Field(NamedTuple):
    number: int
    delimited: bool
    start: int
    payload: int
    end: int


def fields_in(data: bytes, position: int, end: int) -> Iterator[Field]:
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
        yield Field(tag >> 3, encoding == _DELIMITED, position, payload, payload + length)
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


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def delimited(number: int, payload: bytes) -> bytes:
    return heading(number, len(payload)) + payload


def heading(number: int, length: int) -> bytes:
    """What goes before the bytes of a field."""
    return varint(number << 3 | _DELIMITED) + varint(length)
