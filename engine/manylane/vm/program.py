"""Programs: executables that are linked to machine code and to Python's, and ready to run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from manylane.executable import Call, Executable, Segment
from manylane.graph import Array, Value
from manylane.vm.block import Linker, Observer
from manylane.vm.run import Run
from manylane.vm.segment import Tracer


class Program:
    """Any number of threads may run it at once.

    `workloads` run the calls that have no blocks, and `tracers` serve the open segments. `observer`
    is shown the outputs of each stage.
    """

    def __init__(
        self,
        executable: Executable,
        workloads: Mapping[Call, Callable[..., Any]],
        tracers: Mapping[Segment, Tracer],
        observer: Observer | None = None,
    ) -> None:
        self.executable = executable
        self.inputs, self.outputs = executable.inputs, executable.outputs
        self.layers, self.details = executable.layers, executable.details
        linker, body = Linker(workloads, tracers, observer), executable.body
        self.body = linker.segment(body) if isinstance(body, Segment) else linker.block(body)
        self.wrappers = {slot: linker.wrapper(call) for slot, call in executable.wrappers.items()}
        self._encoder = executable.encoder and linker.wrapper(executable.encoder)

    def encode(self, inputs: list[Value]) -> None:
        """Puts numbers in the place of the strings that `body` takes as numbers."""
        if self._encoder:
            slots = self.executable.encoded
            numbers = self._encoder(*map(inputs.__getitem__, slots))
            for index, slot in enumerate(slots):
                inputs[slot] = numbers[index]

    def start(
        self, inputs: Sequence[Value], out: Mapping[int, Array] | None = None, timed: bool = False
    ) -> Run:
        """`inputs` and `out` are used in place: C-contiguous, native, and of the right types."""
        self.encode(inputs := list(inputs))
        return Run(self, inputs, out, timed)
