"""Segments: native layers that are planned together, and their cache of plans."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from manylane.backends.cpu.machine.kernel import Kernel
from manylane.backends.cpu.tape import Operand, Tape
from manylane.errors import InputError, ManylaneError, ModelError
from manylane.execution.plan import Plan
from manylane.faults import classify
from manylane.graph import Array, TensorInfo, Unknown, Value

_MOST_PLANS = 256
_PLAN_CACHE_BYTES = 4 << 20


class Node(NamedTuple):
    """A layer, with its tensors as positions in a list of operands."""

    id: int
    label: str
    plan: Callable[..., Operand | Sequence[Operand]]
    inputs: list[int]
    outputs: list[int]


class Recipe(NamedTuple):
    """Layers to record. `operands` starts with room for the inputs, and holds the constants."""

    nodes: list[Node]
    operands: list[Any]
    outputs: list[int]

    def record(self, tape: Tape, inputs: Sequence[Operand]) -> list[Operand]:
        operands = [*inputs, *self.operands[len(inputs) :]]
        for node in self.nodes:
            tape.layer = node.id
            try:
                results = node.plan(tape, *[operands[slot] for slot in node.inputs])
            except (ModelError, Unknown) as error:
                raise ModelError(f"{node.label}: {error}") from error
            except ManylaneError:
                raise
            except Exception as error:
                raise classify(node.label, error) from error
            if isinstance(results, Operand):
                operands[node.outputs[0]] = results
            else:
                for slot, result in zip(node.outputs, results, strict=False):
                    operands[slot] = result
        return [operands[slot] for slot in self.outputs]


class Segment:
    """Arrays in and arrays out, by a plan for their shapes and for the values of the `keyed`."""

    def __init__(
        self, recipe: Recipe, inputs: Sequence[TensorInfo], keyed: Sequence[int], copy: Kernel
    ) -> None:
        self.inputs = inputs
        self._recipe, self._keyed, self._copy = recipe, keyed, copy
        self.plans: dict[tuple[Any, ...], Plan] = {}
        self.wrappers: dict[int, Callable[[Array], Value]] = {}
        """For a segment that is a whole program: what turns some outputs into Python values."""
        self._lock = threading.Lock()

    def key(self, arrays: Sequence[Array]) -> tuple[Any, ...]:
        if self._keyed:
            return (*[a.shape for a in arrays], *[arrays[slot].tobytes() for slot in self._keyed])
        return (arrays[0].shape,) if len(arrays) == 1 else tuple([a.shape for a in arrays])

    def plan(self, arrays: Sequence[Array]) -> Plan:
        """Makes a plan and remembers it, forgetting the oldest if there are too many."""
        # The caller could be writing to an array: the key and the plan must see the same value.
        arrays = [a.copy() if slot in self._keyed else a for slot, a in enumerate(arrays)]
        tape = Tape()
        try:
            operands = [self._input(tape, slot, array) for slot, array in enumerate(arrays)]
            plan = Plan(tape, len(arrays), self._recipe.record(tape, operands), self._copy)
        except ModelError as error:
            shapes = (
                f"{i.name!r} {list(a.shape)}" for i, a in zip(self.inputs, arrays, strict=True)
            )
            raise InputError(f"the network cannot take {', '.join(shapes)}: {error}") from error
        room = min(_MOST_PLANS, max(_PLAN_CACHE_BYTES // (plan.words.nbytes + 1), 2))
        with self._lock:
            while len(self.plans) >= room:
                del self.plans[next(iter(self.plans))]
            self.plans[self.key(arrays)] = plan
        return plan

    def _input(self, tape: Tape, slot: int, array: Array) -> Operand:
        operand = tape.allocate(array.shape, self.inputs[slot].dtype, self.inputs[slot].name)
        assert operand.buffer
        operand.buffer.array = slot
        if slot in self._keyed:
            operand.value = array
        return operand
