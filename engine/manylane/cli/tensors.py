"""Inputs from files or made up, and outputs to files."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from manylane.errors import InputError, UsageError
from manylane.graph import Array, TensorInfo, Value
from manylane.limits import MAX_TENSOR_BYTES

UNNAMED = ""
"""The key of an array from a .npy file, which holds no name."""


def read_arrays(file: Path) -> dict[str, Array]:
    with file.open("rb") as stream:
        try:
            loaded = np.load(stream, allow_pickle=False)
            arrays = {UNNAMED: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except Exception as error:  # NumPy lets through whatever its zip and header parsers raise.
            message = f"{file} is not a whole .npy or .npz file of numbers or text"
            raise InputError(message) from error
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise InputError(f"{file} is a zip archive, but not an .npz file")
    return arrays


def read_inputs(options: Sequence[str]) -> dict[str, Array]:
    """Each option is FILE or NAME=FILE."""
    inputs: dict[str, Array] = {}
    for option in options:
        is_named = "=" in option and not Path(option).exists()
        name, file = option.split("=", 1) if is_named else (UNNAMED, option)
        arrays = read_arrays(Path(file))
        if name and len(arrays) != 1:
            raise UsageError(f"{file} holds {len(arrays)} arrays, so give it without {name}=")
        for key, array in arrays.items():
            if (name or key) in inputs:
                raise UsageError(f"--input {option} repeats an input; name each as NAME=FILE")
            inputs[name or key] = array
    return inputs


def write_arrays(file: Path, arrays: Mapping[str, Array]) -> None:
    # np.savez would take an output called "file" for its own argument.
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def plain_arrays(values: Mapping[str, Value]) -> dict[str, Array]:
    """Copies that .npy can hold. A sequence or a map becomes arrays called `name/key`."""
    return dict(item for name, value in values.items() for item in _flatten(name, value))


def _flatten(name: str, value: Value) -> Iterator[tuple[str, Array]]:
    if isinstance(value, list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(f"{name}/{key}", item)
    elif value is not None:
        array = np.array(value)
        if array.dtype.kind == "O":
            array = array.astype(str)
        elif array.dtype.type.__module__ != "numpy":  # bfloat16 and the like
            array = array.astype(np.float32)
        yield name, array


def refuse_unknown_names(names: Sequence[str], infos: Sequence[TensorInfo], option: str) -> None:
    known = [info.name for info in infos]
    if option == "--shape":
        known += [dim for info in infos for dim in info.shape or () if isinstance(dim, str)]
    for name in names:
        if name != UNNAMED and name not in known:
            choices = ", ".join(dict.fromkeys(known))
            raise UsageError(f"{option} names {name!r}, which is not one of: {choices}")


def complete_inputs(
    infos: Sequence[TensorInfo],
    given: Mapping[str, Array],
    shapes: Mapping[str, tuple[int, ...]],
    seed: int = 0,
) -> dict[str, Array]:
    """A value for every input: the given one, or a generated one whose dimensions fit the rest."""
    if UNNAMED in given:
        if len(infos) != 1:
            names = ", ".join(info.name for info in infos)
            raise UsageError(f"say which input a .npy file is for, as NAME=FILE; there are {names}")
        if infos[0].name in given:
            raise UsageError(f"--input gives {infos[0].name!r} twice")
        given = {infos[0].name: given[UNNAMED]}
    known = {**shapes, **{name: array.shape for name, array in given.items()}}
    random = np.random.default_rng(seed)
    sizes = _dimension_sizes(infos, known)
    return {
        info.name: given[info.name]
        if info.name in given
        else _generate(info, known.get(info.name) or _shape(info, sizes), random)
        for info in infos
    }


def _dimension_sizes(
    infos: Sequence[TensorInfo], known: Mapping[str, tuple[int, ...]]
) -> dict[object, int]:
    sizes: dict[object, int] = {}
    input_names = {info.name for info in infos}
    for info in infos:
        sizes.update(zip(info.shape or (), known.get(info.name, ()), strict=False))
    for dim in (dim for info in infos for dim in info.shape or ()):
        if isinstance(dim, str) and dim in known and dim not in input_names:
            if len(known[dim]) != 1:
                raise UsageError(f"{dim} is a dimension, so --shape takes one size for it")
            sizes[dim] = known[dim][0]
    sizes.pop(None, None)
    return sizes


def _shape(info: TensorInfo, sizes: Mapping[object, int]) -> tuple[int, ...]:
    if info.kind != "tensor":
        raise UsageError(f"input {info.name!r} is a {info.kind}, which only Python code can give")
    if info.shape is None:
        raise UsageError(f"input {info.name!r} has no shape; give one as --shape {info.name}=1,8")
    return tuple(dim if isinstance(dim, int) else sizes.get(dim, 1) for dim in info.shape)


def _generate(info: TensorInfo, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    dtype = info.dtype
    if info.shape is not None and not _fits(shape, info.shape):
        raise InputError(f"input {info.name!r}: expected {list(info.shape)}, got {list(shape)}")
    if math.prod(max(size, 1) for size in shape) * dtype.itemsize > MAX_TENSOR_BYTES:
        limit = f"{MAX_TENSOR_BYTES:,} bytes"
        raise InputError(f"input {info.name!r} of shape {list(shape)} is past the limit of {limit}")
    if dtype.kind == "O":
        return np.full(shape, "text", dtype)
    if dtype.kind in "iu" and dtype.itemsize <= 2:
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)
    if dtype.kind in "iub":
        return np.ones(shape, dtype)  # Valid as a token, a mask, an index and a length.
    return random.random(shape, np.float32).astype(dtype)


def _fits(shape: tuple[int, ...], declared: tuple[int | str | None, ...]) -> bool:
    return len(shape) == len(declared) and all(
        size == dim for size, dim in zip(shape, declared, strict=True) if isinstance(dim, int)
    )
