"""What the kernels of reductions and their lowering agree on."""

from typing import NamedTuple


class Middle(NamedTuple):
    """What a reduction's kernel needs besides its tiles. `elements` counts the whole input."""

    inner: int
    span: int
    segments: int
    elements: int
