"""The `cpu` backend: Numba kernels with explicit vectors, recorded on a tape.

Its names are imported when first used, since linking a cached network needs none of the lowering.
"""

import importlib
from typing import Any

__all__ = ["CpuBackend"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.backend"), name)
