"""Operators that run subgraphs. Their meanings are generators, and so can be paused.

The last `captures` inputs of each are passed on to its subgraph, after the subgraph's own.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array, Dim, Graph, Layer, Shape, Tensor, Value
from manylane.graph.dims import unknown
from manylane.limits import MAX_RANK, MAX_TENSOR_BYTES
from manylane.operators.application import check_size
from manylane.operators.arguments import normalize_axis
from manylane.operators.checks import expect_integers
from manylane.operators.definition import Body, Steps, operator
from manylane.operators.flow.sequences import Growing, check_sequence_size, growing, only, settled

Ints: TypeAlias = tuple[int, ...] | None
Item = TypeVar("Item")


def _results(rule: Callable[..., list[Tensor]]) -> dict[str, Any]:
    """The three rules of an operator, from one that describes its outputs as tensors."""
    return {
        "dtype": lambda *inputs, **given: [each.dtype for each in rule(*inputs, **given)],
        "kind": lambda *inputs, **given: [each.kind for each in rule(*inputs, **given)],
        "outline": lambda *inputs, **given: [each.shape for each in rule(*inputs, **given)],
    }


def _either(a: Tensor, b: Tensor) -> Tensor:
    """What is known of a value that is one of two. A subgraph's symbols mean nothing outside it."""
    if a.dtype != b.dtype or a.kind.endswith("sequence") != b.kind.endswith("sequence"):
        raise ModelError(f"{a!r} and {b!r} stand for one value, and their types differ")
    shape = None
    if a.shape is not None and b.shape is not None and len(a.shape) == len(b.shape):
        shape = _fixed([m if m == n else None for m, n in zip(a.shape, b.shape, strict=True)])
    return Tensor("", a.dtype, shape, kind=b.kind)


def _fixed(dims: Sequence[Dim | None]) -> Shape:
    return tuple(dim if isinstance(dim, int) else unknown() for dim in dims)


def _stacked(element: Tensor, axis: int, length: Dim) -> Tensor:
    if element.kind != "tensor":
        raise ModelError(f"{element.name!r} is a {element.kind}, and only tensors can be stacked")
    if element.shape is None:
        return Tensor("", element.dtype)
    shape, axis = _fixed(element.shape), normalize_axis(axis, element.rank + 1)
    return Tensor("", element.dtype, (*shape[:axis], length, *shape[axis:]))


def empty_scan(element: Tensor, fallback: Shape) -> Array:
    """A stack of no elements. Sizes that inference leaves open come from `fallback`, or are 0."""
    shape = fallback if element.shape is None else element.shape
    spare = fallback if len(fallback) == len(shape) else shape
    sizes = [
        next((dim for dim in pair if isinstance(dim, int)), 0)
        for pair in zip(shape, spare, strict=True)
    ]
    check_size((0, *sizes), element.dtype.itemsize)
    return np.empty((0, *sizes), element.dtype)


def refresh_empty_scans(layer: Layer) -> None:
    """Keeps a loop's result after no iterations in step with what is now known of its body."""
    if empties := layer.attributes.get("empty_scans"):
        elements = layer.attributes["body"].outputs[-len(empties) :]
        fallbacks = [empty.shape[1:] for empty in empties]
        layer.attributes["empty_scans"] = tuple(map(empty_scan, elements, fallbacks))


def _check_call(body: Graph, inputs: int, outputs: int) -> None:
    if len(body.inputs) != inputs or len(body.outputs) < outputs:
        has = f"{len(body.inputs)} inputs and {len(body.outputs)} outputs"
        raise ModelError(f"its subgraph has {has}, and needs {inputs} and at least {outputs}")


def _check_flag(flag: Tensor | None) -> None:
    if flag is not None and (flag.dtype != bool or flag.kind != "tensor"):
        raise ModelError(f"the condition must be a bool tensor, and is {flag!r}")


def _split_off(items: Sequence[Item], count: int) -> tuple[Sequence[Item], Sequence[Item]]:
    return items[: len(items) - count], items[len(items) - count :]


def if_results(
    condition: Tensor, *captured: Tensor, then_branch: Graph, else_branch: Graph, **_: Any
) -> list[Tensor]:
    _check_flag(condition)
    _check_call(then_branch, len(captured), len(else_branch.outputs))
    _check_call(else_branch, len(captured), len(then_branch.outputs))
    return list(map(_either, then_branch.outputs, else_branch.outputs))


@operator("If", **_results(if_results))
def if_(
    condition: Array, *captured: Value, then_branch: Body, else_branch: Body, captures: int = 0
) -> Steps:
    return tuple(
        (yield from (then_branch if only(condition, "the condition") else else_branch)(*captured))
    )


def loop_results(
    limit: Tensor | None = None,
    condition: Tensor | None = None,
    *values: Tensor,
    body: Graph,
    captures: int,
    **_: Any,
) -> list[Tensor]:
    carried = len(values) - captures
    _check_call(body, 2 + len(values), 1 + carried)
    expect_integers(limit)
    _check_flag(condition)
    _check_flag(body.outputs[0])
    finals = map(_either, values[:carried], body.outputs[1:])
    return [*finals, *(_stacked(each, 0, unknown()) for each in body.outputs[1 + carried :])]


@operator("Loop", **_results(loop_results))
def loop(
    limit: Array | None = None,
    condition: Array | None = None,
    *values: Value,
    body: Body,
    captures: int = 0,
    empty_scans: tuple[Array, ...] = (),
) -> Steps:
    """`empty_scans` has one array for each scan output: its value if no iteration runs."""
    carried, captured = _split_off(values, captures)
    stacks = [_Stack(empty) for empty in empty_scans]
    going = condition is None or only(condition, "the condition")
    for iteration in itertools.count() if limit is None else range(only(limit, "the trip count")):
        if not going:
            break
        counters = np.array(iteration, np.int64), np.array(True)
        again, *results = yield from body(*counters, *map(growing, carried), *captured)
        going = only(again, "the body's condition")
        carried = _collect(results, len(carried), stacks)
        yield
    if Growing not in map(type, values):  # or else a loop around this one will do it
        carried = [*map(settled, carried)]
    return (*carried, *(stack.array for stack in stacks))


