"""Looking up rows in a table of block weights."""

import numpy as np

from manylane.backends.cpu.ops.blocks.records import TableStep
from manylane.backends.cpu.vectors import address, item_range, kernel, typed


@kernel
def decode(item: int, p: TableStep) -> None:
    """An index that is out of range gives zeros."""
    blocks, mask = (p.width + p.block - 1) // p.block, (1 << p.bits) - 1
    for at in item_range(item, p.chunk, p.lookups):
        row = p.indices[at] if p.index_bytes == 8 else typed(p.indices, np.int32)[at]
        row, y = row + p.rows * (row < 0), p.y + at * p.width
        if not 0 <= row < p.rows:
            for column in range(p.width):
                y[column] = 0.0
            continue
        codes = p.codes + row * (p.width * p.bits // 8)
        for block in range(blocks):
            zero = np.int64(p.zeros[row * blocks + block]) if address(p.zeros) else p.middle
            scale = p.scales[row * blocks + block]
            for column in item_range(block, p.block, p.width):
                code = np.int64(codes[column * p.bits >> 3]) >> (column * p.bits & 7) & mask
                y[column] = np.float32(code - zero) * scale
