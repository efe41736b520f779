"""Loops that show what one core can do at best."""

import numpy as np

from manylane.backends.cpu.vectors import LANES, fma, load, local, reduce_sum, splat, typed
from manylane.backends.cpu.vectors.entry import routine

CHAINS = 12


@routine
def multiply(memory: int, turns: int, _: int, __: int) -> int:
    """Gives the operations done."""
    x, sums = typed(memory, np.float32), local(splat(np.float32(0)), CHAINS)
    factor = load(x)
    for chain in range(CHAINS):
        sums[chain] = load(x + chain)
    for _turn in range(turns):
        for chain in range(CHAINS):
            sums[chain] = fma(factor, factor, sums[chain])
    for chain in range(CHAINS):
        x[chain] = reduce_sum(sums[chain])
    return 2 * LANES * CHAINS * turns


@routine
def read(memory: int, nbytes: int, _: int, __: int) -> int:
    """Gives the bytes read."""
    x, total = typed(memory, np.int32), splat(np.int32(0))
    for at in range(0, nbytes // 4, LANES):
        total ^= load(x + at)
    x[0] = reduce_sum(total)
    return nbytes
