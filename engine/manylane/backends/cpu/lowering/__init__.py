"""From layers to kernels: the workloads by operator, and the fusions in order of precedence."""

from manylane.backends.cpu.lowering import (
    attention,
    dynamic,
    elementwise,
    forest,
    gather,
    groups,
    lines,
    matmul,
    movement,
    pooling,
    products,
    ranking,
    recurrent,
    reductions,
    resize,
    views,
)
from manylane.backends.cpu.workload import Matcher, NativeWorkload

_TYPES: list[type[NativeWorkload]] = [
    matmul.MatMul,
    dynamic.DynamicQuantize,
    dynamic.QuantizeRows,
    lines.AlongAxis,
    lines.OverTrailingAxes,
    groups.GroupNormalization,
    groups.LocalResponse,
    recurrent.Recurrent,
    forest.Forest,
    ranking.TopK,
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
    elementwise.Elementwise,
    reductions.CumSum,
    reductions.Reduce,
    reductions.Search,
    views.Reshape,
]

WORKLOADS = {op: [each for each in _TYPES if op in each.ops] for kind in _TYPES for op in kind.ops}

FUSERS: list[Matcher] = [
    attention.fuse_attention,
    products.fuse_linear,
    pooling.Pool.fuse_quantizers,
    resize.Resize.fuse_quantizers,
    gather.DequantizedGather.fuse,
    reductions.QuantizedMean.fuse,
    elementwise.fuse_branching_chains,
    elementwise.fuse_chains,
]
