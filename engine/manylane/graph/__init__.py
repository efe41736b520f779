"""Tensors, layers and graphs: what every stage of a load reads and rewrites."""

from manylane.graph.dims import Dim, Shape, Unknown
from manylane.graph.graph import Graph, subgraphs
from manylane.graph.layer import Layer, LayerInfo, expanded
from manylane.graph.links import Lineage, Links
from manylane.graph.state import StatePair, StateSlot
from manylane.graph.tensor import (
    Array,
    DType,
    Kind,
    Quantization,
    Tensor,
    TensorInfo,
    Value,
    scalar,
)

__all__ = [
    "Array",
    "DType",
    "Dim",
    "Graph",
    "Kind",
    "Layer",
    "LayerInfo",
    "Lineage",
    "Links",
    "Quantization",
    "Shape",
    "StatePair",
    "StateSlot",
    "Tensor",
    "TensorInfo",
    "Unknown",
    "Value",
    "expanded",
    "scalar",
    "subgraphs",
]
