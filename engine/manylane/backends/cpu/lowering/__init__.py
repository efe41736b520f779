"""From layers to kernels: the workloads by operator, and the fusions in order of precedence."""

from manylane.backends.cpu.lowering import gather, lines, movement, pooling, resize, views
from manylane.backends.cpu.workload import Matcher, NativeWorkload

_TYPES: list[type[NativeWorkload]] = [
    lines.AlongAxis,
    lines.OverTrailingAxes,
    pooling.Pool,
    resize.Resize,
    gather.Gather,
    gather.GatherElements,
    gather.GatherND,
    movement.Blocks,
    movement.Concat,
    movement.ConstantOfShape,
    movement.Expand,
    movement.Pad,
    movement.Range,
    movement.Slice,
    movement.Split,
    movement.Tile,
    movement.Transpose,
    movement.Trilu,
    views.Reshape,
]

WORKLOADS = {op: [each for each in _TYPES if op in each.ops] for kind in _TYPES for op in kind.ops}

FUSERS: list[Matcher] = [
    pooling.Pool.fuse_quantizers,
    resize.Resize.fuse_quantizers,
]
