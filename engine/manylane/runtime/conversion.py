"""Turns what a caller gives for one input into the value that a program needs, or says why not."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from manylane.errors import InputError
from manylane.graph import Array, DType, TensorInfo, Value
from manylane.limits import MAX_TENSOR_BYTES

_PYTHON_VALUES = (list, tuple, range, int, float, complex, str)


def convert(info: TensorInfo, value: object, *, in_place: bool) -> Value:
    """It copies no array. With `in_place`, it refuses whatever would have to be copied."""
    if info.kind == "tensor":
        return _tensor(info, value, in_place)
    if info.kind == "map":
        if not isinstance(value, Mapping):
            raise _mismatch(info, "a dict", type(value).__name__)
        return dict(value)
    if info.kind.startswith("optional"):
        if value is None:
            return None
        if info.kind == "optional":
            return _tensor(info, value, in_place)
    if not isinstance(value, list | tuple):
        raise _mismatch(info, "a list of arrays", type(value).__name__)
    return [
        _tensor(replace(info, name=f"{info.name}[{index}]", shape=None), element, in_place)
        for index, element in enumerate(value)
    ]


def check_array(info: TensorInfo, array: Array, role: str = "input") -> None:
    """Checks the element type, in either byte order, and the shape."""
    if array.dtype != info.dtype and (
        array.dtype.isnative or array.dtype.newbyteorder() != info.dtype
    ):
        advice = f"; convert it with .astype({str(info.dtype)!r})" if role == "input" else ""
        raise _mismatch(
            info, f"element type {_type_name(info.dtype)}", f"{array.dtype}{advice}", role
        )
    if info.shape is not None:
        wanted = f"[{', '.join('?' if dim is None else str(dim) for dim in info.shape)}]"
        if array.ndim != len(info.shape):
            got = f"rank {array.ndim}, shape {list(array.shape)}"
            raise _mismatch(info, f"rank {len(info.shape)}, shape {wanted}", got, role)
        for dim, size in zip(info.shape, array.shape, strict=True):
            if isinstance(dim, int) and dim != size:
                raise _mismatch(info, f"shape {wanted}", f"{list(array.shape)}", role)
    if array.nbytes > MAX_TENSOR_BYTES:
        raise _mismatch(info, f"at most {MAX_TENSOR_BYTES:,} bytes", f"{array.nbytes:,}", role)


def obstacle(array: Array) -> str | None:
    """Why kernels cannot use an array where it is, if they cannot."""
    if not array.flags.c_contiguous:
        return "is not C-contiguous"
    if not array.flags.aligned:
        return "is not aligned to its elements"
    return None if array.dtype.isnative else "is not in this machine's byte order"


def _tensor(info: TensorInfo, value: object, in_place: bool) -> Array:
    if in_place and not isinstance(value, np.ndarray):
        raise _not_importable(info, f"is a {type(value).__name__}, not a NumPy array")
    if info.dtype.hasobject:
        array = _strings(info, value)
    elif isinstance(value, _PYTHON_VALUES):
        array = _numbers(info, value)
    else:
        array = _as_array(info, value)
    check_array(info, array)
    if in_place and (reason := obstacle(array)):
        raise _not_importable(info, reason)
    return array


def _as_array(info: TensorInfo, value: object, dtype: DType | None = None) -> Array:
    if hasattr(value, "mask") and np.ma.is_masked(value):
        raise _mismatch(info, "an array without masked elements", "one with them")
    try:
        array = np.asarray(value, dtype)
    except Exception as error:  # A ragged list, or whatever a foreign `__array__` raises.
        raise InputError(f"input {info.name!r} cannot be made into an array: {error}") from error
    if (
        dtype is None
        and array.dtype.hasobject
        and not isinstance(value, (np.ndarray, *_PYTHON_VALUES))
    ):
        raise _mismatch(info, f"an array of {info.dtype}", type(value).__name__)
    return array


def _numbers(info: TensorInfo, value: object) -> Array:
    """Python numbers have no element type of their own, so any that keeps their value will do."""
    found = _as_array(info, value)
    if found.size and found.dtype.kind not in "biufc" and found.dtype != info.dtype:
        what = "text" if found.dtype.kind in "US" else "other objects, or integers past 64 bits"
        raise _mismatch(info, f"numbers of type {info.dtype}", what)
    if found.dtype.kind == "c" and info.dtype.kind != "c":
        raise _mismatch(info, f"numbers of type {info.dtype}", "complex numbers")
    with np.errstate(all="ignore"):
        array = found.astype(info.dtype)
    if "float" in info.dtype.name or info.dtype.kind == "c":
        lost = np.isfinite(found) & ~np.isfinite(array)
    else:
        lost = array.astype(found.dtype) != found
        if info.dtype.kind in "iu":
            lost = lost | ((array < 0) != (found < 0))
    if lost.any():
        raise _mismatch(info, f"numbers that fit {info.dtype}", f"{found[lost].flat[0]}")
    return array


def _strings(info: TensorInfo, value: object) -> Array:
    array = _as_array(info, value, info.dtype)
    for element in array.flat:
        if not isinstance(element, str):
            raise _mismatch(info, "elements of type str", type(element).__name__)
    return array


def _type_name(dtype: DType) -> str:
    return "object (str)" if dtype.hasobject else str(dtype)


def _mismatch(info: TensorInfo, expected: str, got: str, role: str = "input") -> InputError:
    return InputError(f"{role} {info.name!r}: expected {expected}, got {got}")


def _not_importable(info: TensorInfo, reason: str) -> InputError:
    return InputError(
        f"input {info.name!r} {reason}, so input_source=MemorySource.IMPORT cannot use it in place"
    )
