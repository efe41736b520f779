"""Reading an ONNX file."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto

from manylane.errors import ModelError
from manylane.faults import blame
from manylane.formats.onnx.catalogue import Functions, read_opsets
from manylane.formats.onnx.scope import Model, Scope
from manylane.formats.onnx.skeleton import skeleton
from manylane.formats.onnx.survey import survey
from manylane.formats.onnx.values import Decoder, declared_tensor
from manylane.graph import Graph, Tensor
from manylane.wire import CutShort

_SMALL_FILE = 128 << 10
"""Protobuf copies the weights of a smaller one in less time than it takes to lift them out."""


def read_onnx(data: bytes, origin: str, read_external: Callable[[str], bytes] | None) -> Graph:
    return import_model(parse(data, origin), Decoder(data, read_external))


def import_model(proto: ModelProto, decoder: Decoder) -> Graph:
    opsets, functions = read_opsets(proto.opset_import), Functions(proto.functions)
    survey(proto.graph.node, opsets, functions)
    scope = Scope(Model(decoder, functions), opsets)
    graph = scope.import_graph(proto.graph, declared_inputs(proto.graph))
    graph.metadata = metadata_of(proto)
    for output in proto.graph.output:
        declared = output.type.tensor_type.shape.dim
        graph.labels[str(output.name)] = tuple(str(dim.dim_param) or None for dim in declared)
    return graph


def parse(data: bytes, origin: str) -> ModelProto:
    try:
        proto = _decode(data)
    except (ModelError, DecodeError) as error:
        if not data.startswith(b"\x08"):
            raise ModelError(f"{origin} is neither an ONNX nor a TFLite model") from error
        state = "cut short" if isinstance(error, CutShort) else "damaged"
        raise ModelError(f"{origin} is {state}: {error}") from error
    if not proto.HasField("graph"):
        raise ModelError(f"{origin} holds no graph: it is cut short, or is not an ONNX model")
    if not proto.graph.output:
        raise ModelError(f"{origin} has no outputs")
    return proto


def _decode(data: bytes) -> ModelProto:
    if len(data) < _SMALL_FILE:
        with suppress(DecodeError):  # The skeleton tells better what is wrong.
            return ModelProto.FromString(data)
    return ModelProto.FromString(skeleton(data))


def declared_inputs(graph: GraphProto) -> list[Tensor]:
    """Older files list their weights among the inputs, and those stay constants."""
    constants = {each.name for each in graph.initializer}
    constants.update(each.values.name for each in graph.sparse_initializer)
    inputs = []
    for each in graph.input:
        if each.name not in constants:
            with blame(f"input {each.name!r}", ModelError):
                inputs.append(declared_tensor(str(each.name), each.type))
    return inputs


def metadata_of(proto: ModelProto) -> dict[str, bytes]:
    return {str(each.key): _as_bytes(each.value) for each in proto.metadata_props}


def _as_bytes(text: str | bytes) -> bytes:
    """Protobuf gives a string that is not UTF-8 as bytes."""
    return text if isinstance(text, bytes) else text.encode()
