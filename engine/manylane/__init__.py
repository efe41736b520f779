"""An async, multi-tenant execution engine for neural networks. `docs/api.md` is the reference."""

from manylane.builder import GraphBuilder
from manylane.errors import (
    DeadlineError,
    InputError,
    InternalError,
    ManylaneError,
    ModelError,
    OverloadedError,
    UnsupportedError,
    UsageError,
)
from manylane.graph import Graph, LayerInfo, TensorInfo
from manylane.operators.custom import custom_operator
from manylane.runtime.handles import WorkingMemory
from manylane.runtime.network import Network
from manylane.runtime.options import MemorySource, Priority
from manylane.runtime.outputs import Outputs
from manylane.runtime.runtime import Runtime
from manylane.runtime.statistics import Statistics

__all__ = [
    "DeadlineError",
    "Graph",
    "GraphBuilder",
    "InputError",
    "InternalError",
    "LayerInfo",
    "ManylaneError",
    "MemorySource",
    "ModelError",
    "Network",
    "Outputs",
    "OverloadedError",
    "Priority",
    "Runtime",
    "Statistics",
    "TensorInfo",
    "UnsupportedError",
    "UsageError",
    "WorkingMemory",
    "custom_operator",
]
