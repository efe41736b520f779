"""The optimizer's own operator: what remains of a model's arithmetic on shapes."""

from __future__ import annotations

from typing import Any

import numpy as np

from manylane.graph import Array, Dim, DType, Shape
from manylane.graph.dims import Symbol, substitute
from manylane.operators.definition import operator
from manylane.operators.traits import SHAPE_READERS


def _shape(*_: Any, shape: Shape, **__: Any) -> Shape:
    return shape


@operator("Dimensions", shape=_shape, dtype=lambda *_, dtype, **__: dtype, traits=(SHAPE_READERS,))
def dimensions(
    *inputs: Any,
    names: tuple[str, ...],
    expressions: tuple[Dim, ...],
    shape: tuple[int, ...],
    dtype: DType,
) -> Array:
    """Evaluates `expressions`, whose symbols are dimensions of the inputs called `names`.

    It reads nothing of its inputs but `.shape`, so a plan can evaluate it before there is data.
    """
    shapes = {name: value.shape for name, value in zip(names, inputs, strict=True)}

    def lookup(symbol: Symbol) -> Dim:
        assert symbol.tensor is not None
        return shapes[symbol.tensor][symbol.axis]

    # Integers wrap around, as in the layers that this one stands for.
    values = [substitute(each, lookup) % 2**64 for each in expressions]
    return np.array(values, np.uint64).astype(dtype).reshape(shape)
