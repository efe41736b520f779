"""Relu and Clip, which kernels apply as two bounds on what they store."""

from __future__ import annotations

import math

from manylane.graph import Layer, scalar

UNBOUNDED = (-math.inf, math.inf)


def bounds_of(layer: Layer) -> tuple[float, float] | None:
    """None for any other layer, and for bounds that are not constants in order."""
    if layer.op not in ("Relu", "Clip"):
        return None
    low = 0 if layer.op == "Relu" else scalar(layer.input(1), -math.inf)
    high = scalar(layer.input(2), math.inf)
    return (low, high) if low is not None and high is not None and low <= high else None
