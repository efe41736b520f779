"""The weight store: equal weights are kept once, at addresses that never change.

Weights live in blocks. A load *uses* the blocks that its weights are in until it is released, and
*holds* them while it is resident. Guarantees:

- A block that anyone holds is in memory, with its contents.
- A block that is used but not held is on disk, and its pages are back with the system. Holding it
  again reads it to the same address, so plans need not know that it was away.
- A block that nobody uses is gone from both, though not from the network cache.

Every method takes `lock` and may wait for the disk, so only the runtime's own threads call them.
"""

from __future__ import annotations

import mmap
import threading
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
from blake3 import blake3

from manylane.checkpoints import spend
from manylane.errors import OverloadedError
from manylane.executable.file import MappedFile
from manylane.graph import Array
from manylane.runtime.pages import Pages, round_up
from manylane.runtime.spill import SpillFile

ALIGNMENT = 64


class Block:
    __slots__ = ("holders", "in_memory", "nbytes", "users")

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.users = self.holders = 0
        self.in_memory = True


class PrivateBlock(Block):
    __slots__ = ("digests", "filled", "pages", "spot")

    def __init__(self, nbytes: int) -> None:
        super().__init__(round_up(nbytes, mmap.PAGESIZE))
        self.pages = Pages(self.nbytes)
        self.filled = 0
        self.digests: list[bytes] = []
        self.spot: int | None = None
        """Its offset in the spill file. It is written once, since weights never change."""


class MappedBlock(Block):
    """All the weights of an entry in the network cache, which are on disk from the start."""

    __slots__ = ("file",)

    def __init__(self, file: MappedFile, nbytes: int) -> None:
        super().__init__(nbytes)
        self.file = file

    def bring_in(self) -> None:
        try:
            self.file.bring_in()
        except OSError as error:
            cause = f"evicted weights could not be read back from the network cache: {error}"
            raise OverloadedError(cause) from error


class Weights:
    """One load's claim on the store."""

    __slots__ = ("blocks", "held", "nbytes", "slab")

    def __init__(self) -> None:
        self.blocks: set[Block] = set()
        self.nbytes = 0
        self.held = True
        self.slab: PrivateBlock | None = None
        """The page that its latest small weights share."""


class WeightStore:
    def __init__(self) -> None:
        self.spill = SpillFile()
        self.lock = threading.RLock()
        self._index: dict[bytes, tuple[PrivateBlock, int]] = {}

    def keep(self, weights: Weights, array: Array) -> Array:
        """Adds an array to a load that is being built, and gives the stored, read-only twin."""
        spend(array.nbytes)
        if array.dtype.hasobject:  # Strings are Python objects, which stay on Python's heap.
            kept = array.copy()
        else:
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            # A hash without known collisions, or one tenant could plant weights in another's model.
            digest = blake3(data.data).digest()
            with self.lock:
                block, offset = self._index.get(digest) or self._place(weights, digest, data)
                self._join(weights, block)
            kept = np.ndarray(array.shape, array.dtype, block.pages.bytes, offset)
        kept.flags.writeable = False
        return kept

    def map(self, file: MappedFile, nbytes: int) -> Weights:
        """A claim on weights that lie in a file, and count as `nbytes`."""
        weights = Weights()
        self._join(weights, MappedBlock(file, nbytes))
        return weights

    def share(self, original: Weights) -> Weights:
        """Another claim on the same blocks, which does not hold them yet."""
        weights = Weights()
        weights.blocks, weights.nbytes, weights.held = original.blocks, original.nbytes, False
        with self.lock:
            for block in weights.blocks:
                block.users += 1
        return weights

    def hold(self, weights: Weights) -> None:
        with self.lock:
            if not weights.held:
                self._read_back(weights.blocks)
                self._count_holder(weights, held=True)

    def evict(self, weights: Weights) -> None:
        """If the disk refuses, it raises, and the weights are still held."""
        with self.lock:
            if weights.held:
                self._write_out(block for block in weights.blocks if block.holders == 1)
                self._count_holder(weights, held=False)
                self._discard_idle(weights.blocks)

    def write_ahead(self, weights: Weights) -> None:
        """Makes a later eviction quick. If the disk refuses, that eviction will say so."""
        with self.lock, suppress(OverloadedError):
            self._write_out(weights.blocks)

    def release(self, weights: Weights) -> None:
        with self.lock:
            if weights.held:
                self._count_holder(weights, held=False)
            blocks, weights.blocks, weights.slab = weights.blocks, set(), None
            for block in blocks:
                block.users -= 1
                if not block.users and isinstance(block, PrivateBlock):
                    self._delete(block)
            # What only evicted loads still use goes to disk, or stays if the disk refuses it.
            with suppress(OverloadedError):
                self._write_out(block for block in blocks if block.users and not block.holders)
            self._discard_idle(blocks)

    def _place(self, weights: Weights, digest: bytes, data: Array) -> tuple[PrivateBlock, int]:
        if data.nbytes >= mmap.PAGESIZE:
            block = PrivateBlock(data.nbytes)
        elif weights.slab and weights.slab.filled + data.nbytes <= mmap.PAGESIZE:
            block = weights.slab
        else:
            block = weights.slab = PrivateBlock(mmap.PAGESIZE)
        offset = block.filled
        block.pages.bytes[offset : offset + data.nbytes] = data
        block.filled += round_up(data.nbytes, ALIGNMENT)
        block.digests.append(digest)
        self._index[digest] = block, offset
        return block, offset

    def _join(self, weights: Weights, block: Block) -> None:
        if block not in weights.blocks:
            self._read_back([block])
            block.users += 1
            block.holders += 1
            weights.blocks.add(block)
            weights.nbytes += block.nbytes

    def _count_holder(self, weights: Weights, *, held: bool) -> None:
        weights.held = held
        for block in weights.blocks:
            block.holders += 1 if held else -1

    def _read_back(self, blocks: Iterable[Block]) -> None:
        """Blocks that are neighbours on disk take one read, and so one wait for the GIL."""
        away = [block for block in blocks if not block.in_memory]
        runs: dict[int, list[Array]] = {}
        start = end = -1
        for block in away:
            if isinstance(block, MappedBlock):
                block.bring_in()
            elif isinstance(block, PrivateBlock) and block.spot is not None:
                start, end = start if block.spot == end else block.spot, block.spot + block.nbytes
                runs.setdefault(start, []).append(block.pages.bytes)
        for start, arrays in runs.items():
            self.spill.read(start, *arrays)
        for block in away:
            block.in_memory = True

    def _write_out(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            if isinstance(block, PrivateBlock) and block.spot is None:
                block.spot = self.spill.write(block.pages.bytes)

    def _discard_idle(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            if block.in_memory and not block.holders:
                if isinstance(block, MappedBlock):
                    block.file.drop_pages()
                    block.in_memory = False
                elif isinstance(block, PrivateBlock) and block.spot is not None:
                    block.pages.discard()
                    block.in_memory = False

    def _delete(self, block: PrivateBlock) -> None:
        """Its pages are unmapped when the last array that views them is dropped."""
        for digest in block.digests:
            del self._index[digest]
        if block.spot is not None:
            self.spill.free(block.spot, block.nbytes)
            block.spot = None
