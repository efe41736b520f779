"""Lifts the weights out of a file before it is parsed.

The protobuf library would copy them, twice, while holding the GIL. In the skeleton that it gets
instead, a large tensor has no data, and its `segment` gives the data's place in the file.
"""

from __future__ import annotations

import itertools

from manylane.wire import delimited, fields_in, varint

_LARGE = 8 << 10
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


def skeleton(data: bytes) -> bytes:
    return _strip(data, 0, len(data), "model", depth=0)


def _strip(data: bytes, start: int, end: int, message: str, depth: int) -> bytes:
    most = _MOST_FIELDS.get(message)
    fields = list(itertools.islice(fields_in(data, start, end), most))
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
            new = delimited(field.number, _strip(data, field.payload, field.end, inner, depth + 1))
        elif liftable and field.number in (_FLOAT_DATA, _RAW_DATA):
            new = delimited(_SEGMENT, b"\x08%b\x10%b" % (varint(field.payload), varint(field.end)))
        else:
            continue
        pieces += [data[start : field.start], new]
        start = field.end
    return b"".join([*pieces, data[start:end]])
