"""`MatMulNBits`, with the RMS norm before it, and the gate or the residual after it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from manylane.backends.cpu.ops.blocks.packing import Matrix, pack
from manylane.backends.cpu.ops.blocks.records import BITS, HALF_GROUP, BlocksStep, Share, StageStep
from manylane.backends.cpu.ops.products.recognition import smooth_activation
from manylane.backends.cpu.workload import FLOAT, CpuWorkload, Settings
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape, split
from manylane.backends.native.workload import Fusion
from manylane.errors import ModelError
from manylane.executable.layout import SCRATCH_BYTES
from manylane.graph import Layer, Links, Tensor
from manylane.tracing import all_of, ceil_div, maximum, minimum, require, when

OP = "com.microsoft.MatMulNBits"
_ROUNDED = 4
"""The `accuracy_level` that lets a product round its input to bytes."""
_FEW_ROWS = 4
"""Up to so many, a panel takes as long as memory needs to deliver it."""
_BLOCK_ROWS = 48
"""So many staged rows stay in the L2 cache. It is a multiple of the tiles' heights."""


def has_kernel(layer: Layer) -> bool:
    matrix, (x, *weights) = Matrix.of(layer), layer.operands
    bias = layer.input(5)
    return (
        x.dtype == FLOAT
        and all(each.value is not None for each in weights)
        and not layer.input(4)
        and (not bias or bias.shape == (matrix.columns,))
        and matrix.bits in BITS
        and (matrix.block == HALF_GROUP or matrix.block % (2 * HALF_GROUP) == 0)
        and 8 * matrix.depth <= SCRATCH_BYTES
    )


def fuse_gated(mul: Layer, links: Links) -> Fusion | None:
    """activation(x @ gate) * (x @ up)."""
    for first, second in (mul.operands, mul.operands[::-1]) if mul.op == "Mul" else ():
        activation, up = links.producer(first), links.producer(second, OP)
        gate = links.feeder(activation, OP)
        if not (activation and gate and up and (function := smooth_activation(activation))):
            continue
        is_private = all(map(links.sole_consumer, (first, second, gate.output)))
        if is_private and gate.inputs[0] is up.inputs[0] and gate.attributes == up.attributes:
            return _fusion([gate, up], [activation, mul], links, function)
    return None


def fuse_product(layer: Layer, links: Links) -> Fusion | None:
    return _fusion([layer], [], links, None) if layer.op == OP else None


def _fusion(products: list[Layer], after: list[Layer], links: Links, gate: str | None) -> Fusion:
    part, x, attributes = [*products, *after], products[0].operand(0), dict(products[0].attributes)
    gains = residual = None
    norm = links.producer(x, "RMSNormalization")
    if norm and _scales_rows(norm, attributes["K"]):
        if x not in links.outputs and set(links.consumers[x]) == set(products):
            part.insert(0, norm)
        (x, gains), attributes["epsilon"] = norm.operands, norm.attributes["epsilon"]
    y = part[-1].output
    if (add := links.sole_consumer(y, "Add")) and (residual := _addend(add, y)):
        part.append(add)
    if gate:
        attributes["activation"] = gate
    stored = [each for product in products for each in product.operands[1:]]
    inputs, build = [x, gains, residual, *stored], partial(BlockProduct, products=products)
    return Fusion(part, OP, inputs, [part[-1].output], attributes, build)


def _scales_rows(norm: Layer, depth: int) -> bool:
    x, gains = norm.operands
    is_last = norm.attributes["axis"] in (-1, len(x.shape or ()) - 1)
    is_single = x.dtype == gains.dtype == FLOAT and norm.attributes["stash_type"] != "float64"
    return is_last and is_single and gains.shape == (depth,) and not norm.output.exact


def _addend(add: Layer, y: Tensor) -> Tensor | None:
    others = [each for each in add.operands if each is not y]
    return others[0] if len(others) == 1 and y.shape and others[0].shape == y.shape else None


class BlockProduct(CpuWorkload):
    """Inputs: x, the norm's gains, the residual, and then the products' weights."""

    def __init__(self, layer: Layer, settings: Settings, products: Sequence[Layer]) -> None:
        super().__init__(layer, settings)
        self.absorbed, self.matrix = tuple(range(3, len(layer.inputs))), Matrix.of(layer)
        self.rounded, self.products = self.attributes["accuracy_level"] == _ROUNDED, len(products)
        self.stage = self.use("grouping.stage", bits=self.matrix.bits, rounded=self.rounded)
        self.kernel = self.use("blockwise.multiply", bits=self.matrix.bits, rounded=self.rounded)
        function = self.attributes.get("activation")
        self.gate = self.use("activations.activate", function=function) if function else None
        self.groups, panels = pack(products, self.target.lanes, self.rounded)
        self.panels = self.keep(panels)
        self.has_room_to_join = self.groups.number * self.groups.staged_bytes <= SCRATCH_BYTES >> 8

    def arrange(
        self, tape: Tape, x: Operand, gains: Operand | None, residual: Operand | None, *_: Operand
    ) -> Operand:
        (depth, columns, *_sizes), groups = self.matrix, self.groups
        if not x.shape:
            raise ModelError("a scalar cannot be multiplied by a matrix")
        require(x.shape[-1] == depth, lambda: f"shape {list(x.shape)} does not end in K={depth}")
        y, rows = tape.allocate((*x.shape[:-1], columns), FLOAT), math.prod(x.shape[:-1])
        if residual:
            sizes = zip(residual.shape, y.shape, strict=False)
            require(
                len(residual.shape) == len(y.shape) and all_of(a == b for a, b in sizes),
                lambda: f"it gives {list(y.shape)}, to be added to {list(residual.shape)}",
            )
        for _each in when(rows):
            staged = tape.allocate(
                (rows * groups.number * groups.staged_bytes,), np.dtype(np.uint8)
            )
            items, chunk = split(rows, depth / 3)
            epsilon = self.attributes.get("epsilon", 0.0)
            tape.emit(
                self.stage, items, StageStep(x, gains, epsilon, staged, rows, chunk, depth, groups)
            )
            items, share = self._share(rows)
            step = BlocksStep(staged, self.panels, residual, y, columns, self.gate, groups, share)
            tape.emit(self.kernel, items, step, joins=(rows <= _FEW_ROWS) & self.has_room_to_join)
            tape.count(2 * y.count * depth * self.products)
        return y

    def _share(self, rows: int) -> tuple[int, Share]:
        panels, block_rows = self.panels.shape[0], minimum(rows, _BLOCK_ROWS)
        row_ns = self.matrix.depth / 8 * self.matrix.bits / 4 * (1 if self.rounded else 3)
        row_blocks = ceil_div(rows, _BLOCK_ROWS)
        size = split(row_blocks * panels, row_ns * maximum(block_rows, _FEW_ROWS)).size
        return row_blocks * ceil_div(panels, size), Share(rows, block_rows, panels, size)
