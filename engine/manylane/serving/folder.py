"""Finds the models in a folder.

A client's name for a model is only ever compared with the folder's listing, and never joined to a
path, so no name can reach outside the folder.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from manylane.sources.files import is_within

_EXTENSIONS = (".onnx", ".tflite")
_COMPANIONS = (".data", ".onnx_data")
"""Of the files in which large ONNX models keep their weights."""
_NUMBER = re.compile("0|[1-9][0-9]*")
_TOKENIZER = "tokenizer.json"


class Source(NamedTuple):
    """One version's model, and the folder of its tokenizer if it has one."""

    file: Path
    text: Path | None = None


class Listing:
    """`folder` is a real path. Given `near`, it may leave out models of other names."""

    def __init__(self, folder: Path, near: str = "") -> None:
        self._folder = folder
        self.ignored: dict[str, str] = {}
        """Why each thing that is there, and is not hidden, is not served."""
        prefix, found = near.partition(".")[0], []
        for path in _list(folder):
            if not (name := _as_text(path.name)).startswith(prefix):
                continue
            if self._is_model(path):
                found.append((name.removesuffix(path.suffix), name, {"1": Source(path)}))
            elif versions := self._find_versions(path):
                found.append((name, name, versions))
        # Files that would have the same name keep their extensions.
        uses = Counter(name for name, _, _ in found)
        self.models = {name if uses[name] == 1 else entry: x for name, entry, x in found}
        """The source of each version of each model, oldest version first."""

    def _find_versions(self, model: Path) -> dict[str, Source]:
        entries = _list(model)
        numbered = [each for each in entries if _NUMBER.fullmatch(each.name)]
        sources = {x.name: self._find(x) for x in sorted(numbered, key=lambda x: int(x.name))}
        if not numbered and model / _TOKENIZER in entries:
            sources, entries = {"1": self._find(model)}, []
        elif not os.path.isdir(model):  # noqa: PTH112 (Path.is_dir may raise)
            if model.suffix.lower() not in _COMPANIONS:
                self._ignore(model, "it is not an .onnx or a .tflite file that can be read")
        elif not numbered:
            self._ignore(model, f"it has neither a version's folder, such as 1, nor {_TOKENIZER}")
        for path in set(entries).difference(numbered) if numbered else ():
            self._ignore(path, "only folders named by a version's number are read here")
        return {number: source for number, source in sources.items() if source}

    def _find(self, version: Path) -> Source | None:
        entries = _list(version)
        text = version if version / _TOKENIZER in entries else None
        files = [*filter(self._is_model, entries)]
        if text and not files:
            files = [*filter(self._is_model, _list(version / "onnx"))]
        chosen = [file for file in files if len(files) == 1 or file.stem.lower() == "model"]
        if not chosen:
            why = (
                "several models, and none named model.onnx" if files else "no model that is served"
            )
            self._ignore(version, f"it has {why}")
        return Source(chosen[0], text) if chosen else None

    def _is_model(self, path: Path) -> bool:
        if path.suffix.lower() not in _EXTENSIONS:
            return False
        if not is_within(self._folder, path):
            self._ignore(path, "it is a link that leads out of the folder")
            return False
        return os.path.isfile(path)  # noqa: PTH113

    def _ignore(self, path: Path, reason: str) -> None:
        self.ignored.setdefault(_as_text(str(path.relative_to(self._folder))), reason)


def _as_text(name: str) -> str:
    """A name must be text, in an address and in JSON."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _list(folder: Path) -> list[Path]:
    """Leaves out hidden entries, such as those of editors, of macOS and of copies under way."""
    try:
        entries = os.listdir(folder)  # noqa: PTH208
    except OSError:  # It is a file, has just been removed, or is not ours to read.
        return []
    return [folder / each for each in sorted(entries) if not each.startswith(".")]
