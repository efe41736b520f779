"""The arrays of a state: as they start, and as users see them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from manylane.errors import InputError
from manylane.graph import Array, StateSlot, Value
from manylane.runtime.conversion import convert


def first_values(slots: Sequence[StateSlot], inputs: Sequence[Value] | None) -> list[Array]:
    """Without `inputs`, a length that they would tell is one."""

    def length(rule: int | tuple[int, int]) -> int:
        return rule if isinstance(rule, int) else inputs[rule[0]].shape[rule[1]] if inputs else 1

    return [
        _turned(slot, np.zeros([*map(length, slot.start)], slot.info.dtype))
        if slot.initial is None
        else slot.initial
        for slot in slots
    ]


def shown(slots: Sequence[StateSlot], values: Sequence[Array]) -> dict[str, Array]:
    """Copies, in the model's own layout."""
    return {
        slot.info.name: np.array(
            np.moveaxis(value, 0, slot.grows_along or 0) if slot.is_turned else value, order="C"
        )
        for slot, value in zip(slots, values, strict=True)
    }


def taken(slots: Sequence[StateSlot], arrays: Any) -> list[Array]:
    """Checked copies of what `shown` gives."""
    names = [slot.info.name for slot in slots]
    if not isinstance(arrays, Mapping):
        raise InputError(f"state: expected a dict of arrays, got {type(arrays).__name__}")
    if unknown := [name for name in arrays if name not in names]:
        raise InputError(f"state: unknown names {unknown}: the network's state is {names}")
    if missing := [name for name in names if name not in arrays]:
        raise InputError(f"state: {missing} are missing")
    checked = [convert(slot.info, arrays[slot.info.name], in_place=False) for slot in slots]
    return [
        np.array(_turned(slot, value), slot.info.dtype, order="C")
        for slot, value in zip(slots, checked, strict=True)
    ]


def cut(slots: Sequence[StateSlot], values: Sequence[Array], length: int) -> list[Array] | None:
    """Views of the first `length` positions, or None unless all are caches that have so many."""
    if not all(slot.is_turned or slot.grows_along == 0 for slot in slots):
        return None
    return [value[:length] for value in values] if min(map(len, values)) >= length else None


def _turned(slot: StateSlot, value: Array) -> Array:
    return np.moveaxis(value, slot.grows_along or 0, 0) if slot.is_turned else value
