"""One definition per operator. Importing a family's module adds it to `OPERATORS`."""

from manylane.operators import (  # noqa: F401
    activations,
    casts,
    convolution,
    creation,
    dimensions,
    elementwise,
    gathering,
    matrices,
    normalization,
    pooling,
    quantization,
    recurrent,
    reductions,
    resize,
    sampling,
    shapes,
    slicing,
)
from manylane.operators.application import blame, compute, infer, make_layer, output_shapes
from manylane.operators.definition import OPERATORS, Operator

__all__ = ["OPERATORS", "Operator", "blame", "compute", "infer", "make_layer", "output_shapes"]
