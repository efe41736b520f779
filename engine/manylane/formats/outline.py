"""What can be told of a model that cannot be imported."""

from __future__ import annotations

from typing import NamedTuple

from manylane.errors import ModelError, UnsupportedError
from manylane.graph import TensorInfo
from manylane.sources import Fetched


class Outline(NamedTuple):
    """The main graph as the file declares it, with each node's operator by its own name."""

    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    operators: list[str]


def outline(model: Fetched) -> Outline | None:
    """None if not even this much can be read."""
    if not isinstance(model.content, bytes):
        return None
    try:
        return _of_tflite(model.content) if model.is_tflite else _of_onnx(model.content)
    except (ModelError, UnsupportedError):
        return None


def _of_onnx(data: bytes) -> Outline:
    from manylane.formats.onnx.catalogue import qualified_name
    from manylane.formats.onnx.model import declared_inputs, parse
    from manylane.formats.onnx.values import declared_tensor

    graph = parse(data, "the model").graph
    typed = [each for each in graph.output if each.type.WhichOneof("value")]
    return Outline(
        [tensor.info for tensor in declared_inputs(graph)],
        [declared_tensor(str(each.name), each.type).info for each in typed],
        [qualified_name(node) for node in graph.node],
    )


def _of_tflite(data: bytes) -> Outline:
    from manylane.formats.tflite.flatbuffer import Flatbuffer
    from manylane.formats.tflite.model import Model, pick
    from manylane.formats.tflite.tensors import declare

    graph = pick(Model(Flatbuffer(data)).subgraphs, 0, "subgraph")

    def infos(indices: tuple[int, ...]) -> list[TensorInfo]:
        tensors = (declare(pick(graph.tensors, index, "tensor"), index) for index in indices)
        return [
            TensorInfo(each.name, each.dtype, each.shape, each.quantization) for each in tensors
        ]

    operators = [operation.kind for operation in graph.operations]
    return Outline(infos(graph.inputs), infos(graph.outputs), operators)
