"""Recording a tape: the steps that run a sequence of layers, for all shapes at once."""

from __future__ import annotations

import functools
import math
import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, get_type_hints

import numpy as np

from manylane.backends.native.operands import CONSTANT, RELOCATED, Buffer, Operand
from manylane.errors import InternalError, ModelError
from manylane.executable.layout import (
    ARENA,
    FIRST_ARRAY_BASE,
    KERNEL,
    MAX_ITEMS,
    OFFSET_BITS,
    TAPE_BASE,
    WEIGHT,
)
from manylane.graph import Array, DType
from manylane.limits import MAX_PLAN_STEPS, MAX_RANK, MAX_TENSOR_BYTES
from manylane.tracing import (
    Trace,
    Word,
    all_of,
    ceil_div,
    is_word,
    maximum,
    minimum,
    no,
    require,
    surely,
    where,
)
from manylane.tracing.word import real, single_bits

_ITEM_NS = 60_000
_SHORTEST_ITEM_NS = 1_500
_ITEMS_WANTED = 8
_TAPE_START = TAPE_BASE << OFFSET_BITS


class Kernel(Protocol):
    """`symbol` is what its backend's linker knows it by. `record` names its parameters' type."""

    symbol: str
    record: str


class Split(NamedTuple):
    """`items` work items of `size` units each; the last may have fewer."""

    items: int
    size: int


def split(units: int, unit_ns: float, multiple: int = 1) -> Split:
    """Divides work into items that are short enough to pause between and numerous enough to share.

    `unit_ns` is a rough cost on one core. The answer depends on shapes alone, never on threads.
    """
    total_ns = units * real(unit_ns)
    item_ns = minimum(maximum(total_ns / _ITEMS_WANTED, _SHORTEST_ITEM_NS), _ITEM_NS)
    items = minimum(maximum(round(total_ns / item_ns), 1), MAX_ITEMS)
    size = maximum(ceil_div(units, items * multiple), 1) * multiple
    return Split(ceil_div(units, size), size)


class Step(NamedTuple):
    kernel: Buffer
    parameters: int
    items: int
    laps: int
    layer: int
    joins: bool


