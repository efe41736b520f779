"""What the kernels for many queries and for few have in common."""

import numpy as np

from manylane.backends.cpu.ops.attention.records import Scoring, Sizes, Strides
from manylane.backends.cpu.vectors import Floats, Vector, address, inline, splat, sqrt
from manylane.backends.cpu.vectors.elementary import tanh


@inline
def head_of(tensor: Floats, at: Strides, batch: int, head: int) -> Floats:
    return tensor + (batch * at.batch + head * at.head)


@inline
def keys_seen(scoring: Scoring, sizes: Sizes, batch: int, query: int) -> tuple[int, int]:
    """The first key that a query sees, and the one after its last. Neither falls as it rises."""
    end = scoring.lasts[batch] + 1 if address(scoring.lasts) else sizes.keys
    if scoring.causal:
        end = min(end, max(end - sizes.queries, 0) + query + 1)
    first = max(end - scoring.window, 0) if scoring.window else 0
    end = max(min(end, sizes.keys), 0)
    return min(first, end), end


@inline
def scale_of(scoring: Scoring, sizes: Sizes) -> Vector:
    return splat(scoring.scale) if scoring.scale else 1.0 / sqrt(splat(np.float32(sizes.depth)))


@inline
def sink_of(scoring: Scoring, head: int) -> float:
    if address(scoring.sinks):
        return scoring.sinks[head * scoring.sink_stride]
    return np.float32(-np.inf)  # type: ignore[return-value]


@inline
def capped(scores: Vector, softcap: float) -> Vector:
    return tanh(scores / softcap) * softcap
