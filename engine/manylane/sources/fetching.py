"""Getting hold of a model's bytes."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from manylane.errors import ModelError, UsageError
from manylane.graph import Graph
from manylane.sources import hub
from manylane.sources.files import File, find_beside, read_file

if TYPE_CHECKING:
    from onnx import ModelProto

Source: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto | Graph"


class Located(NamedTuple):
    """A model that is on this machine, and may not have been read. See `Fetched`."""

    content: File | Graph
    origin: str = "the model"
    beside: Callable[[str], File] | None = None


@dataclass(frozen=True, eq=False)
class Fetched:
    """A model in hand.

    origin: what messages call it.
    read_external: gives the bytes of a file that the model names, if the model has a folder.
    """

    content: bytes | Graph = field(repr=False)
    origin: str = "the model"
    read_external: Callable[[str], bytes] | None = None

    @property
    def is_tflite(self) -> bool:
        return isinstance(self.content, bytes) and self.content[4:8] == b"TFL3"


def fetch(source: Source | Located | Fetched) -> Fetched:
    """Reads or downloads a model into private memory, without parsing it."""
    if isinstance(source, Fetched):
        return source
    content, origin, beside = source if isinstance(source, Located) else locate(source)
    content = content if isinstance(content, Graph) else read_file(content)
    return Fetched(content, origin, (lambda name: read_file(beside(name))) if beside else None)


def locate(source: Source) -> Located:
    """Downloads a model if need be."""
    if isinstance(source, Graph):
        return Located(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return Located(bytes(source))
    if isinstance(source, str) and source.startswith(hub.SCHEME):
        file, download_beside = hub.download(source)
        return Located(file, source, download_beside)
    if isinstance(source, str | os.PathLike):
        path = Path(name := os.fsdecode(source)).absolute()
        origin = name.encode(errors="backslashreplace").decode()  # a message must be text
        return Located(path, origin, partial(find_beside, path))
    # Whoever holds a ModelProto has imported onnx already.
    if isinstance(source, getattr(sys.modules.get("onnx"), "ModelProto", ())):
        return Located(_serialize(source))
    raise UsageError(
        "a model is a path, bytes, an hf:// address, an onnx.ModelProto or a Graph, "
        f"and not {type(source).__name__}"
    )


def _serialize(model: ModelProto) -> bytes:
    from google.protobuf.message import EncodeError

    try:
        return model.SerializeToString()
    except EncodeError as error:
        advice = "past 2 GB, save it with external data and load the file"
        raise ModelError(f"the ModelProto cannot be serialized ({advice})") from error
