"""The workloads by operator, and the fusions in order of precedence."""

from manylane.backends.cpu.ops.attention import recognition as attention
from manylane.backends.cpu.ops.attention.grouped import GroupedAttention
from manylane.backends.cpu.ops.attention.rotary import recognition as rotary
from manylane.backends.cpu.ops.blocks import products as blocks
from manylane.backends.cpu.ops.blocks.tables import BlockTable
from manylane.backends.cpu.ops.computed.convolution import fuse_computed
from manylane.backends.cpu.ops.computed.multiplication import MatMul
from manylane.backends.cpu.ops.elementwise import lowering as elementwise
from manylane.backends.cpu.ops.forest import lowering as forest
from manylane.backends.cpu.ops.gathering import lowering as gather
from manylane.backends.cpu.ops.gathering import scattering
from manylane.backends.cpu.ops.images import pooling, resize
from manylane.backends.cpu.ops.movement import lowering as movement
from manylane.backends.cpu.ops.movement import views
from manylane.backends.cpu.ops.normalization import groups, lines
from manylane.backends.cpu.ops.products import fusion as products
from manylane.backends.cpu.ops.products import spectra
from manylane.backends.cpu.ops.quantization import lowering as dynamic
from manylane.backends.cpu.ops.recurrent import lowering as recurrent
from manylane.backends.cpu.ops.reductions import lowering as reductions
from manylane.backends.cpu.ops.reductions import ranking
from manylane.backends.cpu.ops.tables import lowering as tables
from manylane.backends.cpu.workload import CpuWorkload, Matcher

_TYPES: list[type[CpuWorkload]] = [
    MatMul,
    spectra.ShortTimeFourier,
    GroupedAttention,
    BlockTable,
    dynamic.DynamicQuantize,
    dynamic.QuantizeRows,
    lines.AlongAxis,
    lines.OverTrailingAxes,
    groups.GroupNormalization,
    groups.LocalResponse,
    recurrent.Recurrent,
    forest.Forest,
    tables.CountGrams,
    tables.Encode,
    ranking.TopK,
    pooling.Pool,
    resize.Resize,
    gather.Gather,
    gather.GatherElements,
    gather.GatherND,
    scattering.ScatterElements,
    scattering.ScatterND,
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
    rotary.fuse_rotary,
    GroupedAttention.fuse_turns,
    blocks.fuse_gated,
    blocks.fuse_product,
    products.fuse_linear,
    fuse_computed,
    pooling.Pool.fuse_quantizers,
    resize.Resize.fuse_quantizers,
    gather.DequantizedGather.fuse,
    reductions.QuantizedMean.fuse,
    elementwise.fuse_branching_chains,
    elementwise.fuse_chains,
]
