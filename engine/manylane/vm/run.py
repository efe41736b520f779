"""One inference in progress."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, Protocol, TypeAlias

import numpy as np

from manylane.errors import InputError
from manylane.executable.layout import (
    ARENA_START,
    ASSISTED_NS,
    FAILED_RUN,
    FAILED_STATUS,
    FAILED_STEP,
    FINISHED_RUN,
    OVERLAPS,
    PAUSE,
    TIMES,
)
from manylane.faults import blame
from manylane.graph import Array, DType, LayerInfo, TensorInfo, Value
from manylane.vm.block import Launch, LinkedBlock, label
from manylane.vm.crew import Lane
from manylane.vm.plan import Plan
from manylane.vm.segment import LinkedSegment

Empty: TypeAlias = Callable[[tuple[int, ...], DType], Array]

_shape_of = attrgetter("shape")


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
        "_out",
        "_program",
        "_segment",
        "_steps",
        "assisted_ns",
        "layer_costs",
        "layer_ns",
        "outputs",
        "plan",
        "planning_ns",
        "task",
    )
    outputs: list[Value]
    layer_costs: Array
    """Operations and bytes by layer id, for the native layers of a timed run."""

    def __init__(
        self,
        program: Subject,
        inputs: Sequence[Value],
        out: Mapping[int, Array] | None,
        timed: bool,
    ) -> None:
        self._program, self._arrays, self._out = program, inputs, out
        self.plan: Plan | None = None
        """That of the segment which it is in."""
        self._steps: Any = None
        self.assisted_ns = self.planning_ns = 0
        self.layer_ns: Array | None = None
        if timed:
            self.layer_ns = np.zeros(len(program.layers), np.int64)
            self.layer_costs = np.zeros((len(program.layers), 2), np.int64)

    def begin(
        self,
        segment: LinkedSegment,
        plan: Plan,
        empty: Empty = np.empty,
        last: Sequence[Array] = (),
    ) -> int:
        """Makes the outputs of a program that is one segment, and gives the address of its task.

        Then `segment.step` can advance it as well as `advance` does. Call `conclude` after that.
        `last` are the last outputs, if the caller has made those.
        """
        shapes, out = plan.shapes[: -len(last)] if last else plan.shapes, self._out
        if out:
            out = {slot: each for slot, each in out.items() if slot not in self._program.wrappers}
            outputs = [
                self._fitting(slot, out[slot], *kind) if slot in out else empty(*kind)
                for slot, kind in enumerate(zip(shapes, plan.dtypes, strict=False))
            ]
        else:
            outputs = [*map(empty, shapes, plan.dtypes)]
        outputs += last
        self.outputs = outputs
        self._enter(segment, plan, [*self._arrays, *outputs])
        return self.task.buffer_info()[0]

    def advance(self, lane: Lane, arena: Arena, until_ns: int) -> bool:
        """Runs until finished (True), or until the lane is paused or the clock passes `until_ns`.

        Whenever it returns or raises, no thread is touching the run's arrays or arena.
        """
        body = self._program.body
        if isinstance(body, LinkedSegment):
            if self.plan is None:
                self.begin(body, self.plan_for(body, self._arrays))
            if finished := self._walk(lane, arena, until_ns):
                self.conclude()
            return finished
        self._steps = self._steps or body.steps(self.layer_ns, *self._arrays)
        while self.plan is None or self._walk(lane, arena, until_ns):
            self.plan = None
            if self._step():
                return True
            if lane.words[PAUSE] or time.monotonic_ns() > until_ns:
                break
        return False

    def plan_for(self, segment: LinkedSegment, inputs: Sequence[Array]) -> Plan:
        arguments, (planned_for, plan) = [*map(_shape_of, inputs)], segment.last
        if segment.keyed:
            arguments += [tuple(inputs[slot].ravel().tolist()) for slot in segment.keyed]
        if arguments != planned_for:
            start = time.monotonic_ns()
            plan = segment.plan(arguments)
            self.planning_ns += time.monotonic_ns() - start
        return plan

    @property
    def needs_own_outputs(self) -> bool:
        """Whether it has paused for good, since it cannot extend its inputs where they are."""
        return self.plan is not None and self.task[FAILED_STATUS] == OVERLAPS

    def conclude(self) -> None:
        """Turns the outputs that are not tensors of numbers into Python's values."""
        for slot, wrap in self._program.wrappers.items():
            try:
                self.outputs[slot] = wrap(self.outputs[slot])
            except Exception:  # Entering `blame` first would take as long as a small `wrap`.
                with blame(f"output {self._program.outputs[slot].name!r}", InputError):
                    raise
            if self._out and slot in self._out:
                self.outputs[slot] = self._hand_over(slot, self.outputs[slot])

    def fault(self) -> InputError:
        """What it means that its task has failed."""
        assert self.plan is not None
        layer, reason = self.plan.fault(self.task[FAILED_STEP], self.task[FAILED_STATUS] >> 1)
        return InputError(f"{label(self._program.layers[layer])}: {reason}")

    def copy_out(self, slot: int, array: Array, value: Array) -> None:
        np.copyto(self._fitting(slot, array, value.shape, value.dtype), value)

    def _step(self) -> bool:
        """Moves a block on to its next launch or pause. True if it has ended."""
        try:
            request: Launch | None = next(self._steps)
        except StopIteration as end:
            wrappers = self._program.wrappers
            self.outputs = [
                value if slot in wrappers else self._hand_over(slot, value)
                for slot, value in enumerate(end.value)
            ]
            self.conclude()
            return True
        if request:
            plan = self.plan_for(request.segment, request.inputs)
            request.outputs = [*map(np.empty, plan.shapes, plan.dtypes)]
            self._enter(request.segment, plan, request.inputs + request.outputs)
        return False

    def _enter(self, segment: LinkedSegment, plan: Plan, arrays: list[Array]) -> None:
        self._segment, self.plan, self._arrays = segment, plan, arrays
        self.task = task = plan.task[:]
        task.fromlist([*map(id, arrays)])
        if self.layer_ns is not None:
            layers, costs = plan.costs()
            self.layer_costs[layers] += costs
            task[TIMES] = id(self.layer_ns)

    def _walk(self, lane: Lane, arena: Arena, until_ns: int) -> bool:
        assert self.plan is not None
        self.task[ARENA_START] = arena.require(self.plan.arena_bytes)
        ending = self._segment.advance(self.task.buffer_info()[0], lane.address, until_ns)
        self.assisted_ns += lane.words[ASSISTED_NS]
        if ending == FAILED_RUN:
            raise self.fault()
        return ending == FINISHED_RUN

    def _hand_over(self, slot: int, value: Value) -> Value:
        """A block's output may be a view of an input or a weight, or appear twice."""
        if self._out and slot in self._out:
            self.copy_out(slot, self._out[slot], value)
            return self._out[slot]
        return np.array(value, order="C") if isinstance(value, np.ndarray) else copy.deepcopy(value)

    def _fitting(self, slot: int, array: Array, shape: tuple[int, ...], dtype: DType) -> Array:
        if array.shape != shape or array.dtype.newbyteorder("=") != dtype:
            raise InputError(
                f"out {self._program.outputs[slot].name!r}: expected {dtype}{list(shape)}, "
                f"got {array.dtype}{list(array.shape)}"
            )
        return array
