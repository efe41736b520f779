"""Copying a whole tensor."""

from manylane.backends.cpu.vectors import Pointer, copy_bytes, kernel


@kernel
def copy(item: int, x: Pointer, y: Pointer, nbytes: int, chunk: int) -> None:
    start = item * chunk
    copy_bytes(y + start, x + start, min(chunk, nbytes - start))
