"""Compiled networks on disk.

An entry is named by a hash of all that went into it: the model's bytes, the load's options, the
engine's source and the instruction set. So a change in any of them finds no entry, never a wrong
one. The name of a model with external data leads to a list of those files, and a name that covers
their bytes too leads to the network.
"""

from __future__ import annotations

import functools
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from manylane.backends.cpu.isa import current_target
from manylane.cache_folder import CacheFolder
from manylane.executable.codec import Unencodable
from manylane.executable.file import MappedFile, file_pieces
from manylane.limits import MAX_NETWORK_CACHE_BYTES
from manylane.sources import digest


class Entry(NamedTuple):
    file: MappedFile
    value: Any


class NetworkCache:
    """Its methods wait for the disk, and raise nothing on its account."""

    def __init__(self, path: Path) -> None:
        self._folder = CacheFolder(path, "network", MAX_NETWORK_CACHE_BYTES, private=True)

    @functools.cached_property
    def engine(self) -> tuple[object, ...]:
        """What decides an executable, besides the model and the options."""
        return _first_source_digest(), np.__version__, current_target()

    def read(self, name: str) -> Entry | None:
        if file := self._folder.open(name):
            with file, suppress(OSError):
                mapped = MappedFile(name, file)
                return Entry(mapped, mapped.value())
        self._folder.remove(name)
        return None

    def write(self, name: str, value: object) -> None:
        """The first of several writers wins, so that they all go on to map one file."""
        # After an upgrade under a running process, nobody knows whose code made the value.
        if _source_digest() == _first_source_digest():
            with suppress(Unencodable):
                self._folder.write(name, file_pieces(name, value), replace=False)


def _source_digest() -> bytes:
    """It tells releases apart, and checkouts between them."""
    sources: list[bytes] = []
    for folder, _, names in sorted(os.walk(Path(__file__).parents[1])):
        for name in sorted(names):
            with suppress(OSError):
                if name.endswith(".py"):
                    sources += name.encode(), Path(folder, name).read_bytes()
    return digest(b"\0".join(sources))


_first_source_digest = functools.cache(_source_digest)
