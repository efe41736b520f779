"""Taking the weights out of a file."""

from __future__ import annotations

import bisect
import itertools

from manylane.errors import ModelError, UnsupportedError
from manylane.formats.structure import Structure, is_weight
from manylane.formats.tflite.flatbuffer import Flatbuffer, Table
from manylane.formats.tflite.model import Model
from manylane.formats.tflite.tensors import declare, initial_value
from manylane.formats.tflite.translator import Translator
from manylane.graph import Array, Graph


class _Fenced(Flatbuffer):
    """Refuses to read the weights, which a crafted file's tables may overlap."""

    def __init__(self, data: bytes, edges: list[int]) -> None:
        super().__init__(data)
        self._edges = edges

    def check(self, position: int, size: int) -> None:
        super().check(position, size)
        before = bisect.bisect(self._edges, position)
        if size and (before % 2 or before < bisect.bisect(self._edges, position + size - 1)):
            raise ModelError("the TFLite file is damaged: its weights overlap something else")


def split_tflite(data: bytes) -> Structure:
    model = Model(Flatbuffer(data))
    tables = [x for graph in model.subgraphs for x in graph.tensors if _is_weight(model, x)]
    spans = sorted({model.place(each.number(2, "I")) for each in tables})
    edges = [edge for start, size in spans for edge in (start, start + size)]
    if edges != sorted(edges):
        raise ModelError("its buffers overlap")
    bounds = [0, *edges, len(data)]
    rest = [data[start:end] for start, end in [*itertools.pairwise(bounds)][::2]]

    def weights() -> list[Array]:
        tensors = [initial_value(model, each, declare(each, 0)) for each in tables]
        return [each.array for each in tensors if each]

    def read(weights: list[Array], signature: str | None, with_variables: bool) -> Graph:
        fenced = Model(_Fenced(data, edges))
        fenced.given = dict(zip([each.position for each in tables], weights, strict=True))
        return Translator(fenced, with_variables).translate(signature)

    return Structure(b"".join([b"tflite%a" % bounds, *rest]), None, model.metadata(), weights, read)


def _is_weight(model: Model, tensor: Table) -> bool:
    if not model.buffer(tensor.number(2, "I")):
        return False
    declared = declare(tensor, 0)
    if tensor.table(6) or declared.quantization:  # Each model has scales of its own.
        raise UnsupportedError("weights that cannot be told from the structure")
    return is_weight(declared.dtype, tensor.ints(0))
