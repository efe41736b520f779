"""What the attention kernel and its lowering agree on."""

from typing import NamedTuple

from manylane.backends.cpu.parameters import Floats


class Strides(NamedTuple):
    """An operand of attention, in elements. A stride of zero broadcasts."""

    batch: int
    head: int
    row: int
    column: int


class AttentionStep(NamedTuple):
    q: Floats
    k: Floats
    v: Floats
    mask: Floats
    y: Floats
    q_at: Strides
    k_at: Strides
    v_at: Strides
    mask_at: Strides
    y_at: Strides
    heads: int
    queries: int
    keys: int
    depth: int
    width: int
    chunk: int
    scale: float
    zero_nans: int
