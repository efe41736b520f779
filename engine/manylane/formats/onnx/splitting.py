"""Taking the weights out of a parsed file."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
from onnx import AttributeProto, GraphProto, TensorProto

from manylane.errors import UnsupportedError
from manylane.formats.onnx.model import import_model, metadata_of, parse
from manylane.formats.onnx.values import Decoder, element_type
from manylane.formats.structure import LONGEST_SHAPE, Structure, is_weight
from manylane.graph import Array, Graph

Constant: TypeAlias = TensorProto | AttributeProto

_DATA = ["raw_data", "float_data", "int32_data", "int64_data", "double_data", "uint64_data"]
_DATA += ["segment", "data_location", "external_data"]
_REMARKS = "doc_string domain metadata_props model_version producer_name producer_version".split()  # noqa: SIM905
_FLOATS, _GRAPH, _TENSOR = AttributeProto.FLOATS, AttributeProto.GRAPH, AttributeProto.TENSOR
_PREDICTORS = {"LinearClassifier", "LinearRegressor", "Scaler"}
_PREDICTORS |= {"TreeEnsembleClassifier", "TreeEnsembleRegressor"}
"""Their weights are lists of floats, and they treat an array just as they do such a list."""


def split_onnx(data: bytes, read_external: Callable[[str], bytes] | None) -> Structure:
    proto = parse(data, "the model")
    name, metadata = str(proto.graph.name), metadata_of(proto)
    for field in _REMARKS:
        proto.ClearField(field)
    proto.graph.name = proto.graph.doc_string = ""
    emptied = {at: each for at, each in enumerate(_constants(proto.graph)) if _is_weight(each)}
    whole = [*map(_take_data, emptied.values())]

    def read(weights: list[Array], signature: str | None, with_variables: bool) -> Graph:
        # Protobuf gives the same object for a message as long as that object lives. The decoder
        # has no file, so it refuses any other tensor whose data is not in the key.
        given = dict(zip(map(id, emptied.values()), weights, strict=True))
        graph = import_model(proto, decoder := Decoder(b"", None, given))
        if decoder.untaken or signature is not None:
            raise UnsupportedError("a signature, or weights that a function takes as attributes")
        return graph

    key = b"onnx%a%b" % ([*emptied], proto.SerializeToString())
    decoder = Decoder(data, read_external)
    return Structure(key, name, metadata, lambda: [_decoded(decoder, x) for x in whole], read)


def _constants(graph: GraphProto) -> Iterator[Constant]:
    """Raises for weights that would stay in the structure, since a template must hold none."""
    if graph.sparse_initializer:
        raise UnsupportedError("sparse weights")
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            if (kind := attribute.type) == _GRAPH:
                yield from _constants(attribute.g)
            elif kind == _TENSOR and (node.op_type == "Constant" or node.domain == "ai.onnx.ml"):
                yield attribute.t
            elif kind == _FLOATS and node.domain == "ai.onnx.ml" and node.op_type in _PREDICTORS:
                yield attribute
            elif kind == _FLOATS and len(attribute.floats) > LONGEST_SHAPE:
                raise UnsupportedError("weights in an attribute")


def _is_weight(tensor: Constant) -> bool:
    if isinstance(tensor, AttributeProto) or is_weight(element_type(tensor.data_type), tensor.dims):
        return True
    lies_elsewhere = tensor.HasField("segment") or tensor.data_location == TensorProto.EXTERNAL
    return lies_elsewhere and tensor.data_type != TensorProto.STRING


def _take_data(constant: Constant) -> Constant:
    """Leaves only its type and shape, and gives it as it was."""
    whole: Any = type(constant)()
    whole.CopyFrom(constant)
    if isinstance(constant, AttributeProto):
        constant.i = len(constant.floats)
    for field in _DATA if isinstance(constant, TensorProto) else ["floats"]:
        constant.ClearField(field)
    return whole


def _decoded(decoder: Decoder, constant: Constant) -> Array:
    if isinstance(constant, TensorProto):
        return decoder.tensor(constant)
    return np.array(constant.floats, np.float64)
