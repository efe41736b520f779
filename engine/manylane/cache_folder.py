"""A folder of disposable entries, which any number of processes may share. Guarantees:

- An entry appears whole or not at all, and is never changed in place. So replacing or pruning it
  does no harm to a process that has it open or mapped.
- A folder that other users could write is not used, since entries are code or steer it.
- A disk that is full or read-only raises nothing: the entry is just not there next time.
- Entries stay within the limit, or a 64th more for each process that is writing: the least recently
  used go first. No other file is touched.

Whether an entry's content is sound is for its reader to check.
"""

from __future__ import annotations

import fcntl
import os
import stat
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeAlias

Pieces: TypeAlias = Sequence[bytes | memoryview]

_DRAFT = "-draft"
_SECONDS_TO_LOCK = 60


@dataclass
class CacheFolder:
    """`kind` ends the names of its files. Only their owner can read `private` entries."""

    path: Path
    kind: str
    limit: int
    private: bool = False
    _allowance: int = 0
    """The bytes that may be written before the next pruning, which has to list every entry."""

    def open(self, name: str) -> BinaryIO | None:
        """Counts as a use of the entry."""
        path = self._place(name)
        with suppress(OSError):
            if self._is_trusted() and path.is_file():
                with suppress(OSError):
                    os.utime(path)
                return path.open("rb")
        return None

    def write(self, name: str, pieces: Pieces, *, replace: bool = True) -> None:
        nbytes = sum(memoryview(piece).nbytes for piece in pieces)
        with suppress(OSError):
            self.path.mkdir(0o700 if self.private else 0o755, parents=True, exist_ok=True)
            if self._is_trusted() and nbytes <= self.limit:
                self._allowance -= nbytes
                if self._allowance < 0:
                    self._prune(self.limit - nbytes)
                    self._allowance = self.limit // 64
                self._publish(self._place(name), pieces, replace)

    def remove(self, name: str) -> None:
        with suppress(OSError):
            if self._is_trusted():
                self._place(name).unlink()

    def _place(self, name: str) -> Path:
        return self.path / f"{name}{self._suffix}"

    @property
    def _suffix(self) -> str:
        return f".manylane-{self.kind}"

    def _is_trusted(self) -> bool:
        status = self.path.stat()
        # Many systems give each user a group of their own, and let it write what they create.
        strangers = stat.S_IWOTH | (0 if status.st_gid == os.getegid() else stat.S_IWGRP)
        return status.st_uid in (0, os.geteuid()) and not status.st_mode & strangers

    def _publish(self, path: Path, pieces: Pieces, replace: bool) -> None:
        draft = self.path / f".{os.urandom(8).hex()}{self._suffix}{_DRAFT}"
        try:
            with open(draft, "xb", opener=partial(os.open, mode=0o600)) as file:
                fcntl.flock(file, fcntl.LOCK_EX)  # which ends with this process, however it ends
                if not self.private:
                    draft.chmod(0o644)  # an image may be warmed by one user and run by another
                file.writelines(pieces)
                file.flush()
                if replace or not path.exists():
                    draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def _prune(self, room: int) -> None:
        entries = []
        for path in self.path.glob(f"*{self._suffix}*"):
            with suppress(OSError):  # another process may be pruning too
                if not stat.S_ISREG((status := path.lstat()).st_mode):
                    continue
                if path.name.endswith(self._suffix):
                    entries.append((status.st_mtime_ns, status.st_size, path))
                elif path.name.endswith(self._suffix + _DRAFT):
                    _remove_if_abandoned(path, status)
        for _, nbytes, path in sorted(entries, reverse=True):
            room -= nbytes
            if room < 0:
                path.unlink(missing_ok=True)


def _remove_if_abandoned(draft: Path, status: os.stat_result) -> None:
    """A live writer holds the lock from before its first byte, and then this raises."""
    if status.st_size or time.time() - status.st_mtime > _SECONDS_TO_LOCK:
        with draft.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            draft.unlink()
