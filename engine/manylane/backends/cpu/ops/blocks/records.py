"""What the kernels for block weights and their lowering agree on.

A product's depth is cut into *groups* of 16 or 32. A *staged* row has for each group its values,
as bytes or floats, and then two floats: what a unit of them is worth, and the worth of their sum
times minus the middle code. That is all that weights which are centred there need.

A *panel* has two vectors of columns. It starts with their biases. Then for each group come their
codes, 32 bits of a column at a time as the model has them, their scales, and perhaps their zero
points over the middle code. *Narrow* scales and zero points are bfloat16, both vectors in one.
"""

from typing import NamedTuple

from manylane.backends.cpu.parameters import Floats, Ints, Pointer, Routine

BITS = (4, 8)
HALF_GROUP = 16


class Groups(NamedTuple):
    number: int
    length: int
    staged_bytes: int
    packed_bytes: int
    is_narrow: int
    has_zeros: int


class StageStep(NamedTuple):
    """With `gains`, each row is first divided by its root mean square."""

    x: Floats
    gains: Floats
    epsilon: float
    y: Pointer
    rows: int
    chunk: int
    depth: int
    groups: Groups


class Share(NamedTuple):
    """How a product is cut into work items."""

    rows: int
    block_rows: int
    panels: int
    block_panels: int


class BlocksStep(NamedTuple):
    """With a `gate`, a panel's result is that activation of its first vector times its second."""

    x: Pointer
    weights: Pointer
    residual: Floats
    y: Floats
    columns: int
    gate: Routine
    groups: Groups
    share: Share


class TableStep(NamedTuple):
    """Without `zeros`, which are a byte for each block, codes are centred on `middle`."""

    codes: Pointer
    scales: Floats
    zeros: Pointer
    indices: Ints
    y: Floats
    index_bytes: int
    lookups: int
    chunk: int
    rows: int
    width: int
    block: int
    bits: int
    middle: int
