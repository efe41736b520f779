"""Recording a tape: the steps that run a sequence of layers on one set of input shapes."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from manylane.backends.cpu.layout import MAX_ITEMS
from manylane.backends.cpu.machine.kernel import Kernel
from manylane.errors import ModelError
from manylane.graph import Array, DType, Tensor
from manylane.limits import MAX_PLAN_STEPS, MAX_RANK, MAX_TENSOR_BYTES
from manylane.operators.application import check_size

BUFFER_SHIFT = 40
"""While recording, a pointer is `buffer index << BUFFER_SHIFT | offset`."""

_ITEM_NS = 60_000
_SHORTEST_ITEM_NS = 1_500
_ITEMS_WANTED = 8


@dataclass(eq=False, slots=True)
class Buffer:
    """Bytes that a run needs from step `first` to step `last`.

    They are in the arena, unless they are `data` (a constant) or one of the run's arrays.
    """

    index: int
    size: int
    first: int = -1
    last: int = -1
    data: Array | None = None
    array: int | None = None


class Operand(Tensor):
    """A C-contiguous tensor of a known shape, and where it will be.

    One that has only a `value` gets its buffer when a step first reads it. An `address` marks a
    weight, which kernels read where it is.
    """

    __slots__ = ("address", "buffer", "count", "nbytes", "offset")
    shape: tuple[int, ...]

    def __init__(
        self, name: str, dtype: DType, shape: tuple[int, ...], value: Array | None = None
    ) -> None:
        self.name, self.dtype, self.shape, self.value = name, dtype, shape, value
        self.symbolic, self.quantization, self.kind = None, None, "tensor"
        self.count = math.prod(shape)
        self.nbytes = self.count * dtype.itemsize
        self.buffer: Buffer | None = None
        self.offset = self.address = 0

    def view(self, shape: Sequence[int], start: int = 0) -> Operand:
        """The same memory from element `start` on, at no cost. It must lie within this operand."""
        view, skipped = Operand(self.name, self.dtype, tuple(shape)), start * self.dtype.itemsize
        if not 0 <= start <= self.count - view.count:
            raise ModelError(f"shape {list(shape)} at {start} is not within {list(self.shape)}")
        if self.value is not None:
            view.value = self.value.reshape(-1)[start : start + view.count].reshape(shape)
        view.buffer = self.buffer
        view.offset, view.address = self.offset + skipped, self.address and self.address + skipped
        return view


def known(value: Any, name: str = "") -> Operand:
    """A small array that is known while planning, such as a table of offsets."""
    array = np.asarray(value, order="C")
    return Operand(name, array.dtype, array.shape, array)


class Split(NamedTuple):
    """`items` work items of `size` units each; the last may have fewer."""

    items: int
    size: int


def split(units: int, unit_ns: float, multiple: int = 1) -> Split:
    """Divides work into items that are short enough to pause between and numerous enough to share.

    `unit_ns` is a rough cost on one core. The answer depends on shapes alone, never on threads.
    """
    item_ns = min(max(units * unit_ns / _ITEMS_WANTED, _SHORTEST_ITEM_NS), _ITEM_NS)
    items = min(max(round(units * unit_ns / item_ns), 1), MAX_ITEMS)
    size = max(-(-units // (items * multiple)), 1) * multiple
    return Split(-(-units // size), size)


class Tape:
    """Lifetimes come from use: a buffer lives from the first step that names it to the last."""

    def __init__(self) -> None:
        self.layer = 0
        self.steps: list[tuple[int, int, int, int]] = []  # rows, as `layout` describes them
        self.words: list[int] = []
        self.pointers: list[int] = []  # the positions in `words` that refer to buffers
        self.buffers = [Buffer(0, 0)]  # buffer zero is `words` itself
        self.faults: dict[int, Callable[[int], str]] = {}
        self.costs: dict[int, list[int]] = {}
        self.shapes: dict[Any, tuple[int, ...]] = {}  # shape rules' answers so far
        self._constants: dict[int, Buffer] = {}

    def allocate(self, shape: Sequence[int], dtype: DType, name: str = "") -> Operand:
        """An uninitialised tensor: a layer's output, or a temporary between its steps."""
        operand = Operand(name, dtype, tuple(shape))
        if (
            not 0 < operand.nbytes <= MAX_TENSOR_BYTES
            or len(shape) > MAX_RANK
            or min((1, *shape)) < 0
        ):
            check_size(operand.shape, dtype.itemsize)
        operand.buffer = Buffer(len(self.buffers), operand.nbytes)
        self.buffers.append(operand.buffer)
        return operand

    def emit(self, kernel: Kernel, items: int, /, **arguments: Any) -> None:
        """Adds a step, unless it has no items.

        A pointer is an operand, a list of operands, a tuple of ints or None.
        """
        if not items:
            return
        if items > MAX_ITEMS:
            raise ModelError(f"it needs {items:,} work items, and the limit is {MAX_ITEMS:,}")
        if len(self.steps) == MAX_PLAN_STEPS:
            raise ModelError(f"its plan is past the limit of {MAX_PLAN_STEPS:,} steps")
        step, start, moved = len(self.steps), len(self.words), 0
        words = [arguments[name] for name in kernel.parameters]
        for slot in kernel.floats:
            words[slot] = _float_bits(words[slot])
        for slot in kernel.pointers:
            value = words[slot]
            if value is None:
                words[slot] = 0
            elif type(value) is Operand:
                moved += value.nbytes
                words[slot] = value.address or self._refer(value, step, start + slot)
            else:  # a table, which follows the parameters
                self.pointers.append(start + slot)
                words[slot] = 8 * (start + len(words))
                if type(value) is list:
                    moved += sum([each.nbytes for each in value])
                    listed = enumerate(value, start + len(words))
                    value = [each.address or self._refer(each, step, at) for at, each in listed]
                words += value
        self.words += words
        self.steps.append((kernel.address, start, items, self.layer))
        self.costs.setdefault(self.layer, [0, 0])[1] += moved

    def on_fault(self, explain: Callable[[int], str]) -> None:
        """Says what it means if the step emitted next reports `fault(value)`."""
        self.faults[len(self.steps)] = explain

    def count(self, operations: int, nbytes: int | None = None) -> None:
        """The layer's work, for profiles. Its bytes are its operands' unless given here."""
        cost = self.costs.setdefault(self.layer, [0, 0])
        cost[:] = operations, cost[1] if nbytes is None else nbytes

    def _refer(self, operand: Operand, step: int, position: int) -> int:
        buffer, offset = operand.buffer, operand.offset
        if buffer is None:
            buffer, offset = self.constant(operand.array), 0
        if buffer.first < 0:
            buffer.first = step
        buffer.last = step
        self.pointers.append(position)
        return buffer.index << BUFFER_SHIFT | offset

    def constant(self, value: Array) -> Buffer:
        """The buffer that carries a small array within the tape."""
        if id(value) not in self._constants:
            self._constants[id(value)] = Buffer(len(self.buffers), value.nbytes, data=value)
            self.buffers.append(self._constants[id(value)])
        return self._constants[id(value)]


@functools.lru_cache(maxsize=1024, typed=True)
def _float_bits(value: float) -> int:
    return struct.unpack("q", struct.pack("d", value + 0.0))[0]
