"""Packing computed weights by a table of where each belongs."""

import numpy as np

from manylane.backends.cpu.ops.computed.records import RefillStep
from manylane.backends.cpu.vectors import item_range, kernel, typed


@kernel
def refill(item: int, p: RefillStep) -> None:
    numbers = typed(p.numbers, np.int32)
    for at in item_range(item, p.chunk, p.length):
        p.y[at] = p.weights[numbers[at] - 1] if numbers[at] else np.float32(0)
