"""A compiled kernel as the cache holds it, and how it becomes code that can be called."""

from __future__ import annotations

import ctypes
import json
import mmap
import os
import struct
import sys
from typing import NamedTuple

# A program that embeds Python need not have the mathematics among its own symbols.
_C_LIBRARY = ctypes.CDLL("libm.so.6" if sys.platform == "linux" else None, use_errno=True)
_C_LIBRARY.mmap.restype = ctypes.c_long
_C_LIBRARY.mmap.argtypes, _C_LIBRARY.mprotect.argtypes = [ctypes.c_long] * 6, [ctypes.c_long] * 3


class Image(NamedTuple):
    """Code and constants that run from the start of any page.

    `record` names the type of its parameters. `imports` says where the address of each function of
    the C library, or of Python's, goes.
    """

    record: str
    entry: int
    imports: dict[str, int]
    code: bytes

    def to_bytes(self) -> bytes:
        return json.dumps(self[:-1]).encode() + b"\n" + self.code

    @staticmethod
    def from_bytes(data: bytes) -> Image:
        header, _, code = data.partition(b"\n")
        return Image._make((*json.loads(header), code))

    def map(self) -> int:
        """Gives the address to call.

        No object owns the pages and they are never unmapped, since C code may call them after
        Python has shut down. So no address is used twice, and no core can have fetched from one.
        """
        code = bytearray(self.code)
        for name, offset in self.imports.items():
            library = ctypes.pythonapi if name.startswith("Py") else _C_LIBRARY
            function = ctypes.cast(library[name], ctypes.c_void_p)
            struct.pack_into("P", code, offset, function.value)
        access, private = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANON
        start: int = _C_LIBRARY.mmap(0, len(code), access, private, -1, 0)
        if start == -1:
            raise MemoryError("there is no room for machine code")
        ctypes.memmove(start, bytes(code), len(code))
        _show_to_instruction_caches(start, len(code))
        if _C_LIBRARY.mprotect(start, len(code), mmap.PROT_READ | mmap.PROT_EXEC):
            raise OSError(ctypes.get_errno(), "this process may not make memory executable")
        return start + self.entry


def _show_to_instruction_caches(start: int, length: int) -> None:
    """Arm fetches instructions past its data cache, from lines that may be of an earlier page."""
    if os.uname().machine == "aarch64":
        clear = ctypes.CDLL("libgcc_s.so.1")["__clear_cache"]
        clear(ctypes.c_void_p(start), ctypes.c_void_p(start + length))
    elif os.uname().machine == "arm64":
        _C_LIBRARY.sys_icache_invalidate(ctypes.c_void_p(start), ctypes.c_size_t(length))
