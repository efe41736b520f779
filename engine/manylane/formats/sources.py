"""Getting hold of a model's bytes."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from manylane.errors import ModelError, UsageError
from manylane.formats import hub
from manylane.formats.files import read_beside, read_file
from manylane.formats.onnx.wire import may_have_external_data
from manylane.graph import Graph

if TYPE_CHECKING:
    from onnx import ModelProto

Source: TypeAlias = (
    "str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto | Graph | Fetched"
)


@dataclass(frozen=True, eq=False)
class Fetched:
    """A model in hand. Its digest is of the very bytes that `read_model` will read.

    origin: what messages call it.
    read_external: gives the bytes of a file that the model names, if the model has a folder.
    """

    content: bytes | Graph = field(repr=False)
    origin: str = "the model"
    read_external: Callable[[str], bytes] | None = None

    @property
    def is_tflite(self) -> bool:
        return isinstance(self.content, bytes) and self.content[4:8] == b"TFL3"

    @cached_property
    def digest(self) -> bytes | None:
        """Equal for equal models. None for a graph, and for a model that needs other files."""
        if isinstance(self.content, Graph):
            return None
        if self.read_external and not self.is_tflite and may_have_external_data(self.content):
            return None
        return hashlib.sha256(self.content).digest()


def fetch(source: Source) -> Fetched:
    """Reads or downloads a model into private memory, without parsing it."""
    if isinstance(source, Fetched):
        return source
    if isinstance(source, Graph):
        return Fetched(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return Fetched(bytes(source))
    if isinstance(source, str) and source.startswith(hub.SCHEME):
        content, download_beside = hub.download(source)
        return Fetched(content, source, download_beside)
    if isinstance(source, str | os.PathLike):
        path = Path(os.fsdecode(source)).absolute()
        origin = (
            os.fsdecode(source).encode(errors="backslashreplace").decode()
        )  # a message must be text
        return Fetched(read_file(path), origin, partial(read_beside, path))
    # Whoever holds a ModelProto has imported onnx already.
    if isinstance(source, getattr(sys.modules.get("onnx"), "ModelProto", ())):
        return Fetched(_serialize(source))
    raise UsageError(
        "a model is a path, bytes, an hf:// address, an onnx.ModelProto or a Graph, "
        f"and not {type(source).__name__}"
    )


def fingerprint(source: Source) -> bytes | None:
    """A digest of a self-contained model. To read it too, `fetch` it first: files can change."""
    return fetch(source).digest


def _serialize(model: ModelProto) -> bytes:
    from google.protobuf.message import EncodeError

    try:
        return model.SerializeToString()
    except EncodeError as error:
        advice = "past 2 GB, save it with external data and load the file"
        raise ModelError(f"the ModelProto cannot be serialized ({advice})") from error
