"""Plans, and the blueprints that machine code makes them from."""

from __future__ import annotations

import ctypes
import itertools
import math
import operator
import struct
import sys
from array import array
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from manylane.errors import ModelError
from manylane.executable import Blueprint, Message, layout
from manylane.graph import Array

Link: TypeAlias = Callable[[Sequence[str]], list[int]]

_LONGEST_WITH_THE_GIL = 20_000
"""In words of a plan, which take some 100 microseconds. Getting the GIL back can take longer."""
_BLANK_TASK = array("q", [0] * layout.ARRAYS)
_SIGNATURE = ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64
_WITH_THE_GIL, _WITHOUT_IT = ctypes.PYFUNCTYPE(*_SIGNATURE), ctypes.CFUNCTYPE(*_SIGNATURE)


def data_address(array: Array) -> int:
    """`array.ctypes.data`, in a tenth of the time."""
    return ctypes.c_int64.from_address(id(array) + 8 * layout.ARRAY_DATA_WORD).value


class Planner:
    """A blueprint, with the addresses of its kernels and weights. Any thread may call it."""

    def __init__(self, blueprint: Blueprint, keyed: int, link: Link) -> None:
        self.blueprint, self.lengths = blueprint, blueprint.lengths
        routine, *kernels = link([layout.PLAN, *blueprint.kernels])
        self._places = _places(blueprint, kernels)
        owners = [self._places if x == "places" else getattr(blueprint, x) for x in layout.TABLES]
        arguments = sum(blueprint.lengths)
        registers = arguments + len(blueprint.constants) + len(blueprint.operations)
        steps = (len(blueprint.steps) + 1) * layout.STEP_WORDS
        scratch = layout.SCRATCH_PER_BUFFER * len(blueprint.buffers) + registers // 8 + 1
        *starts, self._size = itertools.accumulate(
            [registers, len(blueprint.words), steps, scratch]
        )
        self.nbytes = 8 * self._size
        self.tape_offset, self.steps_offset = 8 * starts[0], 8 * starts[1]
        self.arrays = len(blueprint.lengths) - keyed + len(blueprint.outputs)
        tables = [each for table in owners for each in (data_address(table), len(table))]
        self._description = (ctypes.c_int64 * (len(tables) + 4))(*tables, arguments, *starts)
        self._set_arguments: Any = struct.Struct(blueprint.argument_types).pack_into
        kind = _WITH_THE_GIL if self._size <= _LONGEST_WITH_THE_GIL else _WITHOUT_IT
        self._plan = kind(routine)
        shapes = [each.shape for each in blueprint.outputs]
        self._results = np.array(
            [blueprint.parallel, blueprint.burden_ns, *itertools.chain(*shapes)], np.intp
        )
        edges = itertools.pairwise(itertools.accumulate(map(len, shapes), initial=2))
        self._shapes = [*itertools.starmap(slice, edges)]
        self.dtypes = [each.dtype for each in blueprint.outputs]
        self.itemsizes = [dtype.itemsize for dtype in self.dtypes]
        self.extended = [each.extends for each in blueprint.outputs]

    def plan(self, arguments: Sequence[Any]) -> Plan | None:
        """None if they fail a guard. Raises `ModelError` if they fail a check."""
        words = np.empty(self._size, np.int64)
        self._set_arguments(words, 0, *arguments)
        address = data_address(words)
        answer = self._plan(self._description, address)
        if answer >= 0:
            results = tuple(words[self._results].tolist())
            shapes = [*map(results.__getitem__, self._shapes)]
            return Plan(self, words, address, answer, shapes, bool(results[0]), results[1])
        check, overflowed = divmod(-1 - answer, 2)
        if overflowed:
            raise ModelError("a size that follows from them is past the limit of 64 bits")
        if message := self.blueprint.messages[check]:
            raise ModelError(_fill(message, words))
        return None


class Plan:
    """A finished tape, which any number of runs can walk at once.

    A run's arrays are its inputs, then its outputs.
    """

    __slots__ = (
        "_blueprint",
        "_words",
        "arena_bytes",
        "burden_ns",
        "dtypes",
        "expected_ns",
        "extended",
        "output_bytes",
        "output_sizes",
        "parallel",
        "route",
        "shapes",
        "task",
    )

    def __init__(
        self,
        planner: Planner,
        words: Array,
        address: int,
        arena_bytes: int,
        shapes: list[tuple[int, ...]],
        parallel: bool,
        burden_ns: int,
    ) -> None:
        self._blueprint, self._words = planner.blueprint, words
        self.arena_bytes, self.parallel = arena_bytes, parallel
        self.shapes, self.dtypes, self.extended = shapes, planner.dtypes, planner.extended
        """For each output: its shape, its type, and the input whose memory it may be given."""
        self.burden_ns, self.route = burden_ns, id(planner.blueprint)
        """Plans with one route read the same weights in the same order."""
        self.output_sizes = [*map(operator.mul, map(math.prod, shapes), planner.itemsizes)]
        self.output_bytes = sum(self.output_sizes)
        self.expected_ns = sys.maxsize
        """What its latest runs took, if whoever runs it notes that."""
        self.task = task = _BLANK_TASK[:]
        """All that a task for it has before the arrays."""
        task[layout.FIRST_STEP] = address + planner.steps_offset
        task[layout.TAPE] = address + planner.tape_offset
        task[layout.SHARED], task[layout.ARRAY_COUNT] = parallel, planner.arrays

    def costs(self) -> tuple[Array, Array]:
        """The ids of its layers, and the operations and bytes of each."""
        return self._blueprint.costs[:, 0], self._words[self._blueprint.costs[:, 1:]]

    def fault(self, step: int, value: int) -> tuple[int, str]:
        """The layer of a step whose kernel has reported `value`, and what that means."""
        message = self._blueprint.faults.get(step, Message("its kernel failed"))
        layer = int(self._blueprint.steps[step, layout.STEP_LAYER])
        return layer, _fill(message, self._words, value=value)


def _places(blueprint: Blueprint, kernels: Sequence[int]) -> Array:
    """Where each buffer is, or zero if the planner decides that."""
    storage, number = blueprint.buffers[:, layout.STORAGE], blueprint.buffers[:, layout.NUMBER]
    places = (layout.FIRST_ARRAY_BASE + number.astype(np.int64)) << layout.OFFSET_BITS
    places[storage == layout.ARENA] = 0
    weights = [*map(data_address, blueprint.weights)]
    for kind, addresses in ((layout.KERNEL, kernels), (layout.WEIGHT, weights)):
        places[storage == kind] = np.array(addresses, np.int64)[number[storage == kind]]
    return places


def _fill(message: Message, words: Array, **others: int) -> str:
    pairs = zip(message.registers, message.reals, strict=True)
    values = [words.view(np.float64 if is_real else np.int64)[at].item() for at, is_real in pairs]
    return message.text.format(*values, **others)
