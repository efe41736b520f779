"""Reading a model's files, and no others."""

from __future__ import annotations

import os
import posixpath
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import TypeAlias

import numpy as np
from blake3 import blake3

from manylane.checkpoints import checkpoint, spend
from manylane.errors import ModelError

File: TypeAlias = Path | bytes

_CHUNK_BYTES = 1 << 20
_HUB_REPOSITORY = re.compile("(models|datasets|spaces|kernels)--.+")
_SHARED_STORE_MARKER = ".huggingface-shared-blobs"
_MAX_LINKS = 40


def read_file(file: File) -> bytes:
    if isinstance(file, bytes):
        return file
    with _opened(file) as stream:
        spend(os.fstat(stream.fileno()).st_size)
        return stream.read()


def digest(file: File) -> bytes:
    """A hash without known collisions, or one tenant could plant a model in another's place."""
    if isinstance(file, bytes):
        return blake3(file).digest()
    hasher, chunk = blake3(), np.empty(_CHUNK_BYTES, np.uint8).data
    with _opened(file) as stream:  # not mapped: a file cut short meanwhile would end the process
        while count := stream.readinto(chunk):
            checkpoint()
            hasher.update(chunk[:count])
    return hasher.digest()


@contextmanager
def _opened(path: Path) -> Iterator[BufferedReader]:
    try:
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            raise ModelError(f"{str(path)!r} is a directory: name the model file inside it")
        if not stat.S_ISREG(mode):  # reading a pipe or a device may never end
            raise ModelError(f"{str(path)!r} is not a regular file")
        with path.open("rb") as stream:
            yield stream
    except FileNotFoundError:
        raise ModelError(f"{str(path)!r} does not exist") from None
    except (OSError, ValueError, MemoryError) as error:
        raise ModelError(f"{str(path)!r} cannot be read: {error!r}") from error


def relative_location(location: str) -> str:
    """The place of an external-data file below the model's folder, without detours.

    A backslash may be Windows' separator or part of a name. Neither reading may lead outside.
    """
    literal = posixpath.normpath(location)
    windows = posixpath.normpath(location.replace("\\", "/"))
    if windows.partition("/")[0] in ("", ".", "..") or "\0" in location:
        raise ModelError(f"{location!r} is outside the model's folder")
    return literal if literal.replace("\\", "/") == windows else windows


def find_beside(model: Path, location: str) -> Path:
    """An external-data file. Links may lead where `is_within` allows, or beside the model's own."""
    name = relative_location(location)
    if not os.path.lexists(path := model.parent / name):
        path = model.parent / name.replace("\\", "/")
    folders = [model.parent, *([home.parent] if (home := _home(model)) else [])]
    if not any(is_within(folder, path) for folder in folders):
        raise ModelError(f"{location!r} is a link that leads outside the model's folder")
    return _real(path)


def is_within(folder: Path, path: Path) -> bool:
    """Whether `path` leads into `folder` or, from a hub cache's snapshot, to its repo's blobs."""
    folder, home = _real(folder), _home(path)
    blobs = [
        each.parent / "blobs"
        for each in (folder, *folder.parents)
        if each.name == "snapshots" and _HUB_REPOSITORY.fullmatch(each.parent.name)
    ]
    return home is not None and (home.is_relative_to(folder) or home.parent in blobs)


def _home(path: Path) -> Path | None:
    """Where a file's links lead, short of a hub cache's shared store.

    That store mixes the files of all repositories, so a file in it belongs only to one whose
    `blobs` has a link to it. It has no home if it is reached in another way.
    """
    real = _real(path)
    store = real.parent.parent
    if not os.path.lexists(store / _SHARED_STORE_MARKER):
        return real
    for _ in range(_MAX_LINKS):
        path = _real(path.parent) / path.name
        if not os.path.islink(path):  # noqa: PTH114 (Path.is_symlink raises on a long name)
            break
        if path.parent == store.parent / path.parent.parent.name / "blobs":
            return path
        path = path.parent / path.readlink()
    return None


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a loop of links
