"""Convolutions whose weights are computed.

The layer is lowered as if its weights were the constants 1, 2, 3 and so on. Packing float32 only
moves them about, so what it gives is a table by which each run packs the real ones.
"""

from __future__ import annotations

import copy
import functools
import math
from typing import Any

import numpy as np

from manylane.backends.cpu.ops.computed.records import RefillStep
from manylane.backends.cpu.ops.products.fusion import fuse_linear
from manylane.backends.cpu.workload import FLOAT, CpuWorkload, Settings
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape, split
from manylane.backends.native.workload import Fusion
from manylane.graph import Layer, Links, Tensor
from manylane.tracing import all_of, require

_MOST_WEIGHTS = 2**24
"""As far as float32 counts."""


class ComputedConvolution(CpuWorkload):
    def __init__(self, layer: Layer, settings: Settings, shape: tuple[int, ...]) -> None:
        super().__init__(layer, settings)
        numbers = np.arange(1, math.prod(shape) + 1, dtype=FLOAT).reshape(shape)
        inputs: list[Tensor | None] = [layer.operand(0), Tensor.constant(numbers)]
        twin = Layer(layer.op, inputs, layer.outputs, layer.attributes, layer.name)
        fusion = fuse_linear(twin, Links([twin], twin.outputs))
        assert fusion
        self.shape, self.numbered = shape, fusion.build(twin, Settings(self.target))
        self.kernel = self.use("refill.refill")
        self.kernels += self.numbered.kernels
        self.tables: list[tuple[Operand, Operand]] = []
        for packed in self.numbered.weights:
            if packed.dtype in (FLOAT, np.uint8):  # panels are bytes
                self.tables.append((packed, self.keep(packed.array.view(FLOAT).astype(np.int32))))
                packed.value, packed.places = None, ()
            else:
                self.weights.append(packed)

    def arrange(self, tape: Tape, x: Operand, weights: Operand) -> Any:
        require(
            len(weights.shape) == len(self.shape)
            and all_of(a == b for a, b in zip(weights.shape, self.shape, strict=True)),
            lambda: f"the weight has shape {list(weights.shape)}, not {list(self.shape)}",
        )
        stand_ins = {id(each): each for each in (*self.kernels, *self.weights)}
        for packed, table in self.tables:
            y = stand_ins[id(packed)] = tape.allocate(packed.shape, packed.dtype)
            items, chunk = split(table.count, 1)
            tape.emit(self.kernel, items, RefillStep(weights, table, y, table.count, chunk))
        # A copy that has this run's weights wherever the original has its numbers.
        filled = copy.deepcopy(self.numbered, stand_ins)
        return filled.arrange(tape, x, weights.view(self.shape), None, None, None)


def fuse_computed(layer: Layer, links: Links) -> Fusion | None:
    if layer.op not in ("Conv", "ConvTranspose") or layer.output.dtype != FLOAT or layer.input(2):
        return None
    dims = layer.operand(1).shape or ()
    shape, groups = tuple(n for n in dims if isinstance(n, int)), layer.attributes["group"]
    if shape != dims or not 3 <= len(shape) <= 5 or not 0 < math.prod(shape) <= _MOST_WEIGHTS:
        return None
    if not layer.attributes["channels_last"] or groups <= 0 or shape[0] % groups:
        return None
    build = functools.partial(ComputedConvolution, shape=shape)
    return Fusion([layer], layer.op, layer.operands, layer.outputs, layer.attributes, build)
