"""Operators that are defined as a few standard layers, and so need no meaning and no kernel.

An expansion is written like a meaning: inputs by position, attributes as keywords with defaults.
Its first parameter makes the layers, and it gives a tensor, or a tuple for several outputs.

    @composite("com.microsoft.BiasGelu")
    def bias_gelu(emit: Emitter, x: Tensor, bias: Tensor) -> Tensor:
        return emit("Gelu", emit("Add", x, bias))

In a graph a composite is one layer, which carries those layers as its `expansion`. They take its
place unless one of the load's backends supports it whole.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

from manylane.errors import ModelError, UnsupportedError
from manylane.graph import Tensor
from manylane.operators.definition import Meaning, operator
from manylane.operators.traits import BIT_EXACT

Flag: TypeAlias = Literal[0, 1]
Results: TypeAlias = tuple[Tensor, ...]


def composite(
    name: str, like: Callable[..., Any] | None = None, shaped_by: tuple[int, ...] = ()
) -> Callable[[Meaning], Meaning]:
    """Adds the decorated expansion to `OPERATORS`. A backend gets the types that it accepted."""
    return operator(name, is_composite=True, traits=(BIT_EXACT,), like=like, shaped_by=shaped_by)


def refuse(op: str, **inputs: Tensor | None) -> None:
    """For the optional inputs that an expansion does not implement."""
    if given := [name for name, tensor in inputs.items() if tensor is not None]:
        raise UnsupportedError(f"input {', '.join(given)} of {op}")


def slots(inputs: Sequence[Tensor | None], count: int) -> list[Tensor | None]:
    """An expansion's trailing inputs, with None for those that are left out."""
    if len(inputs) > count:
        raise ModelError(f"it has {len(inputs) - count} inputs more than it takes")
    return [*inputs, *[None] * (count - len(inputs))]
