"""Compiled kernels on disk.

An entry is named by a digest of all that went into it: the kernel's source and the source it
imports, its options, the target and the compiler's version. So an upgrade or another CPU finds
no entry, never a wrong one. Entries carry a checksum, so damage cannot be mistaken for code.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import re
from pathlib import Path

import platformdirs

from manylane.cache_folder import CacheFolder
from manylane.errors import ManylaneError
from manylane.limits import MAX_KERNEL_CACHE_BYTES

_BACKEND = __name__.rsplit(".", 2)[0]
_ROOT = Path(__file__).parents[__name__.count(".")]
_SHARED = ("manylane.executable.layout", "manylane.tracing.operations")
_IMPORT = re.compile(rf"^from ({re.escape(_BACKEND)}\.[\w.]+) import", re.MULTILINE)
_CHECKSUM_BYTES = 32
_FILES = {name: _ROOT.joinpath(*name.split(".")).with_suffix(".py") for name in _SHARED} | {
    ".".join(path.relative_to(_ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in Path(__file__).parents[1].rglob("*.py")
}
_SOURCES = {name: path.read_text("utf-8") for name, path in _FILES.items()}
"""As they were when this process imported the code that calls the kernels."""
MODULES = {
    path.stem: name
    for name, path in _FILES.items()
    if name.split(".")[-2] in ("kernels", "routines")
}
"""The modules that have machine code, by their short names."""


def folder() -> Path:
    return Path(os.environ.get("MANYLANE_CACHE") or platformdirs.user_cache_dir("manylane"))


def entry_name(module: str, request: str) -> str:
    """`request` is the whole question put to the compiler about a kernel in `module`."""
    return f"{module}-{hashlib.sha256(_sources_digest(module) + request.encode()).hexdigest()[:32]}"


def check_unchanged(module: str) -> None:
    """The compiler reads today's files, whose kernels may not fit the code that is running."""
    for name in _imported_by(module):
        path = _FILES[name]
        if not path.exists() or path.read_text("utf-8") != _SOURCES[name]:
            raise ManylaneError(f"{path} has changed since this process started: restart it")


def read(name: str) -> bytes | None:
    if file := _entries().open(name):
        with file, contextlib.suppress(OSError):
            checksum, body = file.read(_CHECKSUM_BYTES), file.read()
            return body if checksum == _checksum(name, body) else None
    return None


def write(name: str, body: bytes) -> None:
    _entries().write(name, [_checksum(name, body), body])


def _entries() -> CacheFolder:
    return CacheFolder(folder(), "kernel", MAX_KERNEL_CACHE_BYTES)


def _checksum(name: str, body: bytes) -> bytes:
    return hashlib.sha256(name.encode() + body).digest()


@functools.cache
def _sources_digest(module: str) -> bytes:
    sources = sorted((name, _SOURCES[name]) for name in _imported_by(module))
    return hashlib.sha256(repr((sources, _versions())).encode()).digest()


def _imported_by(module: str) -> set[str]:
    found, pending = set[str](), [MODULES[module], f"{__package__}.compiler", *_SHARED]
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += _IMPORT.findall(_SOURCES[name])
    return found


@functools.cache
def _versions() -> list[str]:
    return [importlib.metadata.version(package) for package in ("numba", "llvmlite")]
