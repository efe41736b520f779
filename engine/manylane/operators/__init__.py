"""One definition per operator. Importing a family's module adds it to `OPERATORS`."""

from manylane.operators import (  # noqa: F401
    activations,
    attention,
    casts,
    control_flow,
    compressed,
    convolution,
    creation,
    detection,
    dimensions,
    elementwise,
    features,
    forest,
    fused,
    fused_attention,
    gathering,
    matrices,
    mediapipe,
    normalization,
    pooling,
    predictors,
    quantization,
    quantized,
    recurrent,
    reductions,
    resize,
    sampling,
    scattering,
    searching,
    sequences,
    shapes,
    slicing,
    tflite,
    svm,
    trees,
)
from manylane.operators.application import blame, compute, infer, make_layer, output_shapes
from manylane.operators.definition import OPERATORS, Operator

__all__ = ["OPERATORS", "Operator", "blame", "compute", "infer", "make_layer", "output_shapes"]
