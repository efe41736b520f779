"""Records in a file that is mapped, not read, so that processes share the pages of its arrays.

The file has a checksum, the length of the JSON, the JSON, and then the arrays, each aligned. The
checksum covers the file's name too. It finds damage and is no defence against a forger.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import sys
import weakref
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np
import xxhash

from manylane.executable.codec import decode, encode
from manylane.executable.layout import ALIGNMENT

_LENGTH_AT, _TEXT_AT = 16, 24
_POPULATE = 22 if sys.platform == "linux" else mmap.MADV_WILLNEED  # MADV_POPULATE_READ

# Python's own `mmap` holds a descriptor open, and a process may have more networks than those.
_libc = ctypes.CDLL(None, use_errno=True)
_REGION = ctypes.c_void_p, ctypes.c_size_t
_libc.mmap.argtypes = *_REGION, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_libc.mmap.restype = ctypes.c_ssize_t
_libc.madvise.argtypes = *_REGION, ctypes.c_int
_libc.munmap.argtypes = _REGION


def file_pieces(name: str, value: object) -> list[memoryview]:
    """What to write. Raises `Unencodable`."""
    text, data = encode(value)
    text += b" " * (-(_TEXT_AT + len(text)) % ALIGNMENT)
    pieces = [memoryview(len(text).to_bytes(_TEXT_AT - _LENGTH_AT, "little") + text), *data]
    return [memoryview(_checksum(name, pieces)), *pieces]


class MappedFile:
    """It stays mapped for as long as it, or any array from it, lives. Raises `OSError`."""

    def __init__(self, name: str, file: BinaryIO) -> None:
        nbytes = os.fstat(file.fileno()).st_size
        address = _libc.mmap(None, nbytes, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), "it cannot be mapped")
        # A ctypes array would leave a class behind for each size.
        self.__array_interface__ = {"data": (address, True), "shape": (nbytes,), "typestr": "|u1"}
        self._name, self._region = name, (address, nbytes)
        weakref.finalize(self, _libc.munmap, address, nbytes).atexit = False  # runs may go on
        self._expected: bytes | None = None
        self.bring_in()

    def bring_in(self) -> None:
        """Has all pages read and checked, so that a run meets neither the disk nor damage."""
        # Touching a page that the disk cannot give would end the process. Asking first does not.
        if _libc.madvise(*self._region, _POPULATE) and ctypes.get_errno() != errno.EINVAL:
            raise OSError(ctypes.get_errno(), "it is cut short or cannot be read")
        content = np.asarray(self).data
        self._expected = self._expected or bytes(content[:_LENGTH_AT])
        if _checksum(self._name, [content[_LENGTH_AT:]]) != self._expected:
            raise OSError("it is damaged")

    def drop_pages(self) -> None:
        _libc.madvise(*self._region, mmap.MADV_DONTNEED)

    def value(self) -> Any:
        content = np.asarray(self)
        end = _TEXT_AT + int.from_bytes(content[_LENGTH_AT:_TEXT_AT].data, "little")
        return decode(content[_TEXT_AT:end].tobytes(), content[end:])


def _checksum(name: str, pieces: Iterable[memoryview]) -> bytes:
    checksum = xxhash.xxh3_128(name.encode())
    for piece in pieces:
        checksum.update(piece)
    return checksum.digest()
