"""Compiled kernels on disk.

An entry is named by a digest of all that went into it: the kernel's source and the source it
imports, its options and the target. So an upgrade or another level of CPU finds no entry, never a
wrong one. Entries carry a checksum, so damage cannot be mistaken for code. A release wheel brings
all the entries for its platform, which are looked at first.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import sys
from pathlib import Path

import platformdirs

from manylane.backends.cpu.isa import Target
from manylane.cache_folder import CacheFolder
from manylane.errors import ManylaneError
from manylane.executable.layout import ARRAY_DATA_WORD
from manylane.limits import MAX_KERNEL_CACHE_BYTES
from manylane_workers import rules

_BACKEND = __name__.rsplit(".", 2)[0]
_ROOT = Path(__file__).parents[__name__.count(".")]
_SHARED = ("manylane.executable.layout", "manylane.tracing.operations")
_RULES = rules.__name__
_IMPORT = re.compile(rf"\nfrom ((?:{_BACKEND}|{_RULES})\.[\w.]+) import".encode())
_CHECKSUM_BYTES = 32
_BEYOND_BASIC = {f"{_BACKEND}.vectors.{name}" for name in ("dots", "system")}
_HOST = f"{sys.platform} {ARRAY_DATA_WORD}"
"""All that the compiler takes from its own process: the system's numbers, and arrays' layout."""
SHIPPED = Path(__file__).with_name("shipped")


def _read_sources() -> dict[str, bytes]:
    """By the names of their modules. Every start pays for this, so it avoids `pathlib`."""
    paths = {name: f"{_ROOT}/{name.replace('.', '/')}.py" for name in _SHARED}
    for package, top in (_BACKEND, f"{Path(__file__).parents[1]}"), (_RULES, rules.__path__[0]):
        for parent, folders, files in os.walk(top):
            folders[:] = [each for each in folders if each != "__pycache__"]
            prefix = package + parent[len(top) :].replace("/", ".")
            paths |= {f"{prefix}.{x[:-3]}": f"{parent}/{x}" for x in files if x.endswith(".py")}
    sources = {}
    for name, path in paths.items():
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            sources[name.removesuffix(".__init__")] = file.read()
    return sources


_SOURCES = _read_sources()
"""As they were when this process imported the code that calls the kernels."""
MODULES = {
    name.split(".")[-1]: name for name in _SOURCES if name.split(".")[-2] in ("kernels", "routines")
}
"""The modules that have machine code, by their short names."""


def folder() -> Path:
    return Path(os.environ.get("MANYLANE_CACHE") or platformdirs.user_cache_dir("manylane"))


def entry_name(module: str, request: str) -> str:
    """`request` is the whole question put to the compiler about a kernel in `module`."""
    digest = hashlib.sha256(_sources_digest(module) + f"{request} {_HOST}".encode())
    return f"{module}-{digest.hexdigest()[:32]}"


def level_for(target: Target, module: str) -> Target:
    """Levels of one width share the kernels that can use nothing which they differ in."""
    return target if _BEYOND_BASIC & _imported_by(module) else target.basic()


def check_unchanged(module: str) -> None:
    """The compiler reads today's files, whose kernels may not fit the code that is running."""
    today = _read_sources()
    for name in _imported_by(module):
        if today.get(name) != _SOURCES[name]:
            raise ManylaneError(f"{name} has changed since this process started: restart it")


def read(name: str) -> bytes | None:
    with contextlib.suppress(OSError):
        if body := _checked(name, (SHIPPED / name).read_bytes()):
            return body
    if file := _entries(folder()).open(name):
        with file, contextlib.suppress(OSError):
            return _checked(name, file.read())
    return None


def write(name: str, body: bytes) -> None:
    _entries(folder()).write(name, [sealed(name, body)])


def sealed(name: str, body: bytes) -> bytes:
    """What an entry's file holds."""
    return _checksum(name, body) + body


def _checked(name: str, entry: bytes) -> bytes | None:
    checksum, body = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return body if checksum == _checksum(name, body) else None


@functools.cache
def _entries(path: Path) -> CacheFolder:
    """It is kept, since it knows when it last pruned."""
    return CacheFolder(path, "kernel", MAX_KERNEL_CACHE_BYTES)


def _checksum(name: str, body: bytes) -> bytes:
    return hashlib.sha256(name.encode() + body).digest()


@functools.cache
def _sources_digest(module: str) -> bytes:
    sources = [_SOURCES[name] for name in sorted(_imported_by(module))]
    return hashlib.sha256(b"\0".join(sources)).digest()


@functools.cache
def _imported_by(module: str) -> set[str]:
    found, pending = set[str](), [MODULES[module], f"{__package__}.codegen", *_SHARED]
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += map(bytes.decode, _IMPORT.findall(_SOURCES[name]))
    return found
