"""Packed matrices, for any workload that multiplies by one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from manylane.backends.cpu.ops.products.records import Ending, Matrices, MultiplyStep
from manylane.backends.cpu.toolchain.kernel import Kernel
from manylane.backends.cpu.weights.formats import Format, Tile
from manylane.backends.cpu.weights.panels import Panels, divide, lay_out
from manylane.backends.cpu.workload import CpuWorkload
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape
from manylane.graph import Array
from manylane.tracing import ceil_div, when

_PLAIN = Ending()


def sweep_for(owner: CpuWorkload, kind: Format, columns: int) -> tuple[Tile, Kernel]:
    """The best tile for so many columns, and the routine that multiplies with it."""
    tile = kind.best_tile(owner.target, columns)
    name, options = kind.kernel(tile)
    return tile, owner.use(name, **options)


def keep_panels(
    owner: CpuWorkload, kind: Format, weights: Array, header: Mapping[int, Array]
) -> tuple[Panels, Operand]:
    """Packs [groups, segments, run, columns] as a weight of `owner`."""
    panels = lay_out(kind, *sweep_for(owner, kind, weights.shape[-1]), weights.shape[1:])
    return panels, owner.keep(panels.pack(weights, header))


class PackedMatrix:
    """Weights of shape [groups, depth, columns], with header rows such as `{BIAS: bias}`."""

    def __init__(
        self,
        owner: CpuWorkload,
        weights: Array,
        header: Mapping[int, Array],
        ending: Ending = _PLAIN,
    ) -> None:
        self.groups, self.depth, self.columns = weights.shape
        self.kernel, self.ending = owner.use("matrices.multiply"), ending
        self.panels, self.weights = keep_panels(owner, Format.FLOAT32, weights[:, None], header)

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
            self.ending,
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
    ending: Ending = _PLAIN,
    batch: Sequence[int] | None = None,
) -> None:
    """`operands` are x, weights, y and the residual; `strides` lie between the rows of x and of
    y; `distances` between the groups of x, of the weights (in bytes) and of y. Groups of x
    that are not evenly spaced have a `batch` table.
    """
    x, weights, y, residual = operands
    for _ in when(groups * rows * panels.columns):
        block_rows, shape = divide(panels, rows, groups, strides[1])
        blocks = ceil_div(rows, block_rows)
        layout = Matrices(rows, block_rows, blocks, strides[0], *distances)
        step = MultiplyStep(x, batch, weights, residual, y, layout, shape, ending)
        tape.emit(kernel, groups * blocks * shape.panel_blocks, step)
