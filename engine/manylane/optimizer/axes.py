"""Which axes a layer works on, counted from the front. Each may raise `Unknown`."""

from __future__ import annotations

from collections.abc import Sequence

from manylane.graph import Layer, Tensor
from manylane.operators.movement.shapes import permutation as checked_permutation
from manylane.operators.movement.slicing import pad_widths


def axis_of(layer: Layer) -> int:
    return layer.attributes["axis"] % max(layer.operand(0).rank, 1)


def permutation(transpose: Layer) -> tuple[int, ...]:
    """It is checked again, since a rewrite may have brought the input's rank to light."""
    x, perm = transpose.operand(0), transpose.attributes["perm"]
    return checked_permutation(len(perm) if perm and x.shape is None else x.rank, perm or None)


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def reduced_axes(reduction: Layer) -> list[int]:
    rank = reduction.operand(0).rank
    listed = _listed(reduction.input(1), rank)
    return listed if listed or reduction.attributes["noop_with_empty_axes"] else list(range(rank))


def sliced_axes(layer: Layer) -> list[int]:
    if layer.input(3) is None:
        return list(range(layer.operand(1).size))
    return _listed(layer.input(3), layer.operand(0).rank)


def padding(pad: Layer) -> list[tuple[int, int]]:
    """What a Pad adds before and after each axis."""
    widths = pad_widths(pad.operand(0), pad.operand(1), pad.input(3))
    return [(int(before), int(after)) for before, after in widths]


def channel_axis(spatial: Layer) -> int:
    return spatial.output.rank - 1 if spatial.attributes["channels_last"] else 1


def _listed(axes: Tensor | None, rank: int) -> list[int]:
    return [] if axes is None else [axis % max(rank, 1) for axis in axes.array.ravel().tolist()]
