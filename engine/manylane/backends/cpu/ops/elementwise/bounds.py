"""Relu and Clip, which kernels apply as two bounds on what they store."""

from __future__ import annotations

import math

from manylane.graph import Layer, Tensor

UNBOUNDED = (-math.inf, math.inf)


def bounds_of(layer: Layer) -> tuple[float, float] | None:
    """None for any other layer, and for bounds that are not constants in order."""
    if layer.op not in ("Relu", "Clip"):
        return None
    low = 0 if layer.op == "Relu" else scalar(layer.input(1), -math.inf)
    high = scalar(layer.input(2), math.inf)
    return (low, high) if low is not None and high is not None and low <= high else None


def scalar(tensor: Tensor | None, default: float | None = None) -> float | None:
    """The number in a constant of one element, or `default` for an input that is left out."""
    if tensor is None:
        return default
    return tensor.value.item() if tensor.value is not None and tensor.value.size == 1 else None
