"""Reading FlatBuffers with every offset checked. Generated accessors check none, and are slow."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array

_FORMATS = {code: struct.Struct(f"<{code}") for code in "?bBHiIQf"}


class Flatbuffer:
    """A file's bytes, and how much more may be decoded from them.

    Any number of tables may point at one long vector, so without an allowance a small file could
    take quadratic time.
    """

    def __init__(self, data: bytes | memoryview) -> None:
        self.data = memoryview(data).cast("B").toreadonly()
        self._allowance = 4 * len(self.data) + (1 << 20)

    def root(self) -> Table:
        return Table(self, self.number("I", 0))

    def number(self, code: str, position: int) -> Any:
        layout = _FORMATS[code]
        self.check(position, layout.size)
        return layout.unpack_from(self.data, position)[0]

    def span(self, position: int, size: int) -> memoryview:
        self.check(position, size)
        return self.data[position : position + size]

    def decode(self, position: int, size: int) -> memoryview:
        """A span that the caller will walk through."""
        span = self.span(position, size)
        self._allowance -= size
        if self._allowance < 0:
            raise ModelError("the TFLite file is damaged: its tables overlap")
        return span

    def check(self, position: int, size: int) -> None:
        if position < 0 or position + size > len(self.data):
            raise ModelError(
                f"the TFLite file is damaged or cut short: it has {len(self.data):,} bytes, "
                f"and refers to {size:,} at offset {position:,}"
            )


class Table:
    """A record whose fields go by slot, as numbered in the schema. Absent vectors are empty."""

    __slots__ = ("_offsets", "file", "position")

    def __init__(self, file: Flatbuffer, position: int) -> None:
        self.file, self.position = file, position
        directory = position - file.number("i", position)
        count = max(file.number("H", directory) // 2 - 2, 0)
        self._offsets = struct.unpack(f"<{count}H", file.decode(directory + 4, 2 * count))

    @property
    def slots(self) -> list[int]:
        """The fields that are present."""
        return [slot for slot, offset in enumerate(self._offsets) if offset]

    def number(self, slot: int, code: str, default: int = 0) -> Any:
        position = self._field(slot)
        return default if position is None else self.file.number(code, position)

    def table(self, slot: int) -> Table | None:
        position = self._target(slot)
        return None if position is None else Table(self.file, position)

    def tables(self, slot: int) -> list[Table]:
        start, _ = self.vector(slot)
        offsets = self.array(slot, "I").tolist()
        return [Table(self.file, start + 4 * i + offset) for i, offset in enumerate(offsets)]

    def array(self, slot: int, code: str) -> Array:
        start, count = self.vector(slot)
        dtype = np.dtype(f"<{code}")
        return np.frombuffer(self.file.decode(start, count * dtype.itemsize), dtype)

    def ints(self, slot: int) -> tuple[int, ...]:
        start, count = self.vector(slot)
        return struct.unpack(f"<{count}i", self.file.decode(start, 4 * count))

    def text(self, slot: int) -> str:
        return str(self.file.decode(*self.vector(slot)), "utf-8", "replace")

    def _field(self, slot: int) -> int | None:
        offset = self._offsets[slot] if slot < len(self._offsets) else 0
        return self.position + offset if offset else None

    def _target(self, slot: int) -> int | None:
        position = self._field(slot)
        return None if position is None else position + self.file.number("I", position)

    def vector(self, slot: int) -> tuple[int, int]:
        position = self._target(slot)
        return (0, 0) if position is None else (position + 4, self.file.number("I", position))
