"""What a backend is written against. `docs/backends.md` walks through an example."""

from manylane.backends.interface import (
    Backend,
    Failure,
    OptimizationViews,
    Subgraph,
    Substitution,
    Workload,
)
from manylane.graph import Layer, Tensor, TensorInfo

__all__ = [
    "Backend",
    "Failure",
    "Layer",
    "OptimizationViews",
    "Subgraph",
    "Substitution",
    "Tensor",
    "TensorInfo",
    "Workload",
]
