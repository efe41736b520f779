"""Holding a layer to its operator's signature, so that no rule or meaning has to."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any

import numpy as np

from manylane.errors import ModelError, UnsupportedError
from manylane.graph import DType, Graph, Kind, Layer
from manylane.graph.dims import Expr
from manylane.operators.definition import Operator
from manylane.operators.elements import family

TYPE_ATTRIBUTES = {"dtype", "precision", "softmax_precision", "stash_type", "to"}
TYPE_ATTRIBUTES |= {"output_datatype", "output_dtype", "output_type"}
"""The attributes whose value is an element type."""

_CLASSES: dict[Any, tuple[Any, str]] = {
    NoneType: (NoneType, "None"),
    bool: (Integral, "a boolean"),
    int: (Integral, "an integer"),
    float: (Real, "a number"),
    str: (str, "a string"),
    Expr: (Expr, "an open dimension"),
    np.dtype: (np.dtype, "an element type"),
    np.ndarray: (np.ndarray, "an array"),
    Callable: (Graph, "a graph"),
    Sequence: (list | tuple, "a list"),
    tuple: (list | tuple, "a list"),
}
"""By an attribute's annotation, what its value must be. Other annotations allow anything."""

_KINDS: dict[Any, str] = {np.ndarray: "tensor", list: "sequence", Mapping: "map"}
"""Likewise for the kind of an input."""


def check_arguments(layer: Layer, definition: Operator) -> None:
    if unsupported := unsupported_attributes(definition, layer.attributes):
        raise UnsupportedError(f"attribute {', '.join(unsupported)} of {layer.op}")
    for name, value in layer.attributes.items():
        if value is inspect.Parameter.empty:
            raise ModelError(f"{layer}: attribute {name} is missing")
        if value is not definition.defaults[name] and not fits(value, definition.hints.get(name)):
            wanted = _describe(definition.hints[name])
            raise ModelError(f"{layer}: attribute {name} is {value!r:.80}, and must be {wanted}")
    least, most = definition.arity
    if not least <= len(layer.inputs) <= most or None in layer.inputs[:least]:
        expected = least if least == most else f"{least} to {most}"
        raise ModelError(f"{layer}: it has {len(layer.operands)} inputs, and takes {expected}")
    for slot, tensor in enumerate(layer.inputs):
        given = tensor and (tensor.kind, tensor.dtype)
        if fault := _fault(definition, slot, given):
            raise ModelError(f"{layer}: input {slot} ({_of_slot(definition.slots, slot)}) {fault}")


def unsupported_attributes(definition: Operator, attributes: Mapping[str, Any]) -> list[str]:
    unsupported = [name for name in attributes if name not in definition.defaults]
    for name, allowed in definition.choices.items():
        value = attributes.get(name, inspect.Parameter.empty)
        if value is not inspect.Parameter.empty and not _is_among(value, allowed):
            unsupported.append(f"{name}={value!r}")
    return unsupported


def fits(value: Any, hint: Any) -> bool:
    """Whether an attribute that is annotated with `hint` may have this value."""
    return type(value) is hint or any(_is_instance(value, *each) for each in _alternatives(hint))


def _is_instance(value: Any, origin: Any, arguments: tuple[Any, ...]) -> bool:
    if origin is typing.Literal:
        return any(fits(value, type(each)) for each in arguments)
    if origin not in _CLASSES:
        return True
    if not isinstance(value, _CLASSES[origin][0]):
        return False
    samples = {type(each): each for each in value} if origin in (Sequence, tuple) else {}
    return all(fits(each, arguments[0]) for each in samples.values())


@functools.lru_cache(maxsize=4096)
def _fault(definition: Operator, slot: int, given: tuple[Kind, DType] | None) -> str | None:
    hint = definition.hints.get(_of_slot(definition.slots, slot))
    origins = [origin for origin, _ in _alternatives(hint)]
    wanted = _KINDS.get(origins[0])
    if given is None:
        return "is missing" if wanted and NoneType not in origins else None
    kind, dtype = given
    if wanted and kind != wanted:
        return f"is of kind {kind}, and must be a {wanted}"
    allowed, found = _of_slot(definition.takes, slot), family(dtype)
    if found and found not in allowed:
        return f"holds {'strings' if dtype.hasobject else dtype}, and must hold {allowed}"
    return None


@functools.cache
def _alternatives(hint: Any) -> list[tuple[Any, tuple[Any, ...]]]:
    """Each member of a union, as its class and the arguments in its brackets."""
    is_union = typing.get_origin(hint) in (UnionType, typing.Union)
    members = typing.get_args(hint) if is_union else [hint]
    return [(typing.get_origin(each) or each, typing.get_args(each)) for each in members]


def _describe(hint: Any) -> str:
    origin, arguments = _alternatives(hint)[0]
    if origin is typing.Literal:
        return f"one of {list(arguments)}"
    noun = _CLASSES[origin][1] if origin in _CLASSES else "anything"
    return f"{noun}, each {_describe(arguments[0])}" if origin in (Sequence, tuple) else noun


def _of_slot(listed: Sequence[Any], slot: int) -> Any:
    """The last entry stands for all further slots."""
    return listed[min(slot, len(listed) - 1)]


def _is_among(value: Any, choices: tuple[Any, ...]) -> bool:
    return not isinstance(value, np.ndarray) and value in choices
