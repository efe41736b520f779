"""A segment at run time: its blueprints, and the plan for the last shapes that it met."""

from __future__ import annotations

import ctypes
import importlib
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from manylane.errors import InputError, InternalError, ModelError
from manylane.executable import Blueprint, Segment, layout
from manylane.graph import Array
from manylane.vm.crew import Lane
from manylane.vm.plan import Plan, Planner

Arguments: TypeAlias = list[tuple[Any, ...]]
"""Each input's shape, and then the values of each keyed one."""
Tracer: TypeAlias = Callable[[Arguments], Blueprint]

_MOST_BLUEPRINTS = 32
_ROUTINE = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)


class LinkedSegment:
    """Any thread may call it: what it remembers is replaced whole, and is only ever a shortcut."""

    def __init__(self, segment: Segment, tracer: Tracer | None) -> None:
        self.inputs, self._keyed, self._tracer = segment.inputs, segment.keyed, tracer
        self._link = importlib.import_module(segment.linker).link
        self.advance, Lane.routine = map(_ROUTINE, self._link([layout.ADVANCE, layout.ASSIST]))
        self._planners = [Planner(each, self._link) for each in segment.blueprints]
        self.last: tuple[Arguments | None, Any] = None, None
        self.set_up: Any = None
        """Writes a lane's words from `RESUME` on."""

    def arguments(self, arrays: Sequence[Array]) -> Arguments:
        arguments = [array.shape for array in arrays]
        if self._keyed:
            arguments += [tuple(arrays[slot].ravel().tolist()) for slot in self._keyed]
        return arguments

    def plan(self, arguments: Arguments) -> Plan:
        try:
            plan = self._first_that_fits(self._planners, arguments) or self._trace(arguments)
        except (ModelError, struct.error) as error:  # or a value that no int64 holds
            shapes = (f"{x.name!r} {list(s)}" for x, s in zip(self.inputs, arguments, strict=False))
            raise InputError(f"the network cannot take {', '.join(shapes)}: {error}") from error
        if self.set_up is None:
            header = layout.BASES - layout.RESUME + layout.FIRST_ARRAY_BASE
            self.set_up = struct.Struct(
                f"{header + len(self.inputs) + len(plan.outputs)}q"
            ).pack_into
        self.last = arguments, plan
        return plan

    def _first_that_fits(self, planners: list[Planner], arguments: Arguments) -> Plan | None:
        lengths, flat = tuple(map(len, arguments)), [*itertools.chain.from_iterable(arguments)]
        for planner in planners:
            if planner.lengths == lengths and (plan := planner.plan(flat)):
                return plan
        return None

    def _trace(self, arguments: Arguments) -> Plan:
        if self._tracer is None:
            raise ModelError("their ranks or sizes are not those that were inferred for them")
        planner = Planner(self._tracer(arguments), self._link)
        self._planners = [planner, *self._planners[: _MOST_BLUEPRINTS - 1]]
        if plan := self._first_that_fits([planner], arguments):
            return plan
        raise InternalError(f"a blueprint does not fit the request that it is for: {arguments}")
