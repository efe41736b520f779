"""One definition per operator: the machinery in this folder, and a folder for each family."""

from manylane.operators.application import compute, evaluate, infer, output_shapes
from manylane.operators.definition import OPERATORS, Operator
from manylane.operators.emitter import make_layer

__all__ = ["OPERATORS", "Operator", "compute", "evaluate", "infer", "make_layer", "output_shapes"]
