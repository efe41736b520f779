"""The form in which a chain of elementwise operations reaches its kernel.

A chain is a list of instructions, each a small kernel that runs over one block of elements. Blocks
stay in the first-level cache, so the chain makes one pass over memory, and a new chain compiles
nothing. Values live in numbered registers: the inputs, the output, the constants, temporaries.
"""

from typing import NamedTuple

from manylane.backends.cpu.ops.movement.records import Tiles
from manylane.backends.cpu.parameters import Ints, Pointer

BLOCK = 1024
"""The elements that a register's own buffer holds."""
STEP = 32
"""The elements that an instruction takes at once. Shorter blocks are copied out to that length."""
BUFFER_BYTES = 8 * BLOCK + 192
"""With room to fill past the end, which also keeps buffers out of each other's cache sets."""

# An instruction: its kernel, its length in words, the register it writes, and those it reads.
KERNEL, LENGTH, RESULT, OPERANDS = range(4)

# A register: where the block is, a mask for positions (zero if all its elements are the same),
# and the offset in the input that its buffer was last filled from.
PLACE, MASK, ORIGIN, REGISTER_WORDS = range(4)


class Counts(NamedTuple):
    inputs: int
    constants: int
    registers: int
    instructions: int


class ChainStep(NamedTuple):
    operands: Ints
    layouts: Ints
    counts: Counts
    constants: Ints
    program: Ints
    tiles: Tiles


class LookupStep(NamedTuple):
    x: Pointer
    y: Pointer
    table: Pointer
    changes: Pointer
    length: int
    chunk: int
