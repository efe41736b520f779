"""A model's inputs and outputs, and the checks that bind a caller's values to them."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from manylane.errors import InputError
from manylane.graph import Array, TensorInfo, Value
from manylane.runtime.conversion import check_array, convert, obstacle

_SHARED_COPY_BYTES = 16 << 10
_OVERLAP_EFFORT = 10_000


class _Input:
    __slots__ = ("dtype", "info", "name", "passed_shape")

    def __init__(self, info: TensorInfo) -> None:
        self.info = info
        self.name = info.name
        self.dtype = info.dtype
        self.passed_shape: tuple[int, ...] | None = None
        """The last shape that passed the full check, which a plain array need not repeat."""


class Ports:
    def __init__(
        self,
        inputs: Sequence[TensorInfo],
        outputs: Sequence[TensorInfo],
        aliases: Mapping[str, str],
    ) -> None:
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        self.positions = {info.name: index for index, info in enumerate(outputs)}
        self.shape_changes = 0
        """Stays the same for as long as the shapes that are bound do."""
        self._inputs = tuple(map(_Input, inputs))
        self._names = {info.name for info in inputs}
        self._aliases = aliases
        self._copies: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()

    def bind(self, given: Any, in_place: bool, detach: bool) -> list[Value]:
        """The values in the model's order. With `detach`, they share no memory with `given`."""
        if type(given) is not dict or given.keys() != self._names:
            given = self._by_name(given)
        values = []
        for port in self._inputs:
            value = given[port.name]
            if not (
                type(value) is np.ndarray
                and value.dtype is port.dtype
                and value.shape == port.passed_shape
                and (flags := value.flags).c_contiguous
                and flags.aligned
            ):
                value = convert(port.info, value, in_place=in_place)
                if port.info.kind != "tensor" or port.dtype.hasobject:
                    self.shape_changes += 1
                elif port.passed_shape != value.shape:
                    port.passed_shape = value.shape
                    self.shape_changes += 1
            values.append(self._detach(value) if detach else value)
        return values

    def bind_out(
        self, out: Any, inputs: Any, in_place: bool
    ) -> tuple[dict[int, Array], dict[int, Array]]:
        """By output position: the caller's arrays, and those that the run is to write."""
        if not isinstance(out, Mapping):
            if len(self.outputs) != 1:
                raise InputError(f"out must be a dict with some of {_quote(self.positions)}")
            out = {self.outputs[0].name: out}
        others = {f"input {name!r}": value for name, value in self._by_name(inputs).items()}
        theirs, targets = {}, {}
        for name, array in out.items():
            if name not in self.positions:
                raise InputError(
                    f"out names {name!r}, but the outputs are {_quote(self.positions)}"
                )
            position = self.positions[name]
            targets[position] = _target(self.outputs[position], array, in_place)
            theirs[position] = array
            for label, other in others.items():
                if _overlaps(array, other):
                    raise InputError(f"out {name!r} overlaps {label}")
            others[f"out {name!r}"] = array
        return theirs, targets

    def label_conflict(self, values: Sequence[Value]) -> str | None:
        """Says which inputs disagree about a named dimension, if any do.

        That is no error by itself, since real files reuse labels loosely. It often explains one.
        """
        seen: dict[str, tuple[str, int]] = {}
        for info, value in zip(self.inputs, values, strict=True):
            for dim, size in zip(info.shape or (), getattr(value, "shape", ()), strict=False):
                if isinstance(dim, str):
                    name, first = seen.setdefault(dim, (info.name, size))
                    if first != size:
                        return f"{dim!r} is {first} in input {name!r} but {size} in {info.name!r}"
        return None

    def _by_name(self, given: Any) -> dict[str, Any]:
        if type(given) is np.ndarray or not isinstance(given, Mapping):
            if len(self.inputs) != 1:
                expected = f"a dict with the keys {self._listing()}"
                raise InputError(f"inputs: expected {expected}, got {type(given).__name__}")
            return {self.inputs[0].name: given}
        named, unknown = {}, []
        for key, value in given.items():
            name = key if key in self._names else self._aliases.get(key)
            if name is None:
                unknown.append(key)
            elif name in named:
                raise InputError(f"input {name!r} was given twice, under two of its names")
            else:
                named[name] = value
        named = {info.name: None for info in self.inputs if "optional" in info.kind} | named
        missing = [info.name for info in self.inputs if info.name not in named]
        if unknown or missing:
            faults = [f"unknown input {_quote(unknown)}"] if unknown else []
            faults += [f"missing input {_quote(missing)}"] if missing else []
            raise InputError(f"{' and '.join(faults)}: the network takes {self._listing()}")
        return named

    def _listing(self) -> str:
        return _quote([info.name for info in self.inputs])

    def _detach(self, value: Value) -> Value:
        if type(value) is not np.ndarray:
            return [each.copy() for each in value] if isinstance(value, list) else value
        if value.dtype.hasobject:
            return value.copy()
        if value.nbytes < _SHARED_COPY_BYTES:
            # Unlike `copy`, this keeps the GIL, which the event loop might wait long to get back.
            return np.ndarray(value.shape, value.dtype, value.tobytes())
        # Ten thousand waiting requests for one array must not be ten thousand copies of it.
        copy = self._copies.get(id(value))
        if (
            copy is None
            or copy.shape != value.shape
            or copy.dtype != value.dtype
            or not copy.base.startswith(value.view(np.uint8))  # type: ignore[union-attr]
        ):
            copy = self._copies[id(value)] = np.ndarray(value.shape, value.dtype, value.tobytes())
        return copy


def _target(info: TensorInfo, array: object, in_place: bool) -> Array:
    if info.kind != "tensor":
        raise InputError(f"out names {info.name!r}, which is a {info.kind} and not a tensor")
    if not isinstance(array, np.ndarray):
        raise InputError(f"out {info.name!r}: expected a NumPy array, got {type(array).__name__}")
    if not array.flags.writeable:
        raise InputError(f"out {info.name!r} is read-only")
    check_array(info, array, "out")
    if (reason := obstacle(array)) is None:
        return np.asarray(array)
    if in_place:
        raise InputError(
            f"out {info.name!r} {reason}, "
            "so output_source=MemorySource.IMPORT cannot use it in place"
        )
    return np.empty(array.shape, info.dtype)


def _overlaps(array: Array, other: object) -> bool:
    if isinstance(other, list | tuple):
        return any(_overlaps(array, each) for each in other if isinstance(each, np.ndarray))
    if not hasattr(other, "__array__") and not isinstance(other, memoryview):
        return False
    try:
        return np.shares_memory(array, other, _OVERLAP_EFFORT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _quote(names: Any) -> str:
    return ", ".join(map(repr, names)) or "nothing"
