"""Reading a model's files, and no others."""

from __future__ import annotations

import os
import stat
from pathlib import Path, PurePosixPath, PureWindowsPath

from manylane.errors import ModelError


def read_file(path: Path) -> bytes:
    try:
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            raise ModelError(f"{str(path)!r} is a directory: name the model file inside it")
        if not stat.S_ISREG(mode):  # reading a pipe or a device may never end
            raise ModelError(f"{str(path)!r} is not a regular file")
        return path.read_bytes()
    except FileNotFoundError:
        raise ModelError(f"{str(path)!r} does not exist") from None
    except (OSError, ValueError, MemoryError) as error:
        raise ModelError(f"{str(path)!r} cannot be read: {error!r}") from error


def relative_location(location: str) -> PurePosixPath:
    """The place of an external-data file, written on any system, below the model's folder."""
    path = PureWindowsPath(location)
    if path.anchor or ".." in path.parts or not path.parts or "\0" in location:
        raise ModelError(f"{location!r} is outside the model's folder")
    return PurePosixPath(*path.parts)


def read_beside(model: Path, location: str) -> bytes:
    """An external-data file. Links may lead to the model's folder or to where its own link leads.

    The second is how a hub cache is laid out: each file is a link into one folder of blobs.
    """
    target = _real(model.parent / relative_location(location))
    if not any(map(target.is_relative_to, (_real(model.parent), _real(model).parent))):
        raise ModelError(f"{location!r} is a link that leads outside the model's folder")
    return read_file(target)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a loop of links
