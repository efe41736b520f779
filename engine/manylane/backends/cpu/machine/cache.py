"""Compiled kernels on disk.

An entry is named by a digest of all that went into it: the kernel's source and the source it
imports, its options, the target and the compiler's version. So an upgrade or another CPU finds
no entry, never a wrong one. Entries are renamed into place and carry a checksum, so neither a
second writer nor damage can be mistaken for code. Where the folder cannot be written, or where
other users could write it, kernels are compiled in every process.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import re
import stat
import tempfile
from pathlib import Path

import platformdirs

_PACKAGE = Path(__file__).parents[1]
_IMPORT = re.compile(r"^from manylane\.backends\.cpu\.([\w.]+) import", re.MULTILINE)
_CHECKSUM_BYTES = 32


def folder() -> Path:
    return Path(os.environ.get("MANYLANE_CACHE") or platformdirs.user_cache_dir("manylane"))


def entry_name(module: str, request: str) -> str:
    """`request` is the whole question put to the compiler about a kernel in `module`."""
    return f"{module}-{hashlib.sha256(_sources_digest(module) + request.encode()).hexdigest()[:32]}"


def read(name: str) -> bytes | None:
    try:
        content = (folder() / name).read_bytes() if _is_trusted(folder()) else b""
    except OSError:
        return None
    checksum, body = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return body if checksum == _checksum(name, body) else None


def write(name: str, body: bytes) -> None:
    with contextlib.suppress(OSError):
        folder().mkdir(mode=0o755, parents=True, exist_ok=True)
        if _is_trusted(folder()):
            with tempfile.NamedTemporaryFile(dir=folder(), prefix=".", delete=False) as file:
                file.write(_checksum(name, body) + body)
            Path(file.name).chmod(0o644)  # an image may be warmed by one user and run by another
            Path(file.name).replace(folder() / name)


def _is_trusted(path: Path) -> bool:
    status = path.stat()
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & stat.S_IWOTH


def _checksum(name: str, body: bytes) -> bytes:
    return hashlib.sha256(name.encode() + body).digest()


@functools.cache
def _sources_digest(module: str) -> bytes:
    sources: dict[str, str] = {}
    pending = [f"kernels.{module}", "machine.compiler"]
    while pending:
        if (name := pending.pop()) not in sources:
            sources[name] = _source(name)
            pending += _IMPORT.findall(sources[name])
    return hashlib.sha256(repr((sorted(sources.items()), _versions())).encode()).digest()


@functools.cache
def _source(module: str) -> str:
    path = _PACKAGE.joinpath(*module.split("."))
    return (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text("utf-8")


@functools.cache
def _versions() -> list[str]:
    return [importlib.metadata.version(package) for package in ("numba", "llvmlite")]
