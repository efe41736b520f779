"""Makes spatial operators channels-last, and pushes the layout changes to the graph's edges.

Each spatial operator is put between two Transposes. The second one, back to channels-first, then
sinks through every layer that can work in either layout, until it meets the first Transpose of
the next spatial operator and the two cancel.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

from manylane.graph import Graph, Layer, Tensor, Unknown
from manylane.operators.traits import (
    ALONG_AXIS,
    ELEMENTWISE,
    QUANTIZERS,
    REDUCTIONS,
    RESHAPES,
    SPATIAL,
)
from manylane.optimizer.axes import (
    axis_of,
    inverse,
    padding,
    permutation,
    reduced_axes,
    sliced_axes,
)
from manylane.optimizer.cleanup import SIMPLIFICATIONS, transposed
from manylane.optimizer.quantized import (
    quantized_constant,
    requantized,
    reshaped_constant,
    transposed_constant,
)
from manylane.optimizer.rewriter import (
    Change,
    Replacement,
    Rewriter,
    Rules,
    constant,
    integers,
    rule,
)
from manylane.optimizer.shapes import dimensions, reshaped


def move_channels_last(graph: Graph) -> bool:
    is_changed = False
    if graph.has(SPATIAL):
        is_changed |= Rules(_spatial, _sink, *SIMPLIFICATIONS).rewrite(graph)
        is_changed |= Rules(_transpose_before_dequantizing).rewrite(graph)
    return Rules(_transpose_as_reshape).rewrite(graph) or is_changed


def _to_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def _to_first(rank: int) -> tuple[int, ...]:
    return inverse(_to_last(rank))


def _moved(axis: int, rank: int) -> int:
    """Where an axis of a channels-first tensor is once the channels are last."""
    return _to_first(rank)[axis]


@rule(SPATIAL)
def _spatial(rewriter: Rewriter, layer: Layer) -> Replacement:
    if layer.attributes["channels_last"] or len(layer.outputs) > 1:
        return None
    x = layer.operand(0)
    convolves = layer.op in ("Conv", "ConvInteger", "ConvTranspose")
    rank = layer.operand(1).rank if convolves else x.rank
    if rank < 3:
        return None
    x = _transposed(rewriter, x, _to_last(rank))
    (result,) = rewriter.copy(layer, [x, *layer.inputs[1:]], channels_last=True)
    return _channels_first(rewriter, result, layer.output)


def _apply(
    rewriter: Rewriter, layer: Layer, *others: Tensor | None, **changes: Any
) -> list[Tensor]:
    """`layer` on its first input made channels-last, with its outputs turned back."""
    x = layer.operand(0)
    results = rewriter.copy(layer, [_channels_last(rewriter, x, x.rank), *others], **changes)
    return [_channels_first(rewriter, *pair) for pair in zip(results, layer.outputs, strict=True)]


def _channels_last(rewriter: Rewriter, x: Tensor, rank: int) -> Tensor:
    """`x`, which broadcasts to `rank` axes, as it is to be broadcast in the other layout."""
    if x.rank < rank and x.size == 1:
        return x
    shape = (1,) * (rank - x.rank) + x.dims
    if x.value is None and not quantized_constant(rewriter, x):
        return _transposed(rewriter, reshaped(rewriter, x, shape), _to_last(rank))
    sizes = [int(dim) for dim in shape]
    if sizes[1] == x.size:
        return reshaped_constant(rewriter, x, sizes[1:2] if x.rank < rank else _last(sizes))
    return transposed_constant(rewriter, reshaped_constant(rewriter, x, sizes), _to_last(rank))


def _channels_first(rewriter: Rewriter, result: Tensor, like: Tensor) -> Tensor:
    result.name = f"{like.name}/channels_last"
    return transposed(rewriter, result, _to_first(result.rank))


def _last(values: Sequence[Any]) -> list[Any]:
    return [values[axis] for axis in _to_last(len(values))]


def _transposed(rewriter: Rewriter, x: Tensor, order: tuple[int, ...]) -> Tensor:
    """Integers are moved before they are dequantized, which leaves quantized operators whole."""
    if x.value is not None:
        return transposed_constant(rewriter, x, order)
    if dequantize := rewriter.producer(x, "DequantizeLinear"):
        stored = dequantize.operand(0)
        move = transposed if stored.value is None else transposed_constant
        return requantized(rewriter, dequantize, move(rewriter, stored, order), order)
    return transposed(rewriter, x, order)


def _elementwise(rewriter: Rewriter, layer: Layer) -> Replacement:
    rank = layer.output.rank
    if layer.op == "Clip":
        return _apply(rewriter, layer, *layer.inputs[1:])
    if not any(rewriter.producer(x, "Transpose") and x.rank == rank for x in layer.operands):
        return None
    inputs = [_channels_last(rewriter, x, rank) for x in layer.operands]
    changes = {"axis": _moved(axis_of(layer), rank)} if layer.op == "Concat" else {}
    return _channels_first(rewriter, rewriter.copy(layer, inputs, **changes)[0], layer.output)


def _quantizer(rewriter: Rewriter, layer: Layer) -> Replacement:
    rank = layer.output.rank
    x = _channels_last(rewriter, layer.operand(0), rank)
    return _channels_first(rewriter, requantized(rewriter, layer, x, _to_last(rank)), layer.output)


def _dynamic_quantizer(rewriter: Rewriter, layer: Layer) -> Replacement:
    x = _channels_last(rewriter, layer.operand(0), layer.output.rank)
    stored, *parameters = rewriter.copy(layer, [x])
    return [_channels_first(rewriter, stored, layer.output), *parameters]


def _along_axis(rewriter: Rewriter, layer: Layer) -> Replacement:
    rank, axis = layer.operand(0).rank, axis_of(layer)
    if layer.op == "Gather" and layer.operand(1).rank != 1:
        return None
    if layer.op in ("LogSoftmax", "Softmax") and axis == rank - 1:
        return None  # its lines are contiguous only as they are
    if layer.attributes.get("keepdims", 1):
        return _apply(rewriter, layer, *layer.inputs[1:], axis=_moved(axis, rank))
    return _dropping(rewriter, layer, [axis], axis=_moved(axis, rank))


def _reduction(rewriter: Rewriter, layer: Layer) -> Replacement:
    axes = reduced_axes(layer)
    moved = integers(sorted(_moved(axis, layer.operand(0).rank) for axis in axes))
    if layer.attributes["keepdims"]:
        return _apply(rewriter, layer, moved)
    return _dropping(rewriter, layer, axes, moved)


def _dropping(
    rewriter: Rewriter, layer: Layer, axes: Sequence[int], *others: Tensor, **changes: Any
) -> Tensor:
    """As `_apply`, for a layer whose output lacks `axes`."""
    x = layer.operand(0)
    (result,) = rewriter.copy(layer, [_channels_last(rewriter, x, x.rank), *others], **changes)
    remaining = [axis for axis in _to_last(x.rank) if axis not in axes]
    return transposed(rewriter, result, inverse(remaining))


def _slice(rewriter: Rewriter, layer: Layer) -> Replacement:
    axes = integers(_moved(axis, layer.operand(0).rank) for axis in sliced_axes(layer))
    return _apply(rewriter, layer, layer.input(1), layer.input(2), axes, layer.input(4))


def _pad(rewriter: Rewriter, layer: Layer) -> Replacement:
    if layer.operand(1).value is None and layer.input(3) is None:
        axes = integers(_to_first(layer.operand(0).rank))
        return _apply(rewriter, layer, layer.input(1), layer.input(2), axes)
    widths = _last(padding(layer))
    pads = integers(pair[side] for side in (0, 1) for pair in widths)
    return _apply(rewriter, layer, pads, layer.input(2))


def _per_axis(rewriter: Rewriter, layer: Layer) -> Replacement:
    """Resize and Tile, whose other inputs list something for each axis."""
    rank = layer.operand(0).rank
    if (
        layer.attributes.get("mode") in ("linear", "nearest")
        and layer.output in rewriter.graph.outputs
    ):
        return None  # A last Resize nearly always enlarges, and would leave more to transpose.
    if axes := layer.attributes.get("axes"):
        moved = tuple(_moved(axis, rank) for axis in axes)
        return _apply(rewriter, layer, *layer.inputs[1:], axes=moved)
    lists = [each and _reordered(rewriter, each, rank) for each in layer.inputs[1:]]
    return _apply(rewriter, layer, *lists)


def _reordered(rewriter: Rewriter, listed: Tensor, rank: int) -> Tensor:
    values = listed.array if listed.symbolic is None else listed.symbolic
    if values.size % rank:
        raise Unknown
    values = values.reshape(-1, rank)[:, _to_last(rank)].ravel()
    if listed.symbolic is None:
        return constant(values, name=listed.name)
    return dimensions(rewriter, values, listed.dtype)


def _reshape(rewriter: Rewriter, layer: Layer) -> Replacement:
    """A reshape that regroups only the spatial axes does the same in either layout."""
    x, shape = layer.operand(0), layer.output.dims
    if shape[:2] != x.dims[:2]:
        return None
    result = reshaped(rewriter, _channels_last(rewriter, x, x.rank), tuple(_last(shape)))
    return transposed(rewriter, result, _to_first(len(shape)))


_SINKERS: dict[Container[str], Change] = {
    ALONG_AXIS: _along_axis,
    ELEMENTWISE: _elementwise,
    QUANTIZERS: _quantizer,
    REDUCTIONS: _reduction,
    RESHAPES: _reshape,
    "Concat": _elementwise,
    "Gather": _along_axis,
    "DynamicQuantizeLinear": _dynamic_quantizer,
    "Pad": _pad,
    "Resize": _per_axis,
    "Slice": _slice,
    "Tile": _per_axis,
}


@rule(*_SINKERS)
def _sink(rewriter: Rewriter, layer: Layer) -> Replacement:
    for tensor in layer.operands if layer.is_a(ELEMENTWISE, "Concat") else layer.operands[:1]:
        transpose = rewriter.producer(tensor, "Transpose")
        if transpose and tensor.rank > 2 and permutation(transpose) == _to_first(tensor.rank):
            sinker = next(each for kind, each in _SINKERS.items() if layer.is_a(kind))
            return sinker(rewriter, layer)
    return None


@rule("Transpose")
def _transpose_before_dequantizing(rewriter: Rewriter, layer: Layer) -> Replacement:
    if rewriter.producer(layer.operand(0), "DequantizeLinear"):
        return _transposed(rewriter, layer.operand(0), permutation(layer))
    return None


@rule("Transpose")
def _transpose_as_reshape(rewriter: Rewriter, layer: Layer) -> Replacement:
    x = layer.operand(0)
    moving = [axis for axis in permutation(layer) if x.dims[axis] != 1]
    return reshaped(rewriter, x, layer.output.dims) if moving == sorted(moving) else None
