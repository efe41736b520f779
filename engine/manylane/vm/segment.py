"""A segment at run time: its blueprints, and the plan for the last shapes that it met."""

from __future__ import annotations

import ctypes
import importlib
import itertools
import struct
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from manylane.errors import InputError, InternalError, ModelError
from manylane.executable import Blueprint, Segment, layout
from manylane.vm.plan import Plan, Planner

Arguments: TypeAlias = list[tuple[Any, ...]]
"""Each input's shape, and then the values of each keyed one."""
Tracer: TypeAlias = Callable[[Arguments], Blueprint]

_MOST_BLUEPRINTS = 32
_ADVANCE = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)


class LinkedSegment:
    """Any thread may call it: what it remembers is replaced whole, and is only ever a shortcut."""

    def __init__(self, segment: Segment, tracer: Tracer | None) -> None:
        self.inputs, self.keyed, self._tracer = segment.inputs, segment.keyed, tracer
        self._link = importlib.import_module(segment.linker).link
        (self.step,) = self._link([layout.ADVANCE])
        self.advance = _ADVANCE(self.step)
        self._planners = [Planner(each, len(self.keyed), self._link) for each in segment.blueprints]
        self.last: tuple[Arguments | None, Any] = None, None
        sizes = [planner.nbytes for planner in self._planners]
        self.plan_bytes = sys.maxsize if tracer else max(sizes, default=0)
        """The most that a plan takes, which also bounds the time of making it."""

    def plan(self, arguments: Arguments) -> Plan:
        try:
            plan = self._first_that_fits(self._planners, arguments) or self._trace(arguments)
        except (ModelError, struct.error) as error:  # or a value that no int64 holds
            shapes = (f"{x.name!r} {list(s)}" for x, s in zip(self.inputs, arguments, strict=False))
            raise InputError(f"the network cannot take {', '.join(shapes)}: {error}") from error
        self.last = arguments, plan
        return plan

    def _first_that_fits(self, planners: list[Planner], arguments: Arguments) -> Plan | None:
        lengths, flat = (*map(len, arguments),), [*itertools.chain.from_iterable(arguments)]
        for planner in planners:
            if planner.lengths == lengths and (plan := planner.plan(flat)):
                return plan
        return None

    def _trace(self, arguments: Arguments) -> Plan:
        if self._tracer is None:
            raise ModelError("their ranks or sizes are not those that were inferred for them")
        planner = Planner(self._tracer(arguments), len(self.keyed), self._link)
        self._planners = [planner, *self._planners[: _MOST_BLUEPRINTS - 1]]
        if plan := self._first_that_fits([planner], arguments):
            return plan
        raise InternalError(f"a blueprint does not fit the request that it is for: {arguments}")
