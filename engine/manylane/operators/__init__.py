"""One definition per operator. Importing a family's module adds it to `OPERATORS`."""

from manylane.operators import (  # noqa: F401
    activations,
    casts,
    convolution,  # noqa: F401
    creation,
    elementwise,
    gathering,
    matrices,  # noqa: F401
    normalization,  # noqa: F401
    pooling,  # noqa: F401
    quantization,  # noqa: F401
    recurrent,  # noqa: F401
    reductions,
    resize,  # noqa: F401
    sampling,
    shapes,
    slicing,
)
from manylane.operators.application import blame, compute, infer, make_layer, output_shapes
from manylane.operators.definition import OPERATORS, Operator

__all__ = ["OPERATORS", "Operator", "blame", "compute", "infer", "make_layer", "output_shapes"]
