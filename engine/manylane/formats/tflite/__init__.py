"""TFLite files. Importing a family's module adds its operators to `emitter.TRANSLATIONS`."""

from manylane.formats.tflite import (  # noqa: F401
    arithmetic,
    control,
    conversions,
    custom,
    indexing,
    movement,
    products,
    recurrent,
    reductions,
    slices,
    spatial,
    variables,
)
from manylane.formats.tflite.flatbuffer import Flatbuffer
from manylane.formats.tflite.model import Model
from manylane.formats.tflite.translator import Translator
from manylane.graph import Graph

__all__ = ["read_tflite"]


def read_tflite(
    data: bytes | memoryview, signature: str | None = None, with_variables: bool = False
) -> Graph:
    """The graph of a signature, by default the first subgraph. Its weights are views of `data`."""
    model = Model(Flatbuffer(data))
    graph = Translator(model, with_variables).translate(signature)
    graph.metadata = model.metadata()
    return graph
