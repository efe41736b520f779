"""Packed float32 matrices, for any workload that multiplies by one."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from manylane.backends.cpu.lowering.bounds import UNBOUNDED
from manylane.backends.cpu.lowering.panels import Panels, ceil, choose_tile, divide, pack
from manylane.backends.cpu.machine.kernel import Kernel
from manylane.backends.cpu.products import Matrices, Sweep
from manylane.backends.cpu.tape import Operand, Tape
from manylane.backends.cpu.workload import NativeWorkload
from manylane.graph import Array


class PackedMatrix:
    """Weights of shape [groups, depth, columns], with header rows such as `{BIAS: bias}`."""

    def __init__(
        self,
        owner: NativeWorkload,
        weights: Array,
        header: Mapping[int, Array],
        activation: str = "none",
        bounds: tuple[float, float] = UNBOUNDED,
    ) -> None:
        self.groups, self.depth, self.columns = weights.shape
        tile = choose_tile(owner.target, self.columns)
        self.panels, packed = pack(weights[:, None], tile, "float32", header)
        self.weights, self.bounds = owner.keep(packed), bounds
        self.kernel = owner.use(
            "product.matrices", rows=tile.rows, vectors=tile.vectors, activation=activation
        )

    def multiply(
        self, tape: Tape, x: Operand, y: Operand, rows: int, residual: Operand | None = None
    ) -> None:
        """[rows, groups, depth] to [rows, groups, columns]. The caller has checked the sizes."""
        strides = self.groups * self.depth, self.groups * self.columns
        places = self.depth, self.panels.nbytes, self.columns
        operands = x, self.weights, y, residual
        emit_products(
            tape,
            self.kernel,
            self.panels,
            self.groups,
            rows,
            strides,
            places,
            operands,
            self.bounds,
        )


def emit_products(
    tape: Tape,
    kernel: Kernel,
    panels: Panels,
    groups: int,
    rows: int,
    strides: tuple[int, int],
    distances: tuple[int, int, int],
    operands: tuple[Operand, Operand, Operand, Operand | None],
    bounds: tuple[float, float] = UNBOUNDED,
    x_offsets: Operand | None = None,
) -> None:
    """`operands` are x, weights, y and the residual; `strides` lie between the rows of x and of
    y; `distances` between the groups of x, of the weights (in bytes) and of y.
    """
    if not (groups and rows and panels.columns):
        return
    items, layout, shape = _arrange(panels, groups, rows, strides, distances)
    x, weights, y, residual = operands
    tape.emit(
        kernel,
        items,
        x=x,
        x_offsets=x_offsets,
        weights=weights,
        residual=residual,
        y=y,
        layout=layout,
        shape=shape,
        low=bounds[0],
        high=bounds[1],
    )


@functools.lru_cache(maxsize=64)  # a network's blocks repeat their shapes
def _arrange(
    panels: Panels,
    groups: int,
    rows: int,
    strides: tuple[int, int],
    distances: tuple[int, int, int],
) -> tuple[int, Matrices, Sweep]:
    block_rows, shape = divide(panels, rows, groups, strides[1])
    blocks = ceil(rows, block_rows)
    layout = Matrices(rows, block_rows, blocks, strides[0], *distances)
    return groups * blocks * shape.panel_blocks, layout, shape
