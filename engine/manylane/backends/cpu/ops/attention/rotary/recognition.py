"""Rotary positions as exporters and the operators' expansions spell them.

Each pair of features is (a, b). With an angle for each feature, it is `x * cos + (-b, a) * sin`,
and with one for each pair, `(a * cos - b * sin, b * cos + a * sin)`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from manylane.backends.cpu.ops.attention.matching import keeps_last, needed_only_by, untransposed
from manylane.backends.cpu.ops.attention.rotary.lowering import Rotary
from manylane.backends.cpu.workload import FLOAT
from manylane.backends.native.workload import Fusion
from manylane.errors import ModelError
from manylane.graph import Layer, Links, Tensor, Unknown
from manylane.operators.movement.slicing import slice_spans
from manylane.operators.traits import RESHAPES


class _Features(NamedTuple):
    """The elements of `x` at these `places` of its last axis."""

    x: Tensor
    places: range


class _Turn(NamedTuple):
    a: _Features
    b: _Features
    cos: Tensor
    sin: Tensor
    interleaved: bool


def fuse_rotary(layer: Layer, links: Links) -> Fusion | None:
    if layer.op not in ("Add", "Concat") or layer.output.dtype != FLOAT or layer.output.exact:
        return None
    with suppress(Unknown, ModelError):
        for turn in (_by_feature if layer.op == "Add" else _by_pair)(layer, links):
            if fusion := _fusion(layer, turn, links):
                return fusion
    return None


def _by_feature(add: Layer, links: Links) -> Iterator[_Turn]:
    for (x, cos), (turned, sin) in _products(add, links):
        stack = links.feeder(flatten := links.producer(turned, RESHAPES), "Concat")
        join = stack if flatten and _flattens(flatten) else links.producer(turned, "Concat")
        members = _stacked(join, links) if join is stack else _joined(join)
        if len(members) == 2 and (negation := links.producer(members[0], "Neg")):
            a, b = _features(members[1], links), _features(negation.operand(0), links)
            whole = range(a.places.start, a.places.start + 2 * len(a.places))
            if _features(x, links) == (a.x, whole):
                yield _Turn(a, b, cos, sin, join is stack)


def _by_pair(join: Layer, links: Links) -> Iterator[_Turn]:
    stacked = _stacked(join, links)
    members = stacked or _joined(join)
    if len(members) not in ((2,) if stacked else (2, 3)):
        return
    first, second = links.producer(members[0], "Sub"), links.producer(members[1], "Add")
    for (a, cos), (b, sin) in _products(first, links):
        if ((b, cos), (a, sin)) in _products(second, links):
            yield _Turn(_features(a, links), _features(b, links), cos, sin, bool(stacked))


def _fusion(core: Layer, turn: _Turn, links: Links) -> Fusion | None:
    """Takes in what follows: flattening the pairs, the features that stay, and a Transpose."""
    (x, a), full = turn.a, core.op == "Add"
    start, pairs = a.start, len(a)
    places = range(start, start + 2 * pairs)
    halves = (places[::2], places[1::2]) if turn.interleaved else (places[:pairs], places[pairs:])
    if not pairs or not 2 <= x.rank <= 4 or (a, turn.b) != (halves[0], (x, halves[1])):
        return None
    angles = (2 * pairs if full else pairs,)
    if any(table.dims[-1:] != angles or table.rank > x.rank for table in (turn.cos, turn.sin)):
        return None

    last, length, stacked = core, 2 * pairs, turn.interleaved and not full
    if stacked and (flatten := links.sole_consumer(last.output, RESHAPES)) and _flattens(flatten):
        last, stacked = flatten, False
    if not full and len(core.inputs) == 3:
        if not (length := _with_rest(core.operand(2), x, places, links)):
            return None
    elif not stacked and (join := links.sole_consumer(last.output, "Concat")):
        is_partial = _joined(join)[:-1] == [last.output]
        if is_partial and (longer := _with_rest(join.operand(1), x, places, links)):
            last, length = join, longer
    after = tuple(range(x.rank))
    merge = links.sole_consumer(last.output, "Transpose")
    if merge and not stacked and keeps_last(merge.attributes["perm"]):
        last, after = merge, tuple(merge.attributes["perm"])

    x, before = untransposed(x, tuple(range(x.rank)), links, any_order=False)
    inputs = [x, turn.cos, turn.sin]
    attributes = {"start": start, "length": length, "pairs": pairs, "full": full}
    others = {"interleaved": turn.interleaved, "stacked": stacked, "orders": (before, after)}
    part = needed_only_by(last, inputs, links)
    return Fusion(part, "RotaryEmbedding", inputs, [last.output], attributes | others, Rotary)


def _with_rest(tensor: Tensor, x: Tensor, turned: range, links: Links) -> int:
    """How many features there are in all, if `tensor` has those that follow the turned ones."""
    rest = _features(tensor, links)
    follows = rest == (x, range(turned.stop, turned.stop + len(rest.places)))
    return len(turned) + len(rest.places) if follows and tensor.dims[:-1] == x.dims[:-1] else 0


def _products(layer: Layer | None, links: Links) -> list[tuple[tuple[Tensor, ...], ...]]:
    """Every way to read a sum or a difference of two products."""
    terms = [links.producer(x, "Mul") for x in layer.operands] if layer else []
    factors = [[*itertools.permutations(term.operands)] for term in terms if term]
    if not layer or len(factors) != 2:
        return []
    ways = [*itertools.product(*factors)]
    return ways + [way[::-1] for way in ways if layer.op == "Add"]


def _features(tensor: Tensor, links: Links) -> _Features:
    """Looks through whatever cuts the last axis alone."""
    cuts = list[slice]()
    while (layer := links.producer(tensor, "Slice", "Split")) and (cut := _cut(layer, tensor)):
        tensor, cuts = layer.operand(0), [cut, *cuts]
    places = range(_width(tensor))
    for cut in cuts:
        places = places[cut]
    return _Features(tensor, places)


def _cut(layer: Layer, piece: Tensor) -> slice | None:
    x = layer.operand(0)
    if not _width(x) or not _width(piece) or x.dims[:-1] != piece.dims[:-1]:
        return None
    if layer.op == "Split":
        if layer.attributes["axis"] % x.rank != x.rank - 1:
            return None
        start = sum(int(each.dims[-1]) for each in layer.outputs[: layer.outputs.index(piece)])
        return slice(start, start + _width(piece))
    *others, (first, step, length) = slice_spans(*layer.operands[:3], *layer.inputs[3:])
    if step < 0 or any(span.step != 1 for span in others):
        return None
    return slice(int(first), int(first + step * length), step)


def _width(tensor: Tensor) -> int:
    """The length of the last axis, or 0 unless that is fixed."""
    return last if tensor.shape and isinstance(last := tensor.shape[-1], int) else 0


def _joined(join: Layer | None) -> Sequence[Tensor]:
    """What a Concat joins along the last axis."""
    is_last = join and join.attributes["axis"] in (-1, join.output.rank - 1)
    return join.operands if join and is_last else []


def _stacked(join: Layer | None, links: Links) -> Sequence[Tensor]:
    """What a Concat stacks along a new last axis."""
    members = []
    for column in _joined(join):
        unsqueeze = links.producer(column, RESHAPES)
        if not unsqueeze or column.dims != (*unsqueeze.operand(0).dims, 1):
            return []
        members.append(unsqueeze.operand(0))
    return members


def _flattens(reshape: Layer) -> bool:
    """Whether it makes one axis of a last axis of two and the one before."""
    before = reshape.operand(0).dims
    return (
        len(before) > 1
        and before[-1] == 2
        and reshape.output.dims == (*before[:-2], 2 * before[-2])
    )
