"""Arithmetic on shapes, done once with symbols in place of at every run."""

from __future__ import annotations

import numpy as np

from manylane.graph import Array, Dim, DType, Layer, Shape, Tensor, Unknown, dims
from manylane.operators.symbolic import objects
from manylane.optimizer.rewriter import Replacement, Rewriter, constant, integers, rule

_INT64 = np.dtype(np.int64)


@rule()
def to_dimensions(rewriter: Rewriter, layer: Layer) -> Replacement:
    """Makes one layer of a whole chain of arithmetic on the shapes of the graph's inputs."""
    if layer.op == "Dimensions":
        return None
    values = [tensor.symbolic for tensor in layer.outputs if tensor.symbolic is not None]
    if len(values) < len(layer.outputs):
        return None
    return [dimensions(rewriter, value, layer.output.dtype) for value in values]


def dimensions(rewriter: Rewriter, values: Array, dtype: DType = _INT64) -> Tensor:
    """A tensor of `values`. Raises `Unknown` unless the graph's inputs determine them."""
    if not any(isinstance(value, dims.Expr) for value in values.flat):
        return constant(values, dtype)
    sources: dict[str, Tensor] = {}

    def measured(dim: Dim | dims.Symbol) -> Dim:
        if dim not in rewriter.input_dims:
            raise Unknown
        name, source, axis = rewriter.input_dims[dim]
        sources[name] = source
        return dims.symbol(name, axis)

    expressions = tuple(
        measured(value) if value in rewriter.input_dims else dims.substitute(value, measured)
        for value in values.flat
    )
    names = tuple(sorted(sources))
    tensor = rewriter.add(
        "Dimensions",
        *(sources[name] for name in names),
        names=names,
        expressions=expressions,
        shape=values.shape,
        dtype=dtype,
    )
    tensor.symbolic = values
    return tensor


def reshaped(rewriter: Rewriter, x: Tensor, shape: Shape) -> Tensor:
    """`x` in a shape of the same size, with a constant as the target where one can say it."""
    if x.shape == shape:
        return x
    open_axes = [axis for axis, dim in enumerate(shape) if isinstance(dim, dims.Expr)]
    copied = all(shape[axis : axis + 1] == (x.shape or ())[axis : axis + 1] for axis in open_axes)
    if 0 not in shape and (copied or len(open_axes) == 1):
        filler = 0 if copied else -1
        target = integers(filler if axis in open_axes else dim for axis, dim in enumerate(shape))
        result = rewriter.add("Reshape", x, target)
    else:
        result = rewriter.add("Reshape", x, dimensions(rewriter, objects(shape)), allowzero=1)
    result.shape = shape
    return result
