"""Inference messages, to and from the forms that HTTP's requests take too."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from manylane import wire
from manylane.errors import InputError, ModelError
from manylane.limits import MAX_RANK, MAX_REQUEST_TENSORS
from manylane.serving import protocol, tensors
from manylane.serving.allowance import Permit
from manylane.serving.grpc.messages import CLASSES, RAW_INPUT, RAW_OUTPUT
from manylane.serving.pacing import SLICE_ELEMENTS, Steps
from manylane.serving.service import Result

_MOST_PARAMETERS, _MOST_FIELDS = 16, 3 * MAX_REQUEST_TENSORS + 32
_TOO_MANY = f"a request may name {MAX_REQUEST_TENSORS:,} inputs and as many outputs"


@dataclass
class _Typed:
    """The elements of a tensor that is not raw."""

    values: Sequence[Any]

    def pieces(self, shape: Sequence[int]) -> Iterator[list[Any]]:
        for start in range(0, len(self.values), SLICE_ELEMENTS):
            piece = list(self.values[start : start + SLICE_ELEMENTS])
            try:
                yield [each.decode() for each in piece] if type(piece[0]) is bytes else piece
            except UnicodeDecodeError:
                raise InputError("one of its strings is not UTF-8") from None


class Parsed(NamedTuple):
    message: Any
    raw: list[memoryview]


def parse(kind: str, data: bytes) -> Parsed:
    """Raw inputs stay where they are, since the library would copy each twice."""
    view, raw, rest = memoryview(data), [], []
    try:
        for field in islice(wire.fields_in(data, 0, len(data)), _MOST_FIELDS):
            if field.number == RAW_INPUT and field.delimited:
                raw.append(view[field.payload : field.end])
            else:
                rest.append(view[field.start : field.end])
        if len(raw) + len(rest) == _MOST_FIELDS:
            raise InputError(_TOO_MANY)
        return Parsed(CLASSES[kind].FromString(b"".join(rest)), raw)
    except (DecodeError, ModelError):
        raise InputError("bad request: the message cannot be parsed") from None


def parameters(pairs: Sequence[Any]) -> dict[str, Any]:
    """One past the most that any request has is enough for it to be refused."""
    chosen = [(x.key, x.value, x.value.WhichOneof("choice")) for x in pairs[:_MOST_PARAMETERS]]
    return {key: field and getattr(value, field) for key, value, field in chosen}


def decode_request(request: Any, raw: list[memoryview]) -> Steps[protocol.Inference]:
    inputs = request.inputs
    if max(len(inputs), len(request.outputs)) > MAX_REQUEST_TENSORS:
        raise InputError(_TOO_MANY)
    if raw and len(raw) != len(inputs):
        raise InputError(f"there are {len(inputs):,} inputs, and {len(raw):,} raw_input_contents")
    document = {
        "id": request.id or None,
        "parameters": parameters(request.parameters),
        "inputs": [_input(each, raw[at] if raw else None) for at, each in enumerate(inputs)],
        "outputs": [
            {"name": x.name, "parameters": parameters(x.parameters)} for x in request.outputs
        ],
    }
    return (yield from protocol.read_request(document, memoryview(b"")))


def encode_response(result: Result, permit: Permit) -> Steps[bytes]:
    outputs, parts = [], list[Any]()
    for name in result.wanted:
        output, array = yield from protocol.describe_output(name, result.outputs[name])
        data = yield from tensors.to_bytes(array)
        permit.hold_answer(len(data))
        outputs.append(output)
        parts += wire.heading(RAW_OUTPUT, len(data)), data
    head = CLASSES["InferResponse"](**result.fields, outputs=outputs).SerializeToString()
    return b"".join([head, *parts])


def _input(tensor: Any, raw: memoryview | None) -> dict[str, Any]:
    filled = [values for _, values in tensor.contents.ListFields()]
    if len(filled) + (raw is not None) > 1:
        raise InputError(f"input {tensor.name[:80]!r} has its contents in more than one field")
    return {
        "name": tensor.name,
        "datatype": tensor.datatype,
        "shape": list(tensor.shape[: MAX_RANK + 1]),
        "parameters": parameters(tensor.parameters),
        "data": _Typed(filled[0] if filled else ()) if raw is None else raw,
    }
