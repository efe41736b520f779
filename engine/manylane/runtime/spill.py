"""The file that holds evicted weights."""

from __future__ import annotations

import bisect
import tempfile
from typing import IO

from manylane.errors import OverloadedError
from manylane.graph import Array
from manylane.limits import MAX_SPILL_BYTES


class SpillFile:
    """A temporary file that has no name, so it is private and goes when the process does.

    It is made on first use. Space is reused, and the file shrinks when its end is free.
    """

    def __init__(self, limit: int = MAX_SPILL_BYTES) -> None:
        self.used_bytes = 0
        self._limit = limit
        self._file: IO[bytes] | None = None
        self._end = 0
        self._gaps: list[tuple[int, int]] = []
        """The (start, end) of each free stretch, in order. No two touch."""

    def write(self, data: Array) -> int:
        """Stores bytes, and gives their offset."""
        offset = self._allocate(data.nbytes)
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0, prefix="manylane-")  # noqa: SIM115
            self._file.seek(offset)
            written = 0
            while written < data.nbytes:
                written += self._file.write(data[written:].data)
        except OSError as error:
            self.free(offset, data.nbytes)
            raise OverloadedError(
                f"evicted weights could not be written to disk: {error}"
            ) from error
        return offset

    def read(self, offset: int, into: Array) -> None:
        assert self._file is not None
        try:
            self._file.seek(offset)
            done = 0
            while done < into.nbytes:
                if not (count := self._file.readinto(into[done:].data)):  # type: ignore[attr-defined]
                    raise OSError("the file is cut short")
                done += count
        except OSError as error:
            raise OverloadedError(f"evicted weights could not be read back: {error}") from error

    def free(self, offset: int, nbytes: int) -> None:
        self.used_bytes -= nbytes
        start, end = offset, offset + nbytes
        index = bisect.bisect(self._gaps, (start, end))
        if index < len(self._gaps) and self._gaps[index][0] == end:
            end = self._gaps.pop(index)[1]
        if index and self._gaps[index - 1][1] == start:
            index -= 1
            start = self._gaps.pop(index)[0]
        if end < self._end:
            self._gaps.insert(index, (start, end))
            return
        self._end = start
        if self._file is not None and start:
            self._file.truncate(start)
        elif self._file is not None:
            self._file.close()
            self._file = None

    def _allocate(self, nbytes: int) -> int:
        for index, (start, end) in enumerate(self._gaps):
            if end - start >= nbytes:
                self._gaps[index : index + 1] = [(start + nbytes, end)] * (end - start > nbytes)
                break
        else:
            start = self._end
            if start + nbytes > self._limit:
                raise OverloadedError(
                    f"evicting needs {start + nbytes:,} bytes on disk; the limit is {self._limit:,}"
                )
            self._end += nbytes
        self.used_bytes += nbytes
        return start
