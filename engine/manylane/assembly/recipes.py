"""Recipes: a segment's workloads in order, which are traced to give its blueprints.

Most segments need one trace. An `If` that the planner decides needs one for each way that it goes,
and all are made at load. A segment is *open* if there would be too many, or if its ranks or axes
are not known before a request. It is then traced again for each request that no blueprint fits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from manylane.assembly.blueprints import draw_up
from manylane.backends.native.operands import Buffer, Operand
from manylane.backends.native.tape import Tape
from manylane.errors import ModelError
from manylane.executable import Blueprint
from manylane.executable.layout import ARENA, INPUT, MOST_ARRAYS, OUTPUT
from manylane.faults import locating
from manylane.graph import Array, Dim, DType, Shape, TensorInfo
from manylane.tracing import Trace, is_word, require, surely
from manylane.tracing.trace import Check, Undecided
from manylane.tracing.word import HIGHEST

_MOST_TRACES = 16
_MOST_KEYED_VALUES = 1 << 16


class Node(NamedTuple):
    """A layer, with its tensors as positions in a list, and the shapes inferred for its outputs."""

    id: int
    label: str
    arrange: Callable[..., Operand | Sequence[Operand]]
    inputs: list[int]
    outputs: list[int]
    shapes: list[Shape | None]


class Recipe(NamedTuple):
    """`operands` starts with room for the inputs, and holds the constants."""

    shapes: list[Shape | None]
    nodes: list[Node]
    operands: list[Any]
    outputs: list[int]

    def record(self, tape: Tape, inputs: Sequence[Operand]) -> list[Operand]:
        words: dict[Dim, int] = {}
        inputs = [_as_inferred(*pair, words) for pair in zip(inputs, self.shapes, strict=True)]
        operands = [*inputs, *self.operands[len(inputs) :]]
        for node in self.nodes:
            tape.layer, tape.trace.place = node.id, f"{node.label}: "
            with locating(node.label, Undecided):
                results = node.arrange(tape, *[operands[slot] for slot in node.inputs])
            results = [results] if isinstance(results, Operand) else results
            for slot, result, shape in zip(node.outputs, results, node.shapes, strict=False):
                operands[slot] = _as_inferred(result, shape, words)
        return [operands[slot] for slot in self.outputs]


def choose(
    branches: Mapping[str, Recipe], tape: Tape, condition: Operand, *captures: Operand
) -> list[Operand]:
    """Arranges an `If`."""
    if len(truths := condition.ints()) != 1:
        raise ModelError(f"the condition must be one value, and has shape {list(condition.shape)}")
    return branches["then_branch" if truths[0] else "else_branch"].record(tape, captures)


def _as_inferred(operand: Operand, inferred: Shape | None, words: dict[Dim, int]) -> Operand:
    """Gives dimensions that the graph holds to be equal one word, and checks that they are.

    So the optimizer's knowledge is put to use, but is not relied on.
    """
    if inferred is None or len(inferred) != len(operand.shape):
        return operand
    shape = tuple(
        dim if not is_word(dim) else known if type(known) is int else words.setdefault(known, dim)
        for dim, known in zip(operand.shape, inferred, strict=True)
    )
    if all(ours is theirs for ours, theirs in zip(shape, operand.shape, strict=True)):
        return operand
    for ours, theirs in zip(shape, operand.shape, strict=True):
        require(ours == theirs, lambda: f"shape {list(operand.shape)} should be {list(shape)}")
    result = Operand(operand.name, operand.dtype, shape)
    result.places, result.value, result.symbolic = operand.places, operand.value, operand.symbolic
    result.begins_with = operand.begins_with
    return result


@dataclass(frozen=True)
class Tracer:
    """Makes a segment's blueprints. `copy` is for outputs that are not made in place."""

    recipe: Recipe
    inputs: list[TensorInfo]
    keyed: list[int]
    copy: Callable[[Tape, Operand, Operand], None]

    def for_all_requests(self) -> list[Blueprint] | None:
        """None if the segment is open."""
        shapes: list[Any] = self.recipe.shapes
        if None in shapes or any(type(dim) is not int for at in self.keyed for dim in shapes[at]):
            return None
        counts = [math.prod(shapes[slot]) for slot in self.keyed]
        blueprints, scripts = [], [list[bool]()]
        while scripts:
            trace = Trace(scripts.pop())
            try:
                blueprints.append(self._trace(trace, [*map(len, shapes)], counts))
            except Undecided:
                return None
            scripts += trace.path.turns_not_taken()
            if len(blueprints) + len(scripts) > _MOST_TRACES:
                return None
        return blueprints

    def __call__(self, arguments: Sequence[Sequence[Any]]) -> Blueprint:
        """A blueprint whose guards these pass: each input's shape, then each keyed one's values."""
        lengths, count = [*map(len, arguments)], len(self.inputs)
        trace = Trace(sample=[number for part in arguments for number in part])
        return self._trace(trace, lengths[:count], lengths[count:])

    def _trace(self, trace: Trace, ranks: list[int], counts: list[int]) -> Blueprint:
        if sum(counts) > _MOST_KEYED_VALUES:
            raise ModelError(f"its shapes depend on more than {_MOST_KEYED_VALUES:,} values")
        tape, dtypes = Tape(trace), [self.inputs[slot].dtype for slot in self.keyed]
        shapes = [[trace.argument((0, HIGHEST)) for _ in range(rank)] for rank in ranks]
        values = [
            [trace.argument(_bounds(dtype)) for _ in range(count)]
            for dtype, count in zip(dtypes, counts, strict=True)
        ]
        with trace.active():
            try:
                inputs = [self._input(slot, shape) for slot, shape in enumerate(shapes)]
                for slot, elements in zip(self.keyed, values, strict=True):
                    inputs[slot] = _keyed(inputs[slot], self.recipe.shapes[slot], elements)
                outputs = self.recipe.record(tape, inputs)
                self._bind(tape, outputs)
            except ModelError as error:
                trace.checks.append(Check(False, str(error), trace.place))
                tape, outputs = Tape(trace), []
        types = ["d" if dtype.kind == "f" else "q" for dtype in dtypes]
        formats = map("{}{}".format, [sum(ranks), *counts], ["q", *types])
        return draw_up(tape, outputs, [*ranks, *counts], "".join(formats))

    def _input(self, slot: int, shape: list[int]) -> Operand:
        info = self.inputs[slot]
        return Operand(info.name, info.dtype, shape, Buffer(INPUT, 0, slot))

    def _bind(self, tape: Tape, outputs: Sequence[Operand]) -> None:
        """Has the kernels write straight into each output's array, or else copies it there."""
        tape.trace.place = ""
        if len(self.inputs) + len(outputs) > MOST_ARRAYS:
            raise ModelError(f"more than {MOST_ARRAYS:,} tensors enter and leave its kernels")
        for slot, output in enumerate(outputs, len(self.inputs)):
            tape.check_size(output.shape, output.dtype)
            (_, buffer, _), *others = output.places
            if not others and buffer.storage == ARENA and surely(buffer.size == output.nbytes):
                buffer.storage, buffer.content = OUTPUT, slot
            else:
                self.copy(
                    tape, output, Operand("", output.dtype, output.shape, Buffer(OUTPUT, 0, slot))
                )


def _bounds(dtype: DType) -> tuple[int, int] | None:
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).min), min(int(np.iinfo(dtype).max), HIGHEST)
    return (0, 1) if dtype.kind == "b" else None


def _keyed(operand: Operand, inferred: Shape | None, elements: list[Any]) -> Operand:
    """An input whose values are arguments. Their number is fixed, and so must its shape be."""
    operand = _as_inferred(operand, inferred, {})
    result = Operand(operand.name, operand.dtype, [*map(int, operand.shape)])
    symbolic: Array = np.fromiter(elements, object, len(elements)).reshape(result.shape)
    result.places, result.symbolic = operand.places, symbolic
    return result
