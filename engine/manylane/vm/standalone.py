"""Running a program without a runtime, on the calling thread."""

from __future__ import annotations

import mmap
import sys
from collections.abc import Sequence

import numpy as np

from manylane.graph import Array, Value
from manylane.vm.crew import Crew, address_of
from manylane.vm.program import Program


class PlainArena:
    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, 1)

    def require(self, nbytes: int) -> int:
        if nbytes > len(self._memory):
            self._memory = mmap.mmap(-1, nbytes)
        return address_of(self._memory)


def keep_aligned(array: Array) -> Array:
    room = np.empty(array.nbytes + 64, np.uint8)
    kept = np.ndarray(array.shape, array.dtype, room, -room.ctypes.data % 64)
    kept[...] = array
    return kept


def run_once(program: Program, inputs: Sequence[Value]) -> list[Value]:
    run = program.start(inputs)
    run.advance(Crew(1).lanes[0], PlainArena(), sys.maxsize)
    return run.outputs
