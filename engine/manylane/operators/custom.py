"""Operators that an application defines for itself. `docs/graphs.md` shows how."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from manylane.errors import ModelError, UsageError
from manylane.graph import Array, Shape, Tensor, Unknown, dims
from manylane.operators.arguments import constants
from manylane.operators.definition import OPERATORS, Meaning, Operator, always, like_first
from manylane.operators.traits import BIT_EXACT, JUMPS

_RESERVED_DOMAINS = ("ai.onnx", "com.microsoft")
_defined: set[str] = set()


def custom_operator(
    name: str,
    *,
    shape: Callable[..., Any] | None = None,
    dtype: DTypeLike | list[DTypeLike] | None = None,
) -> Callable[[Meaning], Meaning]:
    """Makes the decorated NumPy function the operator `name`, for all later loads.

    `name` is an ONNX domain and an operator type, such as "com.example.Sinc". The function's
    positional parameters are the inputs, and its keyword-only parameters are the attributes.
    `shape` is called like the function, with a shape in place of each array, and gives a shape, or
    a list of them for several outputs. By default, the one output is like the first input.
    """
    _check_name(name)

    def define(function: Meaning) -> Meaning:
        shapes = functools.partial(_output_shapes, shape)
        types = like_first if dtype is None else always(dtype)
        meaning = _checked(function, shapes, types)
        OPERATORS[name] = Operator(name, meaning, shapes, types, traits=(BIT_EXACT, JUMPS))
        _defined.add(name)
        return function

    return define


def is_custom(op: str) -> bool:
    return op in _defined


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not all(name.rpartition(".")):
        raise UsageError(f"a custom operator needs a name like 'com.example.Sinc', not {name!r}")
    reserved = name.startswith(tuple(f"{domain}." for domain in _RESERVED_DOMAINS))
    if reserved or (name in OPERATORS and name not in _defined):
        raise UsageError(f"{name!r} is in a domain that Manylane defines itself")


def _output_shapes(
    rule: Callable[..., Any] | None, /, *inputs: Tensor | None, **attributes: Any
) -> list[Shape]:
    shapes = [None if tensor is None else tensor.dims for tensor in inputs]
    answer: Any = shapes[0] if rule is None else _call(rule, shapes, attributes)
    listed = answer if isinstance(answer, list) else [answer]
    if not all(isinstance(each, tuple) for each in listed):
        raise ModelError(f"its shape rule gave {answer!r}, not a tuple or a list of tuples")
    return [tuple(map(_dimension, each)) for each in listed]


def _dimension(size: Any) -> dims.Dim:
    if size is None:
        return dims.unknown()
    if not isinstance(size, dims.Expr | SupportsIndex):
        raise ModelError(f"its shape rule gave {size!r} as a dimension")
    return size if isinstance(size, dims.Expr) else size.__index__()


def _checked(
    function: Callable[..., Any], shapes: Callable[..., list[Shape]], types: Callable[..., Any]
) -> Callable[..., tuple[Array, ...]]:
    """Kernels trust the declared shapes and types, so every result is held to them."""

    def meaning(*inputs: Array | None, **attributes: Any) -> tuple[Array, ...]:
        answer = _call(function, [_read_only(each) for each in inputs], attributes)
        answers = answer if isinstance(answer, tuple) else [answer]
        results = tuple(_call(np.asarray, [each], {}) for each in answers)
        tensors = constants(*inputs)
        expected, dtypes = shapes(*tensors, **attributes), types(*tensors, **attributes)
        if len(results) != len(expected):
            raise ModelError(f"it gave {len(results)} outputs, and declares {len(expected)}")
        for slot, (result, shape) in enumerate(zip(results, expected, strict=True)):
            dtype = np.dtype(dtypes[slot] if isinstance(dtypes, list) else dtypes)
            misfits = result.ndim != len(shape) or any(map(dims.differ, result.shape, shape))
            if misfits or result.dtype != dtype:
                found = f"{result.dtype}{list(result.shape)}"
                raise ModelError(f"output {slot} is {found}, and declared {dtype}{list(shape)}")
        return results

    meaning.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return meaning


def _call(function: Callable[..., Any], inputs: Sequence[Any], attributes: dict[str, Any]) -> Any:
    try:
        return function(*inputs, **attributes)
    except Unknown:
        raise
    except Exception as error:
        raise ModelError(f"it raised {error!r}") from error


def _read_only(array: Array | None) -> Array | None:
    if array is not None:
        array = array.view()
        array.flags.writeable = False
    return array
