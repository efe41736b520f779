"""Tensors as the engine knows them, and as users are told of them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from manylane.graph.dims import Dim, Shape, Unknown, label

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Kind: TypeAlias = Literal["tensor", "sequence", "map", "optional", "optional sequence"]
Value: TypeAlias = Any
"""What flows along an edge: an array, a list (sequence), a dict (map) or None (empty optional)."""


@dataclass(frozen=True, slots=True)
class Quantization:
    """real = scale * (stored - zero_point), with one pair per index of `axis` if there is one."""

    scale: float | tuple[float, ...]
    zero_point: int | tuple[int, ...]
    axis: int | None = None


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """A tensor's description. `shape` is None where even the rank is open."""

    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None
    quantization: Quantization | None = None
    kind: Kind = "tensor"


@dataclass(eq=False, slots=True)
class Tensor:
    """An edge of a graph. Identity matters, and the name is only a label.

    A constant has a `value` and no producer. A small integer tensor that is computed from shapes
    has `symbolic`, an object array of `Dim`. Strings are object arrays of `str`. For kinds other
    than "tensor", `dtype` is that of the elements and `shape` is None. The optimizer sets `exact`
    where an operator that jumps comes later: such a tensor must be rounded as the model says.

    Shape rules read `dims`, `rank`, `size`, `array` and `ints()`, which raise `Unknown` in place
    of giving None, so that a rule is written for the case where everything is known.
    """

    name: str
    dtype: DType
    shape: Shape | None = None
    value: Array | None = None
    symbolic: Array | None = None
    kind: Kind = "tensor"
    quantization: Quantization | None = None
    exact: bool = False

    @staticmethod
    def constant(value: Array, name: str = "") -> Tensor:
        return Tensor(name, value.dtype, value.shape, value)

    @property
    def dims(self) -> Shape:
        if self.shape is None:
            raise Unknown
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def size(self) -> Dim:
        return math.prod(self.dims)

    @property
    def array(self) -> Array:
        if self.value is None:
            raise Unknown
        return self.value

    def ints(self) -> list[Dim]:
        """The elements, flattened, as numbers or symbolic dimensions."""
        return (self.array if self.symbolic is None else self.symbolic).ravel().tolist()

    @property
    def info(self) -> TensorInfo:
        shape = None if self.shape is None else tuple(map(label, self.shape))
        return TensorInfo(self.name, self.dtype, shape, self.quantization, self.kind)

    def __repr__(self) -> str:
        return f"<{self.name}: {self.dtype}{'[...]' if self.shape is None else list(self.shape)}>"


def scalar(tensor: Tensor | None, default: float | None = None) -> Any:
    """The number in a constant of one element, `default` for an input left out, or else None."""
    if tensor is None:
        return default
    return tensor.value.item() if tensor.value is not None and tensor.value.size == 1 else None
