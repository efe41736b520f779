"""Inference requests and responses, with Triton's extensions for binary tensors and sequences."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

from pydantic import Field
from pydantic_core import to_json

from manylane import Priority, TensorInfo
from manylane.errors import InputError
from manylane.graph import Array, Value
from manylane.limits import MAX_RANK, MAX_REQUEST_TENSORS
from manylane.serving import large_json, tensors
from manylane.serving.answers import Body
from manylane.serving.messages import Count, Message, checked, priority_of
from manylane.serving.pacing import Steps
from manylane.serving.refusals import quote

JSON_LENGTH_HEADER = "inference-header-content-length"
_SLICE_TENSORS = 32

_Id = Annotated[str, Field(max_length=1024)]


class _InputParameters(Message):
    binary_data_size: Count | None = None


class _Input(Message):
    name: str
    datatype: str
    shape: list[Count] = Field(max_length=MAX_RANK, fail_fast=True)
    data: Any = None
    parameters: _InputParameters | None = None


class _OutputParameters(Message):
    binary_data: bool | None = None


class _Output(Message):
    name: str
    parameters: _OutputParameters | None = None


class _Parameters(Message):
    priority: Count = 0
    timeout: Count = 0
    binary_data_output: bool = False
    sequence_id: Count | _Id = 0
    sequence_start: bool = False
    sequence_end: bool = False


class _Request(Message):
    id: _Id | None = None
    model_name: str | None = None
    """KServe's clients repeat the name from the path."""
    inputs: list[_Input] = Field(max_length=MAX_REQUEST_TENSORS, fail_fast=True)
    outputs: list[_Output] | None = Field(None, max_length=MAX_REQUEST_TENSORS, fail_fast=True)
    parameters: _Parameters | None = None


class SequenceStep(NamedTuple):
    id: int | str
    starts: bool
    ends: bool


@dataclass(frozen=True, slots=True)
class Inference:
    """A decoded request."""

    inputs: dict[str, Array] | memoryview
    """Or else the bytes of the model's only input."""
    id: str | None = None
    outputs: dict[str, bool] = field(default_factory=dict)
    """Those asked for, and whether each is to be binary. If empty, all are wanted."""
    binary: bool = True
    priority: Priority = Priority.MEDIUM
    timeout: float | None = None
    sequence: SequenceStep | None = None

    def select_outputs(self, names: Collection[str]) -> dict[str, bool]:
        for name in self.outputs:
            if name not in names:
                known = ", ".join(map(repr, names))
                raise InputError(f"unknown output {quote(name)}: the model has {known}")
        return self.outputs or dict.fromkeys(names, self.binary)

    def inputs_for(self, infos: Sequence[TensorInfo]) -> dict[str, Array]:
        if isinstance(self.inputs, dict):
            return self.inputs
        if len(infos) != 1:
            raise InputError(f"a raw binary request is one input, and the model has {len(infos)}")
        try:
            return {infos[0].name: tensors.decode_raw(infos[0], self.inputs)}
        except InputError as error:
            raise InputError(f"raw input {infos[0].name!r}: {error}") from None


def decode_request(body: memoryview, json_length: str | None) -> Steps[Inference]:
    """`json_length` is the value of its header."""
    split = len(body) if json_length is None else _read_length(json_length, len(body))
    if json_length is not None and not split:
        return Inference(body)
    document = yield from large_json.parse(body[:split], has_tensors=True)
    return (yield from read_request(document, body[split:]))


def read_request(document: object, binary: memoryview) -> Steps[Inference]:
    request = checked(_Request, document)
    parameters = request.parameters or _Parameters()
    outputs = {}
    for output in request.outputs or ():
        if output.name in outputs:
            raise InputError(f"output {quote(output.name)} is asked for twice")
        is_binary = output.parameters.binary_data if output.parameters else None
        outputs[output.name] = parameters.binary_data_output if is_binary is None else is_binary
    step = SequenceStep(parameters.sequence_id, parameters.sequence_start, parameters.sequence_end)
    if not step.id and (step.starts or step.ends):
        raise InputError("sequence_start and sequence_end need a sequence_id")
    return Inference(
        (yield from _decode_inputs(request.inputs, binary)),
        request.id,
        outputs,
        parameters.binary_data_output,
        priority_of(parameters.priority),
        parameters.timeout / 1e6 or None,
        step if step.id else None,
    )


def describe_output(name: str, value: Value) -> Steps[tuple[dict[str, Any], Array]]:
    try:
        datatype, array = yield from tensors.as_tensor(value)
    except InputError as error:
        raise InputError(f"output {name!r}: {error}; ask for the others by name") from None
    return {"name": name, "datatype": datatype, "shape": array.shape}, array


def encode_response(
    body: Body, fields: Mapping[str, str], values: Mapping[str, Value], wanted: Mapping[str, bool]
) -> Steps[int | None]:
    """Writes to `body`. If binary tensors follow its JSON, it gives the length of that."""
    blobs = []
    body.write(to_json({**fields, "outputs": []})[:-2])
    for index, (name, is_binary) in enumerate(wanted.items()):
        output, array = yield from describe_output(name, values[name])
        body.write(b"," * (index > 0))
        if is_binary:
            blobs.append((yield from tensors.to_bytes(array)))
            body.write(to_json(output | {"parameters": {"binary_data_size": len(blobs[-1])}}))
            continue
        body.write(to_json(output | {"data": []})[:-2])
        for number, piece in enumerate(tensors.slices(array)):
            if number:
                yield
            body.write(b"," * (number > 0) + to_json(piece, inf_nan_mode="constants")[1:-1])
        body.write(b"]}")
    body.write(b"]}")
    length = body.nbytes
    for blob in blobs:
        body.write(blob)
    return length if blobs else None


def _read_length(header: str, body_bytes: int) -> int:
    if not re.fullmatch("[0-9]{1,18}", header) or int(header) > body_bytes:
        raise InputError(
            f"Inference-Header-Content-Length is {quote(header)}, "
            f"and the body has {body_bytes:,} bytes"
        )
    return int(header)


def _decode_inputs(inputs: list[_Input], rest: memoryview) -> Steps[dict[str, Array]]:
    arrays: dict[str, Array] = {}
    for each in inputs:
        size, data = each.parameters.binary_data_size if each.parameters else None, each.data
        try:
            if each.name in arrays:
                raise InputError("it is given twice")
            if (size is None) == (data is None):
                raise InputError("it needs either data or the parameter binary_data_size")
            if isinstance(data, dict | str | int | float):
                raise InputError("its data must be a list")
            if size is not None and size > len(rest):
                raise InputError(f"binary_data_size is {size:,}, and {len(rest):,} bytes are left")
            if size is not None:
                data, rest = rest[:size], rest[size:]
            arrays[each.name] = yield from tensors.decode(each.datatype, each.shape, data)
        except InputError as error:
            raise InputError(f"input {quote(each.name)}: {error}") from None
        if len(arrays) % _SLICE_TENSORS == 0:
            yield
    if rest:
        raise InputError(f"{len(rest):,} bytes at the end of the body belong to no input")
    return arrays
