"""What the attention kernel and its lowering agree on."""

from typing import NamedTuple


class Strides(NamedTuple):
    """An operand of attention, in elements. A stride of zero broadcasts."""

    batch: int
    head: int
    row: int
    column: int
