"""From layers to kernels: the workloads by operator, and the fusions in order of precedence."""

from manylane.backends.cpu.lowering import lines, views
from manylane.backends.cpu.workload import Matcher, NativeWorkload

_TYPES: list[type[NativeWorkload]] = [
    lines.AlongAxis,
    lines.OverTrailingAxes,
    views.Reshape,
]

WORKLOADS = {op: [each for each in _TYPES if op in each.ops] for kind in _TYPES for op in kind.ops}

FUSERS: list[Matcher] = []
