"""Checks that each pair of state fits, and finds the shape that it starts in."""

from __future__ import annotations

from collections.abc import Sequence

from manylane.errors import UsageError
from manylane.graph import Dim, Graph, Layer, Links, Shape, StatePair, StateSlot, Tensor, dims
from manylane.graph import subgraphs as branches_of
from manylane.optimizer.state.caches import Cache, find_cache, turn_caches


def make_slots(graph: Graph) -> None:
    """The passes must have run, since they sharpen shapes and take detours out."""
    links, count = Links(graph.layers, graph.outputs), len(graph.state)
    others, caches = graph.inputs[:-count], list[Cache]()
    for pair, x, y in zip(graph.state, graph.inputs[-count:], graph.outputs[-count:], strict=True):
        _check_fit(pair, x, y)
        cache = find_cache(x, y, links)
        if cache and cache.axis and pair.initial is None:
            caches.append(cache)
        graph.slots.append(_slot(pair, x, y, cache, others, links.producer(y)))
    turn_caches(graph, caches)


def _check_fit(pair: StatePair, x: Tensor, y: Tensor) -> None:
    if x.kind != "tensor" or y.kind != "tensor" or x.dtype.hasobject:
        raise _misfit(pair, "only tensors of numbers can be state")
    if x.dtype != y.dtype:
        raise _misfit(pair, f"the input is {x.dtype} and the output is {y.dtype}")
    if x.shape is None:
        raise _misfit(pair, "the input's rank is open: give its shape in input_shapes")
    if y.shape is not None and (
        len(x.shape) != len(y.shape) or any(map(_passes, y.shape, x.shape))
    ):
        shapes = [list(tensor.info.shape or ()) for tensor in (x, y)]
        raise _misfit(pair, "the input has shape {} and the output {}".format(*shapes))


def _passes(given: Dim, taken: Dim) -> bool:
    """Whether an output has another length than an input's fixed one, or grows past it."""
    return isinstance(taken, int) and (dims.differ(given, taken) or _grows(given, taken))


def _grows(after: Dim, before: Dim) -> bool:
    return after != before and dims.nonnegative(after - before)


def _slot(
    pair: StatePair,
    x: Tensor,
    y: Tensor,
    cache: Cache | None,
    others: Sequence[Tensor],
    writer: Layer | None,
) -> StateSlot:
    if pair.initial is not None:
        return StateSlot(x.info, pair.initial.shape, pair.initial.copy())
    later = cache.addition if cache else y.shape or x.dims
    axis = cache.axis if cache else _growing_axis(x.dims, later)
    found = [0 if at == axis else _length(dim, later[at], others) for at, dim in enumerate(x.dims)]
    if None in found and any(other.shape for other in others):  # The first is taken for the batch.
        found[found.index(None)] = next(at for at, other in enumerate(others) if other.shape), 0
    if None in found:
        reason = (
            f"nothing tells the length of its axis {found.index(None)}: give it in input_shapes"
        )
        raise _misfit(pair, reason)
    start = tuple(each for each in found if each is not None)
    return StateSlot(x.info, start, None, axis, bool(cache and axis), _is_omitted(y, writer))


def _growing_axis(before: Shape, after: Shape) -> int | None:
    for axis, (old, new) in enumerate(zip(before, after, strict=True)):
        if not isinstance(old, int) and (_grows(new, old) or "past" in str(dims.label(old))):
            return axis
    return None


def _length(dim: Dim, later: Dim, others: Sequence[Tensor]) -> int | tuple[int, int] | None:
    """What an input's dimension starts as, if its name or what it later becomes tell."""
    for each in (dim, later):
        if isinstance(each, int):
            return each
    label = dims.label(dim)
    for position, other in enumerate(others):
        for axis, theirs in enumerate(other.shape or ()):
            if theirs == later or (label is not None and label == dims.label(theirs)):
                return position, axis
    return None


def _is_omitted(y: Tensor, writer: Layer | None) -> bool:
    """A merged decoder gives an empty constant for what only its first run computes."""
    if writer is None or writer.op != "If":
        return False
    results = [each.outputs[writer.outputs.index(y)] for each in branches_of(writer).values()]
    return any(0 in (result.shape or ()) for result in results)


def _misfit(pair: StatePair, reason: str) -> UsageError:
    return UsageError(f"state: output {pair.output!r} cannot feed input {pair.input!r}: {reason}")