def scan_results(
    *values: Tensor,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Ints,
    scan_output_axes: Ints,
    captures: int,
    **_: Any,
) -> list[Tensor]:
    carried = len(values) - captures - num_scan_inputs
    if carried < 0 or num_scan_inputs < 1:
        raise ModelError(f"it cannot scan {num_scan_inputs} of its inputs")
    _check_call(body, len(values), carried)
    shape, axis = values[carried].shape, one_for_each(scan_input_axes, num_scan_inputs)[0]
    length = unknown() if shape is None else shape[normalize_axis(axis, len(shape))]
    elements = body.outputs[carried:]
    axes = one_for_each(scan_output_axes, len(elements))
    finals = map(_either, values[:carried], body.outputs)
    return [*finals, *map(_stacked, elements, axes, itertools.repeat(length))]


@operator("Scan", **_results(scan_results))
def scan(
    *values: Array,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints = None,
    scan_input_directions: Ints = None,
    scan_output_axes: Ints = None,
    scan_output_directions: Ints = None,
    captures: int = 0,
    empty_scans: tuple[Array, ...] = (),
) -> Steps:
    own, captured = _split_off(values, captures)
    carried, scanned = _split_off(own, num_scan_inputs)
    scanned = [
        np.moveaxis(x, normalize_axis(axis, x.ndim), 0)[::step]
        for x, axis, step in _oriented(scanned, scan_input_axes, scan_input_directions)
    ]
    stacks = [_Stack(empty) for empty in empty_scans]
    for at in range(_common_length(scanned)):
        results = yield from body(*carried, *(x[at, ...].copy() for x in scanned), *captured)
        carried = _collect(results, len(carried), stacks)
        yield
    stacked = _oriented([each.array for each in stacks], scan_output_axes, scan_output_directions)
    return (*carried, *(_along(x[::step], axis) for x, axis, step in stacked))


def _along(stack: Array, axis: int) -> Array:
    if stack.shape == (0,):  # nothing may be known of its elements, not even their rank
        return stack.reshape([0] * min(axis + 1 if axis >= 0 else -axis, MAX_RANK))
    return np.moveaxis(stack, 0, normalize_axis(axis, stack.ndim)).copy()


def sequence_map_results(*values: Tensor, body: Graph, **_: Any) -> list[Tensor]:
    _check_call(body, len(values), 1)
    if values[0].kind != "sequence" or any(each.kind != "tensor" for each in body.outputs):
        raise ModelError("it must map a sequence to tensors")
    return [Tensor("", each.dtype, kind="sequence") for each in body.outputs]


@operator("SequenceMap", **_results(sequence_map_results))
def sequence_map(*values: Value, body: Body, captures: int = 0, output_count: int) -> Steps:
    own, captured = _split_off(values, captures)
    sequences: list[list[Array]] = [[] for _ in range(output_count)]
    nbytes = 0
    for at in range(_common_length([value for value in own if isinstance(value, Sequence)])):
        elements = [value[at] if isinstance(value, Sequence) else value for value in own]
        results = yield from body(*elements, *captured)
        for sequence, result in zip(sequences, results, strict=False):
            sequence.append(result)
            nbytes += result.nbytes
        check_sequence_size(at, nbytes)
        yield
    return tuple(sequences)


class _Stack:
    """One scan output: the values of all iterations so far, along a new first axis."""

    def __init__(self, empty: Array) -> None:
        self._room, self._count = empty, 0

    def append(self, value: Array) -> None:
        if self._count and value.shape != self._room.shape[1:]:
            before = list(self._room.shape[1:])
            raise ModelError(f"a scan output changed shape from {before} to {list(value.shape)}")
        if self._count == len(self._room):
            self._grow(value)
        self._room[self._count, ...] = value
        self._count += 1

    def _grow(self, value: Array) -> None:
        capacity = min(2 * self._count + 1, MAX_TENSOR_BYTES // max(value.nbytes, 1))
        if capacity <= self._count:
            raise ModelError(f"a scan output is past the limit of {MAX_TENSOR_BYTES:,} bytes")
        kept, self._room = self.array, np.empty((capacity, *value.shape), value.dtype)
        if self._count:
            self._room[: self._count] = kept

    @property
    def array(self) -> Array:
        return self._room[: self._count]


def _collect(results: Sequence[Value], carried: int, stacks: list[_Stack]) -> Sequence[Value]:
    """Stacks an iteration's scan outputs, and gives what it carries to the next."""
    for stack, value in zip(stacks, results[carried:], strict=True):
        stack.append(value)
    return results[:carried]


def one_for_each(values: Ints, count: int) -> Sequence[int]:
    if values and len(values) != count:
        raise ModelError(f"{list(values)} must have one entry for each of {count} tensors")
    return values or [0] * count


def _oriented(
    arrays: Sequence[Array], axes: Ints, directions: Ints
) -> list[tuple[Array, int, int]]:
    steps = [-1 if backwards else 1 for backwards in one_for_each(directions, len(arrays))]
    return list(zip(arrays, one_for_each(axes, len(arrays)), steps, strict=True))


def _common_length(collections: Sequence[Value]) -> int:
    lengths = sorted({len(each) for each in collections})
    if len(lengths) != 1:
        raise ModelError(f"its inputs must have one length, and have {lengths}")
    return lengths[0]
