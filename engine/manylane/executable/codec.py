"""Records and the values in them as JSON, with the bytes of arrays set aside.

Whatever JSON lacks is an object of one key, which names its kind. Decoding calls nothing but the
constructors that are listed here.
"""

from __future__ import annotations

import dataclasses
import importlib
import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from manylane.executable import records
from manylane.executable.layout import ALIGNMENT
from manylane.graph import Array, DType, LayerInfo, Quantization, TensorInfo, dims

_CLASSES = [*vars(records).values(), *vars(dims).values(), LayerInfo, Quantization, TensorInfo]
_RECORDS = {x.__name__: x for x in _CLASSES if isinstance(x, type) and dataclasses.is_dataclass(x)}
_COLLECTIONS = {each.__name__: each for each in (tuple, set, frozenset)}


class Unencodable(Exception):
    """A value is not plain data."""


def encode(value: object) -> tuple[bytes, list[memoryview]]:
    """The JSON, and the pieces of the data that it points into."""
    encoder = _Encoder()
    return json.dumps(encoder.plain(value), separators=(",", ":")).encode(), encoder.pieces


def decode(text: bytes, data: Array) -> Any:
    """Arrays of numbers are views of `data`."""
    makers: dict[str, Callable[..., Any]] = {
        **_RECORDS,
        **{name: lambda *items, kind=kind: kind(items) for name, kind in _COLLECTIONS.items()},
        "dict": lambda keys, values: dict(zip(keys, values, strict=True)),
        "dtype": _dtype,
        "array": lambda dtype, offset, *shape: np.ndarray(shape, dtype, data, offset),
        "objects": lambda items, *shape: np.fromiter(items, object).reshape(shape),
        "scalar": lambda array: array[()],
        "float": float,
        "bytes": np.ndarray.tobytes,
        "Expr": dims.Expr,
    }

    def make(tagged: dict[str, list[Any]]) -> Any:
        kind, arguments = tagged.popitem()
        return makers[kind](*arguments)

    return json.loads(text, object_hook=make)


class _Encoder:
    def __init__(self) -> None:
        self.pieces: list[memoryview] = []
        self._end = 0
        self._offsets: dict[tuple[int, int], int] = {}

    def plain(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if kind is list:
            return [*map(self.plain, value)]
        name, *arguments = self._take_apart(value)
        return {name: self.plain(arguments)}

    def _take_apart(self, value: Any) -> tuple[Any, ...]:
        name = type(value).__name__
        match value:
            case np.ndarray() if value.dtype.hasobject:
                return "objects", [*value.flat], *value.shape
            case np.ndarray():
                return "array", value.dtype, self._place(value), *value.shape
            case np.generic():
                return "scalar", np.asarray(value)
            case np.dtype() if value.names is None:
                return "dtype", value.name if value.isbuiltin == 2 else value.str
            case float():
                return "float", np.float64(value)  # JSON has no NaN, and text would lose its sign
            case bytes():
                return "bytes", np.frombuffer(value, np.uint8)
            case dict():
                return "dict", [*value], [*value.values()]
            case dims.Expr():
                return "Expr", value.terms
            case _ if type(value) is _COLLECTIONS.get(name):
                return name, *value
            case _ if type(value) is _RECORDS.get(name):
                return name, *(getattr(value, each.name) for each in dataclasses.fields(value))
        raise Unencodable(name)

    def _place(self, array: Array) -> int:
        """Arrays of the same memory get one place. `pieces` keeps that memory from being reused."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        memory = data.ctypes.data, data.nbytes
        if memory not in self._offsets:
            padding = -data.nbytes % ALIGNMENT
            self.pieces += data.data, memoryview(bytes(padding))
            self._offsets[memory] = self._end
            self._end += data.nbytes + padding
        return self._offsets[memory]


def _dtype(name: str) -> DType:
    if name[0].isalpha():  # NumPy's own begin with their byte order
        return np.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    return np.dtype(name)
