"""One inference in progress."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from manylane.errors import InputError
from manylane.executable.layout import (
    ASSISTED_NS,
    FAILED_RUN,
    FAILED_STEP,
    FINISHED_RUN,
    RESUME,
    STATUS,
)
from manylane.faults import blame
from manylane.graph import Array, LayerInfo, TensorInfo, Value
from manylane.vm.block import Launch, LinkedBlock, label
from manylane.vm.crew import Lane
from manylane.vm.plan import Plan
from manylane.vm.segment import LinkedSegment

_SET_UP_AT = 8 * RESUME


class Arena(Protocol):
    def require(self, nbytes: int, /) -> int:
        """The address of at least `nbytes`. Contents survive unless more is asked than before."""


class Subject(Protocol):
    """What a run needs of its program."""

    body: LinkedSegment | LinkedBlock
    wrappers: dict[int, Callable[[Array], Value]]
    layers: tuple[LayerInfo, ...]
    outputs: tuple[TensorInfo, ...]


class Run:
    """Only one thread at a time may call a run, but it need not be the same one each time."""

    __slots__ = (
        "_arrays",
        "_costs",
        "_out",
        "_plan",
        "_position",
        "_program",
        "_segment",
        "_steps",
        "assisted_ns",
        "layer_ns",
        "outputs",
        "parallel",
        "planning_ns",
    )

    def __init__(
        self,
        program: Subject,
        inputs: Sequence[Value],
        out: Mapping[int, Array] | None,
        timed: bool,
    ) -> None:
        self._program, self._arrays, self._out = program, inputs, out
        self._plan: Plan | None = None
        self._steps: Any = None
        self._position = self.assisted_ns = self.planning_ns = 0
        self.parallel = False
        self.outputs: list[Value] = []
        self.layer_ns = np.zeros(len(program.layers), np.int64) if timed else None
        self._costs = np.zeros((len(program.layers), 2), np.int64) if timed else None

    def prepare(self) -> int:
        """Plans what can be planned before anything runs. Gives the arena bytes that it needs."""
        if self._plan is None and self._steps is None:
            body = self._program.body
            if isinstance(body, LinkedBlock):
                self._steps, self.parallel = body.steps(self.layer_ns, *self._arrays), body.parallel
                return 0
            self.outputs = self._enter(body, self._arrays, self._out)
        return self._plan.arena_bytes if self._plan else 0

    def advance(self, lane: Lane, arena: Arena, until_ns: int) -> bool:
        """Runs until finished (True), or until the lane is paused or the clock passes `until_ns`.

        Whenever it returns or raises, no thread is touching the run's arrays or arena.
        """
        if self._plan is None:
            self.prepare()
        if self._steps is None:
            if not self._walk(lane, arena, until_ns):
                return False
            if self._program.wrappers:
                self._wrap(self._program.wrappers)
            return True
        while self._plan is None or self._walk(lane, arena, until_ns):
            self._plan = None
            if self._step():
                return True
            if lane.pause.value or time.monotonic_ns() > until_ns:
                break
        return False

    def layer_costs(self) -> Array | None:
        """Operations and bytes by layer id, for the native layers of a timed run."""
        return self._costs

    def _step(self) -> bool:
        """Moves a block on to its next launch or pause. True if it has ended."""
        try:
            request: Launch | None = next(self._steps)
        except StopIteration as end:
            self.outputs = [self._hand_over(slot, value) for slot, value in enumerate(end.value)]
            return True
        if request:
            request.outputs = self._enter(request.segment, request.inputs, None)
        return False

    def _enter(
        self, segment: LinkedSegment, inputs: Sequence[Array], out: Mapping[int, Array] | None
    ) -> list[Array]:
        arguments, (planned_for, plan) = segment.arguments(inputs), segment.last
        if arguments != planned_for:
            start = time.monotonic_ns()
            plan = segment.plan(arguments)
            self.planning_ns += time.monotonic_ns() - start
        outputs = [np.empty(shape, dtype) for shape, dtype in plan.outputs]
        if out:
            for slot, array in out.items():
                outputs[slot] = self._check_out(slot, array, outputs[slot])
        if self._costs is not None:
            layers, costs = plan.costs()
            self._costs[layers] += costs
        self._segment, self._plan = segment, plan
        self._arrays, self._position = [*inputs, *outputs], 0
        self.parallel |= plan.parallel
        return outputs

    def _walk(self, lane: Lane, arena: Arena, until_ns: int) -> bool:
        plan: Any = self._plan
        arrays, times = self._arrays, self.layer_ns
        # The machine code reads each array's data pointer from the object itself, which is ten
        # times quicker than asking NumPy for it.
        self._segment.set_up(
            lane.memory,
            _SET_UP_AT,
            self._position,
            plan.steps,
            plan.parallel,
            0 if times is None else id(times),
            len(arrays),
            0,
            plan.tape,
            arena.require(plan.arena_bytes),
            *map(id, arrays),
        )
        self._position = position = self._segment.advance(lane.crew, lane.index, until_ns)
        self.assisted_ns += lane.words[ASSISTED_NS]
        if position == FAILED_RUN:
            layer, reason = plan.fault(lane.words[FAILED_STEP], lane.words[STATUS] >> 1)
            raise InputError(f"{label(self._program.layers[layer])}: {reason}")
        return position == FINISHED_RUN

    def _wrap(self, wrappers: Mapping[int, Callable[[Array], Value]]) -> None:
        for slot, wrap in wrappers.items():
            with blame(f"output {self._program.outputs[slot].name!r}", InputError):
                self.outputs[slot] = wrap(self.outputs[slot])

    def _hand_over(self, slot: int, value: Value) -> Value:
        """A block's output may be a view of an input or a weight, or appear twice."""
        if self._out and slot in self._out:
            np.copyto(self._check_out(slot, self._out[slot], value), value)
            return self._out[slot]
        return np.array(value, order="C") if isinstance(value, np.ndarray) else copy.deepcopy(value)

    def _check_out(self, slot: int, array: Array, result: Array) -> Array:
        if array.shape != result.shape or array.dtype != result.dtype:
            raise InputError(
                f"out {self._program.outputs[slot].name!r}: expected {result.dtype}"
                f"{list(result.shape)}, got {array.dtype}{list(array.shape)}"
            )
        return array
