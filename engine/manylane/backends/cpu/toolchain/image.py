"""A compiled kernel as the cache holds it, and how it becomes code that can be called."""

from __future__ import annotations

import ctypes
import json
import mmap
import struct
import sys
from typing import NamedTuple

# A program that embeds Python need not have the mathematics among its own symbols.
_C_LIBRARY = ctypes.CDLL("libm.so.6" if sys.platform == "linux" else None, use_errno=True)


class Image(NamedTuple):
    """Code and constants that run from the start of any page.

    `imports` says where the address of each function of the C library goes.
    """

    parameters: dict[str, str]
    entry: int
    imports: dict[str, int]
    code: bytes

    def to_bytes(self) -> bytes:
        return json.dumps(self[:-1]).encode() + b"\n" + self.code

    @staticmethod
    def from_bytes(data: bytes) -> Image:
        header, _, code = data.partition(b"\n")
        return Image._make((*json.loads(header), code))

    def map(self) -> tuple[mmap.mmap, int]:
        """The pages, which must be kept, and the address to call.

        They are new and have never been run, so no instruction cache can hold stale lines of them.
        """
        pages = mmap.mmap(-1, len(self.code), mmap.MAP_PRIVATE)
        pages.write(self.code)
        for name, offset in self.imports.items():
            function = ctypes.cast(_C_LIBRARY[name], ctypes.c_void_p)
            struct.pack_into("P", pages, offset, function.value)
        start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        extent = ctypes.c_void_p(start), ctypes.c_size_t(len(pages))
        if _C_LIBRARY.mprotect(*extent, mmap.PROT_READ | mmap.PROT_EXEC):
            raise OSError(ctypes.get_errno(), "this process may not make memory executable")
        return pages, start + self.entry
