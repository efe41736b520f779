"""An async, multi-tenant execution engine for neural networks. `docs/api.md` is the reference."""

import importlib
from typing import TYPE_CHECKING, Any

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
from manylane.runtime.handles import WorkingMemory
from manylane.runtime.network import Network
from manylane.runtime.options import MemorySource, Priority
from manylane.runtime.outputs import Outputs
from manylane.runtime.runtime import Runtime
from manylane.runtime.statistics import Statistics

if TYPE_CHECKING:
    from manylane.builder import GraphBuilder
    from manylane.operators.custom import custom_operator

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

_ON_FIRST_USE = {"GraphBuilder": "manylane.builder", "custom_operator": "manylane.operators.custom"}
"""They bring in every operator, which a process that runs cached networks may never need."""


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_ON_FIRST_USE[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *_ON_FIRST_USE]
