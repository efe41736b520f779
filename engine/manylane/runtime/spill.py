"""The file that holds evicted weights."""

from __future__ import annotations

import os
import tempfile
from collections import defaultdict
from typing import IO

from manylane.errors import OverloadedError
from manylane.graph import Array
from manylane.limits import MAX_SPILL_BYTES

_MOST_VIEWS = 16  # POSIX promises no more


class SpillFile:
    """A temporary file that has no name, so it is private and goes when the process does.

    It is made on first use. Space is reused, and the file shrinks when its end is free.
    """

    def __init__(self, limit: int = MAX_SPILL_BYTES) -> None:
        self.used_bytes = 0
        self._limit = limit
        self._file: IO[bytes] | None = None
        self._end = 0
        self._ends: dict[int, int] = {}
        self._starts: dict[int, int] = {}
        """The end of each free stretch by its start, and the reverse. No two touch."""
        self._bins: defaultdict[int, dict[int, None]] = defaultdict(dict)
        """Their starts, by the number of bits in their lengths."""

    def write(self, data: Array) -> int:
        """Stores bytes, and gives their offset."""
        offset = self._allocate(data.nbytes)
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0, prefix="manylane-")  # noqa: SIM115
            written = 0
            while written < data.nbytes:
                written += os.pwrite(self._file.fileno(), data.data[written:], offset + written)
        except OSError as error:
            self.free(offset, data.nbytes)
            raise OverloadedError(
                f"evicted weights could not be written to disk: {error}"
            ) from error
        return offset

    def read(self, offset: int, *into: Array) -> None:
        """Fills arrays of bytes that were stored one after another."""
        assert self._file is not None
        views = [each.data for each in into]
        try:
            while views:
                if not (count := os.preadv(self._file.fileno(), views[:_MOST_VIEWS], offset)):
                    raise OSError("the file is cut short")
                offset += count
                while views and count >= len(views[0]):
                    count -= len(views.pop(0))
                views[:1] = [each[count:] for each in views[:1]]
        except OSError as error:
            raise OverloadedError(f"evicted weights could not be read back: {error}") from error

    def free(self, offset: int, nbytes: int) -> None:
        self.used_bytes -= nbytes
        start, end = offset, offset + nbytes
        if end in self._ends:
            end = self._take_gap(end)
        if start in self._starts:
            self._take_gap(start := self._starts[start])
        if end < self._end:
            self._add_gap(start, end)
            return
        self._end = start
        if self._file is not None and start:
            self._file.truncate(start)
        elif self._file is not None:
            self._file.close()
            self._file = None

    def _allocate(self, nbytes: int) -> int:
        for bits in range(nbytes.bit_length(), self._end.bit_length() + 1):
            start = next(reversed(self._bins[bits]), None)
            if start is not None and self._ends[start] - start >= nbytes:
                if (end := self._take_gap(start)) > start + nbytes:
                    self._add_gap(start + nbytes, end)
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

    def _add_gap(self, start: int, end: int) -> None:
        self._ends[start], self._starts[end] = end, start
        self._bins[(end - start).bit_length()][start] = None

    def _take_gap(self, start: int) -> int:
        end = self._ends.pop(start)
        del self._starts[end], self._bins[(end - start).bit_length()][start]
        return end
