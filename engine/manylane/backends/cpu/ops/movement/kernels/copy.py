"""Copying a whole tensor."""

from manylane.backends.cpu.ops.movement.records import CopyStep
from manylane.backends.cpu.vectors import copy_bytes, kernel


@kernel
def copy(item: int, p: CopyStep) -> None:
    start = item * p.chunk
    copy_bytes(p.y + start, p.x + start, min(p.chunk, p.nbytes - start))
