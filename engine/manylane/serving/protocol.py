"""The bodies of inference requests and responses, with the extension for binary tensors."""

from __future__ import annotations

import codecs
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_json

from manylane import Priority
from manylane.errors import InputError
from manylane.graph import Array, Value
from manylane.limits import MAX_RANK, MAX_REQUEST_TENSORS
from manylane.serving import tensors
from manylane.serving.refusals import explain, quote

JSON_LENGTH_HEADER = "inference-header-content-length"
_PRIORITIES = {0: Priority.MEDIUM, 1: Priority.HIGH, 2: Priority.MEDIUM}

_Count = Annotated[int, Field(ge=0, lt=1 << 64)]


class Message(BaseModel):
    """A field that the server does not know is refused, since it might change the answer."""

    model_config = ConfigDict(extra="forbid", strict=True)


M = TypeVar("M", bound=Message)


class _InputParameters(Message):
    binary_data_size: _Count | None = None


class _Input(Message):
    name: str
    datatype: str
    shape: list[_Count] = Field(max_length=MAX_RANK, fail_fast=True)
    data: list[Any] | None = None
    parameters: _InputParameters | None = None


class _OutputParameters(Message):
    binary_data: bool | None = None


class _Output(Message):
    name: str
    parameters: _OutputParameters | None = None


class _Parameters(Message):
    priority: _Count = 0
    timeout: _Count = 0
    binary_data_output: bool = False


class _Request(Message):
    id: str | None = Field(None, max_length=1024)
    model_name: str | None = None
    """KServe's clients repeat the name from the path."""
    inputs: list[_Input] = Field(max_length=MAX_REQUEST_TENSORS, fail_fast=True)
    outputs: list[_Output] | None = Field(None, max_length=MAX_REQUEST_TENSORS)
    parameters: _Parameters | None = None


@dataclass(frozen=True, slots=True)
class Inference:
    """A decoded request."""

    id: str | None
    inputs: dict[str, Array]
    outputs: dict[str, bool]
    """Those asked for, and whether each is to be binary. If empty, all are wanted."""
    binary: bool
    priority: Priority
    timeout: float | None

    def select_outputs(self, names: Collection[str]) -> dict[str, bool]:
        for name in self.outputs:
            if name not in names:
                known = ", ".join(map(repr, names))
                raise InputError(f"unknown output {quote(name)}: the model has {known}")
        return self.outputs or dict.fromkeys(names, self.binary)


def parse(kind: type[M], text: bytes) -> M:
    try:
        return kind.model_validate_json(text.removeprefix(codecs.BOM_UTF8))
    except ValidationError as error:
        raise InputError(f"bad request: {explain(error)}") from None


def decode_request(body: bytes, json_length: str | None) -> Inference:
    """`json_length` is the value of its header. Raises `InputError`, and nothing else."""
    split = len(body) if json_length is None else _read_length(json_length, len(body))
    request = parse(_Request, body[:split])
    parameters = request.parameters or _Parameters()
    outputs = {}
    for output in request.outputs or ():
        if output.name in outputs:
            raise InputError(f"output {quote(output.name)} is asked for twice")
        binary = output.parameters.binary_data if output.parameters else None
        outputs[output.name] = parameters.binary_data_output if binary is None else binary
    return Inference(
        request.id,
        _decode_inputs(request.inputs, memoryview(body)[split:]),
        outputs,
        parameters.binary_data_output,
        _PRIORITIES.get(parameters.priority, Priority.LOW),
        parameters.timeout / 1e6 or None,
    )


def encode_response(
    fields: Mapping[str, str], values: Mapping[str, Value], wanted: Mapping[str, bool]
) -> tuple[bytes, int | None]:
    """Gives the body and, if binary tensors follow its JSON, the length of that."""
    outputs, blobs = [], []
    for name, binary in wanted.items():
        try:
            datatype, array = tensors.as_tensor(values[name])
        except InputError as error:
            raise InputError(f"output {name!r}: {error}; ask for the others by name") from None
        output: dict[str, Any] = {"name": name, "datatype": datatype, "shape": array.shape}
        if binary:
            blobs.append(tensors.to_bytes(array))
            output["parameters"] = {"binary_data_size": len(blobs[-1])}
        else:
            output["data"] = array.ravel().tolist()
        outputs.append(output)
    text = to_json({**fields, "outputs": outputs}, inf_nan_mode="constants")
    return b"".join([text, *blobs]), len(text) if blobs else None


def _read_length(header: str, body_bytes: int) -> int:
    if not re.fullmatch("[0-9]{1,18}", header) or int(header) > body_bytes:
        raise InputError(
            f"Inference-Header-Content-Length is {quote(header)}, "
            f"and the body has {body_bytes:,} bytes"
        )
    return int(header)


def _decode_inputs(inputs: list[_Input], rest: memoryview) -> dict[str, Array]:
    arrays = {}
    for each in inputs:
        size = each.parameters.binary_data_size if each.parameters else None
        data: list[Any] | memoryview
        try:
            if each.name in arrays:
                raise InputError("it is given twice")
            if size is None and each.data is not None:
                data = each.data
            elif size is None or each.data is not None:
                raise InputError("it needs either data or the parameter binary_data_size")
            elif size > len(rest):
                raise InputError(f"binary_data_size is {size:,}, and {len(rest):,} bytes are left")
            else:
                data, rest = rest[:size], rest[size:]
            arrays[each.name] = tensors.decode(each.datatype, each.shape, data)
        except InputError as error:
            raise InputError(f"input {quote(each.name)}: {error}") from None
    if rest:
        raise InputError(f"{len(rest):,} bytes at the end of the body belong to no input")
    return arrays
