"""A layer's description in JSON types, for the `network.details` event."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from manylane.graph import Layer, LayerInfo, Tensor

_LONGEST_LIST = 32


def describe(
    layer: Layer, info: LayerInfo, kernels: Sequence[object], packed_bytes: int
) -> dict[str, Any]:
    return {
        "id": info.id,
        "name": info.name,
        "op": info.op,
        "backend": info.backend,
        "kernel": " + ".join(map(repr, kernels)) or None,
        "sources": list(layer.sources),
        "inputs": [_tensor(tensor) for tensor in layer.operands if tensor.value is None],
        "outputs": [_tensor(tensor) for tensor in layer.outputs],
        "weights": [
            _tensor(tensor) | {"bytes": tensor.value.nbytes}
            for tensor in layer.operands
            if tensor.value is not None
        ],
        "packed_bytes": packed_bytes,
        "parameters": {k: _plain(v) for k, v in layer.attributes.items() if v is not None},
    }


def _tensor(tensor: Tensor) -> dict[str, Any]:
    shape = tensor.info.shape
    dtype = tensor.dtype.type.__name__.rstrip("_")
    return {"name": tensor.name, "dtype": dtype, "shape": None if shape is None else list(shape)}


def _plain(value: Any) -> Any:
    match value:
        case np.ndarray() | np.generic() if value.size <= _LONGEST_LIST:
            return _plain(value.tolist())
        case np.ndarray():
            return f"{value.size} values"
        case list() | tuple():
            return [*map(_plain, value)] if len(value) <= _LONGEST_LIST else f"{len(value)} values"
        case float():
            return value if math.isfinite(value) else str(value)
        case int() | str() | None:
            return value
    return str(getattr(value, "name", value))
