"""A model's inputs and outputs, and the checks that bind a caller's values to them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from manylane.errors import InputError
from manylane.graph import Array, TensorInfo, Value
from manylane.runtime.conversion import check_array, convert, obstacle

_OVERLAP_EFFORT = 10_000
_STR = frozenset([str])


class _Input:
    __slots__ = ("dtype", "holds_strings", "info", "name", "passed_shape")

    def __init__(self, info: TensorInfo) -> None:
        self.info = info
        self.name = info.name
        self.dtype, self.holds_strings = info.dtype, info.dtype.hasobject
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
        self.has_strings = any(info.dtype.hasobject for info in inputs)
        self._inputs = tuple(map(_Input, inputs))
        self._names = {info.name for info in inputs}
        self._aliases = aliases

    def bind(self, given: Any, in_place: bool) -> list[Value]:
        """The values in the model's order. Arrays are still the caller's, in any layout."""
        if type(given) is not dict or given.keys() != self._names:
            given = self._by_name(given)
        values = []
        for port in self._inputs:
            value = given[port.name]
            if (
                in_place
                or type(value) is not np.ndarray
                or (value.dtype is not port.dtype and value.dtype != port.dtype)
                or value.shape != port.passed_shape
                or (port.holds_strings and not _STR.issuperset(map(type, value.ravel().tolist())))
            ):
                value = convert(port.info, value, in_place=in_place)
                if port.info.kind == "tensor":
                    port.passed_shape = value.shape
            values.append(value)
        return values

    def bind_out(self, out: Any, inputs: Any, in_place: bool) -> dict[int, Array]:
        """The caller's arrays, by output position."""
        if not isinstance(out, Mapping):
            if len(self.outputs) != 1:
                raise InputError(f"out must be a dict with some of {_quote(self.positions)}")
            out = {self.outputs[0].name: out}
        arrays = {}
        for name, array in out.items():
            if name not in self.positions:
                raise InputError(
                    f"out names {name!r}, but the outputs are {_quote(self.positions)}"
                )
            _check_out(self.outputs[self.positions[name]], array, in_place)
            arrays[self.positions[name]] = array
        _check_apart(out, self._by_name(inputs))
        return arrays

    def label_conflict(self, values: Sequence[Value]) -> str | None:
        """Says which inputs disagree about a named dimension, if any do.

        That is no error by itself, since real files reuse labels loosely. It often explains one.
        """
        seen: dict[str, tuple[str, int]] = {}
        for info, value in zip(self.inputs, values, strict=False):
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


def _check_out(info: TensorInfo, array: object, in_place: bool) -> None:
    if info.kind != "tensor":
        raise InputError(f"out names {info.name!r}, which is a {info.kind} and not a tensor")
    if not isinstance(array, np.ndarray):
        raise InputError(f"out {info.name!r}: expected a NumPy array, got {type(array).__name__}")
    if not array.flags.writeable:
        raise InputError(f"out {info.name!r} is read-only")
    check_array(info, array, "out")
    if in_place and (reason := obstacle(array)):
        raise InputError(
            f"out {info.name!r} {reason}, "
            "so output_source=MemorySource.IMPORT cannot use it in place"
        )


def _check_apart(out: Mapping[str, Array], inputs: Mapping[str, object]) -> None:
    """A sweep over addresses, so that only arrays whose extents meet are compared."""
    arrays = [(f"input {name!r}", each) for name, x in inputs.items() for each in _arrays_in(x)]
    first_out = len(arrays)
    arrays += [(f"out {name!r}", array) for name, array in out.items()]
    open_inputs, open_outs = list[tuple[int, int]](), list[tuple[int, int]]()
    for (start, end), index in sorted((byte_bounds(x), i) for i, (_, x) in enumerate(arrays)):
        for rivals in [open_outs, open_inputs] if index >= first_out else [open_outs]:
            rivals[:] = [each for each in rivals if each[0] > start]
            for _, rival in rivals:
                earlier, later = arrays[min(index, rival)], arrays[max(index, rival)]
                if _overlaps(earlier[1], later[1]):
                    raise InputError(f"{later[0]} overlaps {earlier[0]}")
        (open_outs if index >= first_out else open_inputs).append((end, index))


def _arrays_in(value: object) -> list[Array]:
    if isinstance(value, list | tuple):
        return [each for each in value if isinstance(each, np.ndarray)]
    is_array = hasattr(value, "__array__") or isinstance(value, memoryview)
    return [np.asarray(value)] if is_array else []


def _overlaps(array: Array, other: Array) -> bool:
    try:
        return np.shares_memory(array, other, _OVERLAP_EFFORT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _quote(names: Any) -> str:
    return ", ".join(map(repr, names)) or "nothing"