class Tape:
    """Lifetimes come from use: a buffer lives from the first step that names it to the last.

    Whatever is a `Word` is zero in `words`, and has a patch. The words of small constants are zero
    too, and `carried` has those by their position. `layout` describes the rows.
    """

    def __init__(self, trace: Trace) -> None:
        self.trace, self.layer = trace, 0
        self.steps: list[Step] = []
        self.words: list[int] = []
        self.carried: dict[int, Array | np.int64] = {}
        self.patches: list[tuple[bool, int, Any, int]] = []
        self.pointers: list[tuple[bool, int, int, Buffer]] = []
        self.lives: dict[Buffer, list[int]] = {}
        self.faults: dict[int, str] = {}
        self.operations: dict[int, int] = {}
        self.traffic: defaultdict[int, list[int]] = defaultdict(list)
        self.weights_read: defaultdict[int, list[int]] = defaultdict(list)
        """The part of each layer's traffic that all runs have in common."""
        self._turns = 0
        self._kernels: dict[Kernel, Buffer] = {}
        self._constants: dict[Buffer, int] = {}
        self._fitting: set[tuple[Any, ...]] = set()

    def allocate(self, shape: Sequence[int], dtype: DType, name: str = "") -> Operand:
        """An uninitialised tensor: a layer's output, or a temporary between its steps."""
        self.check_size(shape, dtype)
        size = where(self.trace.mask, math.prod(shape) * dtype.itemsize, 0)
        return Operand(name, dtype, shape, Buffer(ARENA, size))

    def check_size(self, shape: Sequence[int], dtype: DType) -> None:
        """Even an empty tensor is held to the limit, with ones for its zeros."""
        if (key := (self.trace.mask, dtype.itemsize, *shape)) in self._fitting:
            return
        if len(shape) > MAX_RANK:
            raise ModelError(f"a tensor has {len(shape)} dimensions, and the limit is {MAX_RANK}")
        require(
            all_of(dim >= 0 for dim in shape),
            lambda: f"shape {list(shape)} has a negative dimension",
        )
        require(
            dtype.itemsize * math.prod(maximum(dim, 1) for dim in shape) <= MAX_TENSOR_BYTES,
            lambda: f"shape {list(shape)} is past the limit of {MAX_TENSOR_BYTES:,} bytes",
        )
        self._fitting.add(key)

    def emit(
        self,
        kernel: Kernel,
        items: int,
        record: NamedTuple,
        *,
        laps: int = 1,
        fault: str = "",
        joins: bool = False,
    ) -> None:
        """Adds a step, which is left out of the plans in which it has no items.

        A pointer is None, an operand, or a table: a sequence of numbers, operands and kernels.
        `fault` says what it means if the kernel reports a value, for which it has `{value}`.
        It `joins` if its kernel takes a `party`, and its items are alike in all plans that join.
        """
        if type(record).__name__ != kernel.record:
            raise InternalError(f"{kernel} reads a {kernel.record}, not a {type(record).__name__}")
        items = where(self.trace.mask, items, 0)
        if surely(no(items)):
            return
        require(
            items <= MAX_ITEMS,
            lambda: f"it needs {items:,} work items, and the limit is {MAX_ITEMS:,}",
        )
        if is_word(laps) or laps > 1 or not is_word(self._turns):
            self._turns += where(items, laps, 0) if is_word(laps) or laps > 1 else 1
            require(
                self._turns <= MAX_PLAN_STEPS,
                lambda: f"its plan is past the limit of {MAX_PLAN_STEPS:,} steps",
            )
        start = self._write_table(record, items)
        if fault:
            self.faults[len(self.steps)] = fault
        self.steps.append(Step(self._buffer_of(kernel), 8 * start, items, laps, self.layer, joins))

    def count(self, operations: int, nbytes: int | None = None) -> None:
        """The layer's work, for profiles. Its bytes are its operands' unless given here."""
        earlier = self.operations.get(self.layer, 0)
        self.operations[self.layer] = where(self.trace.mask, operations, earlier)
        if nbytes is not None:
            self.traffic[self.layer] = [where(self.trace.mask, nbytes, 0)]
            self.weights_read.pop(self.layer, None)

    def _write_table(self, values: Sequence[Any], active: Any) -> int:
        """Gives where it starts."""
        start, reals = len(self.words), _real_fields(type(values))
        self.words += [0] * len(values)
        for index, value in enumerate(values):
            self._write(start + index, real(value) if index in reals else value, active)
        return start

    def _write(self, position: int, value: Any, active: Any) -> None:
        if type(value) is Word:
            self.patches.append((active, 8 * position, value, 8))
        elif isinstance(value, float):
            self.words[position] = struct.unpack("q", struct.pack("d", value))[0]
        elif isinstance(value, np.int64):  # which may be made of weights
            self.carried[position] = value
        elif isinstance(value, int | np.integer | np.bool_):
            self.words[position] = int(value)
        elif isinstance(value, tuple | list):
            self.words[position] = _TAPE_START + 8 * self._write_table(value, active)
        elif isinstance(value, Operand):
            is_real = all(place.buffer.storage != RELOCATED for place in value.places)
            nbytes = where(self.trace.mask, value.nbytes * is_real, 0)
            self.traffic[self.layer].append(nbytes)
            if all(place.buffer.storage == WEIGHT for place in value.places):
                self.weights_read[self.layer].append(nbytes)
            for when, buffer, offset in value.places:
                self._point(position, buffer, offset, where(when, active, 0))
        elif value is not None:
            self._point(position, self._buffer_of(value), 0, True)

    def _point(self, position: int, buffer: Buffer, offset: int, active: Any) -> None:
        if buffer.storage == CONSTANT:
            place = _TAPE_START + 8 * self._carry(buffer) + offset
            if is_word(place) or is_word(active):
                self.patches.append((active, 8 * position, place, 8))
            else:
                self.words[position] = place
        elif buffer.storage == RELOCATED:
            self.words[position] = (FIRST_ARRAY_BASE + buffer.content << OFFSET_BITS) + offset
        else:
            self.lives.setdefault(buffer, [len(self.steps), 0])[1] = len(self.steps)
            self.pointers.append((active, position, offset, buffer))

    def _buffer_of(self, kernel: Kernel) -> Buffer:
        if kernel not in self._kernels:
            self._kernels[kernel] = Buffer(KERNEL, 0, kernel.symbol)
            self.lives[self._kernels[kernel]] = [0, 0]
        return self._kernels[kernel]

    def _carry(self, buffer: Buffer) -> int:
        """Where a constant is among the words."""
        if buffer not in self._constants:
            start = self._constants[buffer] = len(self.words)
            self.words += [0] * ceil_div(buffer.size, 8)
            array = buffer.content
            if isinstance(array, tuple):
                elements, dtype = array
                array = np.array([0 if is_word(x) else x for x in elements.flat], dtype)
                for at, word in enumerate(elements.flat):
                    if is_word(word):
                        bits = single_bits(word) if dtype == np.float32 else word
                        position = 8 * start + at * dtype.itemsize
                        self.patches.append((True, position, bits, dtype.itemsize))
            self.carried[start] = array
        return self._constants[buffer]


@functools.cache
def _real_fields(record: Any) -> set[int]:
    return {index for index, hint in enumerate(get_type_hints(record).values()) if hint is float}
