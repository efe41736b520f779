"""Telling a model's format from its content, and handing it to the importer."""

from __future__ import annotations

from manylane.errors import ManylaneError, ModelError, UsageError
from manylane.faults import locating
from manylane.formats.copying import copy_graph
from manylane.formats.structure import Parsed, Structure
from manylane.graph import Graph
from manylane.profiling.profiler import Profiler
from manylane.sources import Fetched, Source, fetch
from manylane.sources.mistakes import mistake


def read_model(
    source: Source | Fetched, *, signature: str | None = None, with_variables: bool = False
) -> Graph:
    """A new graph, with a new profiler. Later changes to `source` do not reach it.

    `with_variables` makes a trailing input and output, paired in `graph.state`, of each TFLite
    variable that a run can change.
    """
    profiler = Profiler()
    with profiler.phase("parse"), locating("reading the model"):
        graph = _read(fetch(source), signature, with_variables)
    for each in graph.walk():
        each.profiler = profiler
    return graph


def structure_of(model: Fetched) -> Structure | None:
    """None for what is not a sound file. Reading it tells what is wrong."""
    if not isinstance(model.content, bytes):
        return None
    try:
        if model.is_tflite:
            from manylane.formats.tflite.splitting import split_tflite

            return split_tflite(model.content)
        from manylane.formats.onnx.splitting import split_onnx

        return None if _mistake(model.content) else split_onnx(model.content, model.read_external)
    except ManylaneError:
        return None


def _read(model: Fetched, signature: str | None, with_variables: bool) -> Graph:
    if isinstance(model, Parsed):
        return model.read(signature, with_variables)
    content = model.content
    if model.is_tflite and isinstance(content, bytes):
        from manylane.formats.tflite import read_tflite

        return read_tflite(content, signature, with_variables)
    if signature is not None:
        raise UsageError(f"signature={signature!r} was given, and only TFLite models have them")
    if isinstance(content, Graph):
        return copy_graph(content)
    if cause := _mistake(content):
        raise ModelError(f"{model.origin} {cause}")
    from manylane.formats.onnx.model import read_onnx

    return read_onnx(content, model.origin, model.read_external)


def _mistake(content: bytes) -> str | None:
    """An ONNX file has no identifier, but nearly always begins with the tag of its ir_version."""
    return None if content.startswith(b"\x08") and content[8:9] != b"{" else mistake(content)
