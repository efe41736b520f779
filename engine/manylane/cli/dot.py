"""A graph in Graphviz's DOT language."""

from __future__ import annotations

from collections.abc import Iterator

from manylane.graph import Graph, Tensor, subgraphs
from manylane.profiling.text import printable

_FILLS = {"cpu": "#d9e8fb", "reference": "#fde7cc", None: "#eeeeee"}
_OTHER_FILL = "#d8f3e4"
_MAX_LINE = 120


def to_dot(graph: Graph) -> str:
    """Layers are coloured by backend. Constants are left out, and subgraphs are boxed."""
    lines = [
        "digraph model {",
        'node [shape=box, style="rounded,filled", fontname="Helvetica", fontsize=11];',
        'edge [fontname="Helvetica", fontsize=9];',
        *_statements(graph, "n"),
        "}",
    ]
    return "\n".join(lines) + "\n"


def _statements(graph: Graph, prefix: str) -> Iterator[str]:
    # Node ids are made of positions alone, so names appear nowhere but in quoted labels.
    writers: dict[Tensor, str] = {}

    def edge(tensor: Tensor, reader: str) -> Iterator[str]:
        if tensor in writers:
            shape = "" if tensor.info.shape is None else list(tensor.info.shape)
            yield f"{writers[tensor]} -> {reader} [label={_label(f' {tensor.dtype}{shape}')}];"

    for index, tensor in enumerate(graph.inputs):
        writers[tensor] = f"{prefix}_in{index}"
        yield f"{writers[tensor]} [label={_label(tensor.name)}, shape=ellipse, style=solid];"
    for index, layer in enumerate(graph.layers):
        node = f"{prefix}_{index}"
        label = _label(layer.op, layer.name, layer.backend or "")
        yield f'{node} [label={label}, fillcolor="{_FILLS.get(layer.backend, _OTHER_FILL)}"];'
        for tensor in dict.fromkeys(layer.operands):
            yield from edge(tensor, node)
        writers.update(dict.fromkeys(layer.outputs, node))
        for number, (role, subgraph) in enumerate(subgraphs(layer).items()):
            yield f"subgraph cluster_{node}_{number} {{ label={_label(f'{role} of {layer.name}')};"
            yield from _statements(subgraph, f"{node}_{number}")
            yield "}"
    for index, tensor in enumerate(graph.outputs):
        yield f"{prefix}_out{index} [label={_label(tensor.name)}, shape=ellipse, style=bold];"
        yield from edge(tensor, f"{prefix}_out{index}")


def _label(*lines: str) -> str:
    """Graphviz reads backslash sequences and HTML entities even inside quotes."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    texts = (printable(line[:_MAX_LINE]).translate(escapes) for line in lines if line)
    return '"' + "\\n".join(texts) + '"'
