"""A plan: a finished tape, which any number of runs can walk at once."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from manylane.backends.cpu import layout
from manylane.backends.cpu.machine.kernel import Kernel
from manylane.backends.cpu.tape import BUFFER_SHIFT, Operand, Tape, split
from manylane.errors import ModelError
from manylane.execution.arena import lay_out

if TYPE_CHECKING:
    from manylane.graph import Array

_MOST_ARRAYS = (1 << 63 - layout.OFFSET_BITS) - layout.FIRST_ARRAY_BASE
_WORTH_SHARING = 6_000_000
"""Operations and bytes, some 80 microseconds' worth. With less, a second thread gains nothing."""


class Plan:
    """The run's arrays are its `inputs`, then one for each of `outputs` (a shape and a type)."""

    __slots__ = (
        "address",
        "arena_bytes",
        "costs",
        "faults",
        "outputs",
        "parallel",
        "set_up",
        "steps",
        "words",
    )

    def __init__(self, tape: Tape, inputs: int, outputs: Sequence[Operand], copy: Kernel) -> None:
        if inputs + len(outputs) > _MOST_ARRAYS:
            raise ModelError(f"more than {_MOST_ARRAYS:,} tensors enter and leave its cpu layers")
        for slot, output in enumerate(outputs, inputs):
            _bind_output(tape, output, slot, copy)
        self.outputs = [(output.shape, output.dtype) for output in outputs]
        self.steps, self.faults, self.costs = len(tape.steps), tape.faults, tape.costs
        is_divided = any(step[layout.STEP_ITEMS] > 1 for step in tape.steps)
        self.parallel = is_divided and sum(map(sum, tape.costs.values())) >= _WORTH_SHARING
        self.words, self.arena_bytes = _assemble(tape)
        self.address = self.words.ctypes.data
        header = layout.BASES - layout.POSITION + layout.FIRST_ARRAY_BASE
        self.set_up = struct.Struct(f"{header + inputs + len(outputs)}q").pack_into

    def layer_of(self, step: int) -> int:
        return int(self.words[step * layout.STEP_WORDS + layout.STEP_LAYER])


def _bind_output(tape: Tape, output: Operand, slot: int, copy: Kernel) -> None:
    """Has the kernels write straight into the output's array, or else copies it there."""
    buffer = output.buffer
    if buffer and buffer.array is None and buffer.size == output.nbytes:
        buffer.array = slot
        return
    target = tape.allocate(output.shape, output.dtype)
    assert target.buffer
    target.buffer.array = slot
    items, chunk = split(output.nbytes, 0.05, multiple=64)
    tape.emit(copy, items, x=output, y=target, nbytes=output.nbytes, chunk=chunk)


def _assemble(tape: Tape) -> tuple[Array, int]:
    """Steps, parameters and constants in one array, with every pointer given its base."""
    header = len(tape.steps) * layout.STEP_WORDS
    in_arena = [b for b in tape.buffers if b.first >= 0 and b.data is None and b.array is None]
    offsets, arena_bytes = lay_out(in_arena)
    places, constants, end = [], [], 8 * (header + len(tape.words))
    for buffer in tape.buffers:
        if buffer.data is not None:
            base, offset = layout.TAPE_BASE, end
            constants.append(buffer.data.tobytes() + bytes(-buffer.size % 8))
            end += len(constants[-1])
        elif buffer.array is not None:
            base, offset = layout.FIRST_ARRAY_BASE + buffer.array, 0
        else:
            base, offset = layout.ARENA_BASE, offsets.get(buffer, 0)
        places.append(base << layout.OFFSET_BITS | offset)
    places[0] = layout.TAPE_BASE << layout.OFFSET_BITS | 8 * header

    rows = [word for step in tape.steps for word in step]
    packed = struct.pack(f"{header + len(tape.words)}q", *rows, *tape.words)
    words = np.frombuffer(bytearray().join([packed, *constants]), np.int64)
    parameters = words[layout.STEP_PARAMETERS : header : layout.STEP_WORDS]
    parameters[:] = 8 * (parameters + header)
    positions = np.array(tape.pointers, np.int64) + header
    buffers, within = np.divmod(words[positions], 1 << BUFFER_SHIFT)
    words[positions] = np.array(places, np.int64)[buffers] + within
    return words, arena_bytes
