"""Sequences, which are lists of arrays, and optionals, which are a value or None."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array, DType, Kind, Shape, Tensor, Value
from manylane.limits import MAX_SEQUENCE_LENGTH, MAX_TENSOR_BYTES
from manylane.operators.arguments import normalize_axis, with_dim
from manylane.operators.checks import data_then_integers, expect_integers, same_type
from manylane.operators.definition import always, operator
from manylane.operators.elements import FLOAT32


def check_sequence_size(length: int, nbytes: int) -> None:
    if length > MAX_SEQUENCE_LENGTH:
        raise ModelError(f"a sequence is past the limit of {MAX_SEQUENCE_LENGTH:,} tensors")
    if nbytes > MAX_TENSOR_BYTES:
        raise ModelError(f"a sequence is past the limit of {MAX_TENSOR_BYTES:,} bytes")


class Growing(Sequence[Array]):
    """What a loop carries in place of a list: the first `length` of `items`, which others share.

    Like any value it never changes. But `items` may grow past it, so appending copies nothing.
    """

    def __init__(self, items: list[Array], nbytes: int) -> None:
        self.items, self.length, self.nbytes = items, len(items), nbytes

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Array]:
        return islice(self.items, self.length)

    def __getitem__(self, at: Any) -> Any:
        return self.items[range(self.length)[at]]


def growing(value: Value) -> Value:
    return Growing([*value], _nbytes(value)) if type(value) is list else value


def settled(value: Value) -> Value:
    return [*value] if type(value) is Growing else value


def _nbytes(sequence: Sequence[Array]) -> int:
    return sequence.nbytes if type(sequence) is Growing else sum([x.nbytes for x in sequence])


def only(x: Array, role: str) -> Any:
    if x.size != 1:
        raise ModelError(f"{role} must be one value, and has shape {list(x.shape)}")
    return x.item()


def _scalar(*_: Any, **__: Any) -> Shape:
    return ()


def _position(position: Array, length: int, last: int) -> int:
    index = only(position, "the position")
    if not -length <= index <= last:
        raise ModelError(f"position {index} is out of range [{-length}, {last}]")
    return index + length if index < 0 else index


@operator("SequenceEmpty", dtype=lambda *, dtype: dtype, kind="sequence")
def sequence_empty(*, dtype: DType = FLOAT32) -> list[Array]:
    return []


@operator("SequenceConstruct", dtype=same_type, kind="sequence")
def sequence_construct(first: Array, *others: Array) -> list[Array]:
    check_sequence_size(1 + len(others), first.nbytes + sum(each.nbytes for each in others))
    return [first, *others]


def insert_type(sequence: Tensor, tensor: Tensor, position: Tensor | None = None) -> DType:
    expect_integers(position)
    return same_type(sequence, tensor)


@operator("SequenceInsert", dtype=insert_type, kind="sequence")
def sequence_insert(
    sequence: list[Array] | Growing, tensor: Array, position: Array | None = None
) -> Sequence[Array]:
    length, nbytes = len(sequence), _nbytes(sequence) + tensor.nbytes
    check_sequence_size(length + 1, nbytes)
    at = length if position is None else _position(position, length, last=length)
    if not isinstance(sequence, Growing):
        return [*sequence[:at], tensor, *sequence[at:]]
    items = sequence.items if at == len(sequence.items) else sequence.items[:length]
    items.insert(at, tensor)
    return Growing(items, nbytes)


@operator("SequenceErase", dtype=data_then_integers, kind="sequence")
def sequence_erase(
    sequence: list[Array] | Growing, position: Array | None = None
) -> Sequence[Array]:
    at = _position(np.array(-1) if position is None else position, len(sequence), len(sequence) - 1)
    items = [*sequence]
    erased = items.pop(at)
    return (
        Growing(items, sequence.nbytes - erased.nbytes) if isinstance(sequence, Growing) else items
    )


@operator("SequenceAt", dtype=data_then_integers)
def sequence_at(sequence: list[Array], position: Array) -> Array:
    return sequence[_position(position, len(sequence), len(sequence) - 1)]


@operator("SequenceLength", outline=_scalar, dtype=always(np.int64))
def sequence_length(sequence: list[Array]) -> Array:
    return np.array(len(sequence), np.int64)


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    if not sequence:
        raise ModelError("the sequence is empty")
    axis = normalize_axis(axis, sequence[0].ndim + bool(new_axis))
    shapes = {each.shape for each in sequence}
    if len({(len(each), each if new_axis else with_dim(each, axis)) for each in shapes}) > 1:
        raise ModelError(f"shapes {sorted(map(list, shapes))[:4]} cannot be joined on axis {axis}")
    return np.stack([*sequence], axis) if new_axis else np.concatenate([*sequence], axis)


@operator("SplitToSequence", dtype=data_then_integers, kind="sequence")
def split_to_sequence(
    x: Array, sizes: Array | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Array]:
    total = x.shape[normalize_axis(axis, x.ndim)]
    if sizes is None or sizes.ndim == 0:
        each = 1 if sizes is None else sizes.item()
        if each < 1:
            raise ModelError(f"the size of a part is {each}, and must be positive")
        check_sequence_size(total // each, 0)
        ends = np.array([min(start + each, total) for start in range(0, total, each)], np.int64)
    elif sizes.ndim > 1 or (sizes < 0).any() or sum(sizes.tolist()) != total:
        raise ModelError(f"length {total} cannot be split into parts of {sizes.tolist()}")
    else:
        check_sequence_size(len(sizes), 0)
        ends = sizes.cumsum(dtype=np.int64)
    parts = np.split(x, ends, axis)[:-1]
    return [
        (part if keepdims or sizes is not None else part.squeeze(axis)).copy() for part in parts
    ]


def optional_type(value: Tensor | None = None, *, dtype: DType | None, **_: Any) -> DType:
    if value is not None:
        return value.dtype
    if dtype is None:
        raise ModelError("it needs an input or a type")
    return dtype


def optional_kind(value: Tensor | None = None, *, holds_sequence: bool, **_: Any) -> Kind:
    holds_sequence = holds_sequence if value is None else value.kind == "sequence"
    return "optional sequence" if holds_sequence else "optional"


@operator("Optional", dtype=optional_type, kind=optional_kind)
def optional(
    value: Value = None, *, dtype: DType | None = None, holds_sequence: bool = False
) -> Value:
    return value


@operator("OptionalHasElement", outline=_scalar, dtype=always(bool))
def optional_has_element(value: Value = None) -> Array:
    return np.array(value is not None)


def element_kind(value: Tensor) -> Kind:
    return "sequence" if value.kind.endswith("sequence") else "tensor"


@operator("OptionalGetElement", kind=element_kind)
def optional_get_element(value: Value) -> Value:
    if value is None:
        raise ModelError("the optional is empty")
    return value
