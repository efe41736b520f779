"""Several layers as one step, each of whose items takes a band of rows through them all."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from manylane.backends.cpu.ops.bands.cutting import Rows, rows_needed
from manylane.backends.cpu.ops.bands.records import BEFORE, OUTSIDE, OWN, BandsStep, Stage, View
from manylane.backends.cpu.workload import CpuWorkload, Settings
from manylane.backends.native.operands import RELOCATED, Buffer, Operand
from manylane.backends.native.tape import Kernel, Tape
from manylane.errors import InternalError
from manylane.executable.layout import ALIGNMENT
from manylane.graph import DType, Layer
from manylane.tracing import Trace, all_of, ceil_div, require

TO_LAST, TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
_FIRST_ROOM = 512
"""Before it are the kernel's notes."""


class Link(NamedTuple):
    """A layer of a chain. Its inputs are constants, or images whose size is fixed."""

    layer: Layer
    build: Callable[..., CpuWorkload]
    rows: Rows
    has_windows: bool


class _Input(NamedTuple):
    """`slot` is its place among the inputs of the whole, and `shape` that of one of its images."""

    slot: int | None
    dtype: DType
    shape: tuple[Any, ...] | None


class _Member(NamedTuple):
    workload: Any
    inputs: list[_Input]
    rows: Rows
    has_windows: bool


class Bands(CpuWorkload):
    def __init__(self, layer: Layer, settings: Settings, chain: Sequence[Link], band: int) -> None:
        super().__init__(layer, settings)
        self.kernel, self.band, self.members = self.use("banding.run"), band, list[_Member]()
        self.shape, slots = layer.output.dims[1:], iter(range(len(layer.inputs)))
        made = {link.layer.output for link in chain}
        for own, build, rows, has_windows in chain:
            workload = build(own, dataclasses.replace(settings, by_rows=True))
            inputs = [
                _Input(
                    None if x in made else next(slots),
                    x.dtype if x else np.dtype(bool),
                    x.dims[1:] if x and x.value is None else None,
                )
                for x in own.inputs
            ]
            self.members.append(_Member(workload, inputs, rows, has_windows))
            self.absorbed += tuple(inputs[at].slot or 0 for at in workload.absorbed)
            self.kernels += workload.kernels
            self.weights += workload.weights

    def arrange(self, tape: Tape, *given: Any) -> Operand:
        images = self._count_images(given)
        y = tape.allocate((images, *map(int, self.shape)), self.dtypes[0])
        needed = rows_needed([member.rows for member in self.members], self.band)
        stages, room, operations = [], _FIRST_ROOM, 0
        for member, height in zip(self.members, needed, strict=True):
            rows, recorder = member.rows, _Recorder(tape.trace, member, given)
            kernel, items, record = recorder.record(y if member is self.members[-1] else None)
            # Steps with windows know a whole image, and the others one row.
            pace, times = (items // rows.height, 1) if member.has_windows else (0, rows.height)
            views = len(recorder.views), recorder.views
            stage = kernel, record, pace or items, pace, *views, rows.reach, room, rows.nbytes
            stages.append(Stage._make(stage))
            room += (ceil_div(height * rows.nbytes, ALIGNMENT) + 1) * ALIGNMENT
            operations += times * recorder.operations.get(0, 0)
        bands = ceil_div(rows.height, self.band)
        step = BandsStep(len(stages), stages, rows.height, self.band, bands)
        tape.emit(self.kernel, images * bands, step)
        tape.count(images * operations)
        return y

    def _count_images(self, given: Sequence[Operand]) -> int:
        pairs = [
            (given[slot].shape, shape)
            for member in self.members
            for slot, _, shape in member.inputs
            if shape and slot is not None
        ]
        images = pairs[0][0][0]
        for actual, shape in pairs:
            _require_shape(actual, (images, *shape))
        return images


def _require_shape(actual: Sequence[int], wanted: Sequence[int]) -> None:
    require(
        len(actual) == len(wanted) and all_of(a == b for a, b in zip(actual, wanted, strict=True)),
        lambda: f"shape {list(actual)} should be {list(wanted)}",
    )


class _Recorder(Tape):
    """Takes down the one step of a member, which is given stand-ins for its images."""

    def __init__(self, trace: Trace, member: _Member, given: Sequence[Any]) -> None:
        super().__init__(trace)
        self._member, self._given = member, given
        self.views: list[View] = []
        self._steps: list[tuple[Kernel, int, NamedTuple]] = []

    def record(self, y: Operand | None) -> tuple[Kernel, int, NamedTuple]:
        """Without `y`, the result goes to the member's room."""
        workload, inputs, rows, _ = self._member
        self._y, given = y, [None if x.slot is None else self._given[x.slot] for x in inputs]
        if workload.op == "Transpose":
            self._transpose(given[0], inputs[0])
        else:
            workload.arrange(self, *map(self._stand_in, given, inputs))
        outputs = [view for view in self.views if view.within == OWN or (y and view.place is y)]
        if len(self._steps) != 1 or len(outputs) != 1 or outputs[0].row_bytes > rows.nbytes:
            raise InternalError(f"{workload.op} does not work row by row")
        return self._steps[0]

    def allocate(self, shape: Sequence[int], dtype: DType, name: str = "") -> Operand:
        rows = self._member.rows
        view = self._y, OUTSIDE if self._y else OWN, rows.height * rows.nbytes, rows.nbytes
        return self._relocated(shape, dtype, *view)

    def emit(self, kernel: Kernel, items: int, record: NamedTuple, **_: Any) -> None:
        self._steps.append((kernel, items, record))

    def _stand_in(self, x: Operand | None, kind: _Input) -> Operand | None:
        if not kind.shape:
            return x
        height, *row = kind.shape
        row_bytes = math.prod(row) * kind.dtype.itemsize
        shape = 1, height if self._member.has_windows else 1, *row
        view = x, OUTSIDE if x else BEFORE, height * row_bytes, row_bytes * (height > 1)
        return self._relocated(shape, kind.dtype, *view)

    def _relocated(self, shape: Sequence[int], dtype: DType, *view: Any) -> Operand:
        self.views.append(View._make((*view, not self._member.has_windows)))
        return Operand("", dtype, shape, Buffer(RELOCATED, 0, len(self.views) - 1))

    def _transpose(self, x: Operand | None, kind: _Input) -> None:
        """With channels first, a row is a piece of each plane."""
        workload, _, rows, _ = self._member
        assert kind.shape
        size, to_last = kind.dtype.itemsize, tuple(workload.attributes["perm"]) == TO_LAST
        channels, width = kind.shape[::2] if to_last else kind.shape[:0:-1]
        plane, image = rows.height * width * size, rows.height * rows.nbytes
        source: Operand | None
        if to_last:
            source = self._relocated((), kind.dtype, x, OUTSIDE, image, width * size)
            target = self.allocate((), kind.dtype)
            axes = [(width, size, channels * size), (channels, plane, size)]
        else:
            source = self._stand_in(x, kind)
            target = self._relocated((), kind.dtype, self._y, OUTSIDE, image, width * size)
            axes = [(channels, size, plane), (width, channels * size, size)]
        workload.copy(self, source, target, axes)
