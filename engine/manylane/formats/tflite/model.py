"""The parts of a TFLite file: subgraphs, operators, signatures and metadata."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from manylane.errors import ModelError, UnsupportedError
from manylane.formats.tflite.flatbuffer import Flatbuffer, Table
from manylane.formats.tflite.schema import BUILTINS, OPTIONS, SECOND_OPTIONS
from manylane.graph import Array
from manylane.limits import MAX_EMBEDDED_BYTES

Item = TypeVar("Item")

_VERSION = 3
_ZIP_TRAILER, _ZIP_TRAILER_BYTES = b"PK\x05\x06", 22


def pick(items: Sequence[Item], index: int, noun: str) -> Item:
    if not 0 <= index < len(items):
        raise ModelError(f"the file refers to {noun} {index}, and has {len(items)} of them")
    return items[index]


@dataclass(frozen=True, slots=True)
class Operation:
    """One operator of a subgraph. An input of -1 is left out."""

    kind: str
    version: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    table: Table

    @property
    def custom_options(self) -> memoryview:
        return self.table.file.span(*_inside_or_after(self.table, inside=5, offset=9))

    def options(self) -> dict[str, Any]:
        """The builtin options that the file states, by keyword. Another operator's are ignored."""
        options = {}
        for slot, layouts in ((3, OPTIONS), (11, SECOND_OPTIONS)):
            union_type = self.table.number(slot, "B")
            kinds, fields = map(str.split, layouts.get(union_type, (self.kind, "")))
            if union_type and self.kind in kinds and (table := self.table.table(slot + 1)):
                for position in table.slots:
                    if position >= len(fields):
                        raise UnsupportedError(f"option number {position}")
                    if fields[position] != "-":
                        keyword, code = fields[position].split(":")
                        options[keyword] = _option(table, position, code)
        return options


@dataclass(frozen=True, slots=True)
class Subgraph:
    name: str
    tensors: list[Table]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    operations: list[Operation]


@dataclass(frozen=True, slots=True)
class Signature:
    """An entry point: a subgraph, and the tensor that each public name stands for."""

    subgraph: int
    inputs: dict[str, int]
    outputs: dict[str, int]


class Model:
    """`given` has values for some tensors, by the position of their table."""

    def __init__(self, file: Flatbuffer) -> None:
        self._root = root = file.root()
        self.given: dict[int, Array] = {}
        if (version := root.number(0, "I")) != _VERSION:
            raise ModelError(f"the TFLite file's schema version is {version}, and not {_VERSION}")
        self._buffers = root.tables(4)
        kinds = [(_kind(code), code.number(2, "i", 1)) for code in root.tables(1)]
        self.subgraphs = [_subgraph(table, kinds) for table in root.tables(2)]
        self.signatures = {
            table.text(2): Signature(table.number(4, "I"), _names(table, 0), _names(table, 1))
            for table in root.tables(7)
        }

    def buffer(self, index: int) -> memoryview:
        return self._root.file.span(*self.place(index))

    def place(self, index: int) -> tuple[int, int]:
        """A buffer's position and size. Buffer 0 is empty by convention, and need not exist."""
        if index == 0 and not self._buffers:
            return 0, 0
        return _inside_or_after(pick(self._buffers, index, "buffer"), inside=0, offset=1)

    def metadata(self) -> dict[str, bytes]:
        """The named buffers, and the files of the zip archive that may follow the flatbuffer."""
        entries = {
            table.text(0): self.buffer(table.number(1, "I")) for table in self._root.tables(6)
        }
        _check_embedded(sum(map(len, entries.values())))
        metadata = {name: bytes(content) for name, content in entries.items()}
        data = self._root.file.data
        if data[-_ZIP_TRAILER_BYTES:][:4] == _ZIP_TRAILER:
            metadata |= _unzip(data)
        return metadata


def _kind(code: Table) -> str:
    number = max(code.number(0, "b"), code.number(3, "i"))  # the first field stops at 127
    name = BUILTINS.get(number, f"builtin number {number}")
    return f"CUSTOM:{code.text(1)}" if name == "CUSTOM" else name


def _subgraph(table: Table, kinds: list[tuple[str, int]]) -> Subgraph:
    operations = [
        Operation(*pick(kinds, row.number(0, "I"), "operator code"), row.ints(1), row.ints(2), row)
        for row in table.tables(3)
    ]
    return Subgraph(table.text(4), table.tables(0), table.ints(1), table.ints(2), operations)


def _names(signature: Table, slot: int) -> dict[str, int]:
    return {entry.text(0): entry.number(1, "I") for entry in signature.tables(slot)}


def _option(table: Table, slot: int, code: str) -> Any:
    match code:
        case "ints":
            return table.ints(slot)
        case "floats":
            return table.array(slot, "f")
        case "text":
            return table.text(slot)
    return table.number(slot, code)


def _inside_or_after(table: Table, inside: int, offset: int) -> tuple[int, int]:
    """Bytes in a vector or, as in files past 2 GB, after the flatbuffer. Offset 1 means none."""
    position = table.number(offset, "Q")
    return (position, table.number(offset + 1, "Q")) if position > 1 else table.vector(inside)


def _unzip(data: memoryview) -> dict[str, bytes]:
    import zipfile

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            _check_embedded(sum(member.file_size for member in members))
            return {each.filename: archive.open(each).read(each.file_size) for each in members}
    except ModelError:
        raise
    except Exception as error:  # zipfile passes on whatever its decompressors raise
        raise ModelError(f"the files embedded in the model are damaged: {error}") from error


def _check_embedded(size: int) -> None:
    if size > MAX_EMBEDDED_BYTES:
        raise ModelError(f"the metadata is past the limit of {MAX_EMBEDDED_BYTES:,} bytes")
