"""Finds the models in a folder.

A client's name for a model is only ever compared with the folder's listing, and never joined to a
path, so no name can reach outside the folder.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from pathlib import Path

from manylane.sources.files import is_within

_EXTENSIONS = (".onnx", ".tflite")


def find_models(folder: Path, near: str = "") -> dict[str, dict[str, Path]]:
    """The file of each version of each model, oldest version first. `folder` is a real path.

    Given `near`, it may leave out models of other names.
    """
    prefix, found = near.partition(".")[0], []
    for entry in _list(folder):
        # A name must be text, in an address and in JSON.
        name = os.fsencode(entry).decode(errors="backslashreplace")
        if name.startswith(prefix):
            path = folder / entry
            if _is_model(folder, path):
                found.append((name.removesuffix(path.suffix), name, {"1": path}))
            elif versions := _find_versions(folder, path):
                found.append((name, name, versions))
    # Files that would have the same name keep their extensions.
    uses = Counter(name for name, _, _ in found)
    return {name if uses[name] == 1 else entry: versions for name, entry, versions in found}


def _find_versions(folder: Path, model: Path) -> dict[str, Path]:
    versions = {}
    for number in sorted(filter(re.compile("0|[1-9][0-9]*").fullmatch, _list(model)), key=int):
        files = [model / number / entry for entry in _list(model / number)]
        files = [file for file in files if _is_model(folder, file)]
        if len(files) > 1:
            files = [file for file in files if file.stem.lower() == "model"]
        if files:
            versions[number] = files[0]
    return versions


def _is_model(folder: Path, path: Path) -> bool:
    if path.suffix.lower() not in _EXTENSIONS:
        return False
    return is_within(folder, path) and os.path.isfile(path)  # noqa: PTH113


def _list(folder: Path) -> list[str]:
    """Leaves out hidden entries, such as those of editors, of macOS and of copies under way."""
    try:
        entries = os.listdir(folder)  # noqa: PTH208
    except OSError:  # It is a file, has just been removed, or is not ours to read.
        return []
    return sorted(each for each in entries if not each.startswith("."))
