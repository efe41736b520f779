"""What the kernels for computed operands and their lowering agree on."""

from typing import NamedTuple

from manylane.backends.cpu.parameters import Floats, Ints, Pointer

PACKED_VECTORS = (2, 4)
"""A computed matrix is packed for the tile that best suits one of these widths."""
FEW = 4
"""The most rows, or columns, of a product that is not worth packing."""


class Sizes(NamedTuple):
    """One product. Its long side is cut into `blocks` of `block`, and an item has `chunk` such."""

    rows: int
    depth: int
    columns: int
    block: int
    blocks: int
    chunk: int
    total: int


class ThinStep(NamedTuple):
    a: Floats
    a_batch: Ints
    b: Floats
    b_batch: Ints
    y: Floats
    sizes: Sizes


class RefillStep(NamedTuple):
    """`numbers` are int32 and count the `weights` from one. Zero stands for zero."""

    weights: Floats
    numbers: Pointer
    y: Floats
    length: int
    chunk: int
