"""A text model's folder, on this machine or on the hub, as its exporter left it."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any, TypeAlias, TypeVar

from manylane.errors import ModelError, UsageError
from manylane.sources import hub
from manylane.sources.files import File, read_file
from manylane.sources.mistakes import mistake

FolderSource: TypeAlias = str | os.PathLike[str]
Settings: TypeAlias = dict[str, Any]
T = TypeVar("T")

_LONGEST_CONTEXT = 1 << 32
USUAL_MODELS = ("model.onnx", "onnx/model.onnx")


class WrongKindError(ModelError):
    """The model is sound, but is not of the kind that was asked for."""


class Folder:
    """Its methods read and download, so they belong on a thread."""

    def __init__(self, source: FolderSource) -> None:
        if not isinstance(source, str | os.PathLike):
            kind = type(source).__name__
            raise UsageError(f"a text model is a folder or hf://owner/repo, and not {kind}")
        self._origin = origin = os.fsdecode(source)
        self._path: Path | None = None
        if origin.startswith(hub.SCHEME):
            self._origin = origin.rstrip("/")
            if "/" not in self._origin.removeprefix(hub.SCHEME).strip("/"):
                raise UsageError(f"{origin!r} must have the form hf://owner/repo")
        elif not os.path.isdir(origin):  # noqa: PTH112 (Path.is_dir raises on a long name)
            problem = "is not a folder" if os.path.lexists(origin) else "does not exist"
            raise ModelError(f"{origin!r} {problem}: name the folder that has tokenizer.json")
        else:
            self._path = Path(os.path.abspath(origin))  # noqa: PTH100 (".." has to go, links stay)
        self._hub_said = ""

    @classmethod
    def of(cls, source: FolderSource | Folder) -> Folder:
        return source if isinstance(source, Folder) else cls(source)

    @property
    def name(self) -> str:
        return (self._path or PurePosixPath(self._origin)).name or "network"

    def label(self, name: str) -> str:
        """What messages call one of its files."""
        return f"{name} in {self._origin!r}"

    def model(self, file: FolderSource | None, usual: Sequence[str] = USUAL_MODELS) -> FolderSource:
        """A source for `Runtime.load`: `file`, or else the first usual one that is there."""
        if file is not None and not (isinstance(file, str | os.PathLike) and os.fsdecode(file)):
            raise UsageError(f"file must be the name of a file in the folder, not {file!r}")
        names = list(dict.fromkeys(usual)) if file is None else [os.fsdecode(file)]
        for name in names:
            if self._find(name) is not None:
                return self._path / name if self._path else f"{self._origin}/{name}"
        if others := self._models():
            advice = f": name another as the file to load, such as {', '.join(others[:8])}"
        else:
            advice = "" if file else ": export the model to ONNX, or name its file with file="
        raise self.lacks(" or ".join(names) + advice)

    def data(self, name: str) -> bytes | None:
        """None if there is no such file."""
        return None if (file := self._find(name)) is None else read_file(file)

    def text(self, name: str) -> str | None:
        if (data := self.data(name)) is None:
            return None
        try:
            return data.decode(json.detect_encoding(data))  # It knows every byte order mark.
        except UnicodeError as error:
            raise ModelError(f"{self.label(name)} is not UTF-8 text: {error}") from None

    def settings(self, name: str) -> Settings:
        """A JSON file's object, which is empty if there is no such file."""
        return self.parsed(name, dict)

    def parsed(self, name: str, kind: type[T]) -> T:
        """A JSON file's list or object."""
        if (text := self.text(name)) is None:
            return kind()
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self.unreadable(name, text, error) from None
        if not isinstance(value, kind):
            raise ModelError(
                f"{self.label(name)} must hold a JSON {'list' if kind is list else 'object'}"
            )
        return value

    def length(self, name: str, settings: Settings, key: str) -> int | None:
        """A number of tokens. Exporters write a huge or a negative one where they know of none."""
        if (value := settings.get(key)) is None:
            return None
        if type(value) not in (int, float) or value % 1:
            raise ModelError(
                f"the {key} of {self.label(name)} must be a whole number, not {value!r}"
            )
        return int(value) if 0 < value < _LONGEST_CONTEXT else None

    def lacks(self, what: str) -> ModelError:
        return ModelError(f"{self._origin!r} has no {what}{self._hub_said}")

    def unreadable(self, name: str, text: str, error: BaseException) -> ModelError:
        """For a file that was meant to be JSON."""
        known = None if text.lstrip().startswith("{") else mistake(text[:512].encode())
        return ModelError(f"{self.label(name)} {known or f'cannot be read: {error}'}")

    def _models(self) -> list[str]:
        if (path := self._path) is None:
            return []
        found = [*path.glob("*.onnx"), *path.glob("onnx/*.onnx")]
        return sorted(each.relative_to(path).as_posix() for each in found)

    def _find(self, name: str) -> File | None:
        if self._path:
            return path if os.path.lexists(path := self._path / name) else None
        try:
            return hub.download(f"{self._origin}/{name}")[0]
        except ModelError as error:
            from huggingface_hub.errors import EntryNotFoundError

            # That is also the error for a file that is not in the cache while the hub is out of
            # reach, and a model that was loaded once must load then.
            if not isinstance(error.__cause__, EntryNotFoundError):
                raise
            self._hub_said = f" (the hub's client says: {error.__cause__})"
            return None
