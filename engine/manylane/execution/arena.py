"""Laying out an arena: buffers that are never alive together share bytes."""

from __future__ import annotations

from collections.abc import Sequence

from manylane.backends.cpu.tape import Buffer

ALIGNMENT = 64
_MOST_NEIGHBOURS = 128


def lay_out(buffers: Sequence[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the arena's size. The largest go first, into the lowest gap."""
    neighbours, crowded = _neighbours(buffers)
    spans: dict[Buffer, tuple[int, int]] = {}
    for buffer in sorted(neighbours, key=lambda each: -each.size):
        start, size = 0, _aligned(buffer.size)
        for low, high in sorted([spans[other] for other in neighbours[buffer] if other in spans]):
            if start + size <= low:
                break
            if high > start:
                start = high
        spans[buffer] = start, start + size
    top = max((high for _, high in spans.values()), default=0)
    offsets = {buffer: low for buffer, (low, _) in spans.items()}
    for buffer in crowded:
        offsets[buffer], top = top, top + _aligned(buffer.size)
    return offsets, top


def _neighbours(buffers: Sequence[Buffer]) -> tuple[dict[Buffer, list[Buffer]], list[Buffer]]:
    """Who is alive together with whom. Those born into a crowd share nothing, to stay linear."""
    neighbours: dict[Buffer, list[Buffer]] = {}
    alive: list[Buffer] = []
    crowded = []
    for buffer in sorted(buffers, key=lambda each: each.first):
        alive = [other for other in alive if other.last >= buffer.first]
        if len(alive) >= _MOST_NEIGHBOURS:
            crowded.append(buffer)
            continue
        neighbours[buffer] = alive.copy()
        for other in alive:
            neighbours[other].append(buffer)
        alive.append(buffer)
    return neighbours, crowded


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
