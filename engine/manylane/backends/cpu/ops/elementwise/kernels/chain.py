"""Runs a chain of elementwise instructions block by block, and does the broadcasting for them."""

import numpy as np

from manylane.backends.cpu.ops.elementwise.records import (
    BUFFER_BYTES,
    KERNEL,
    LENGTH,
    MASK,
    ORIGIN,
    PLACE,
    REGISTER_WORDS,
    STEP,
    ChainStep,
)
from manylane.backends.cpu.ops.movement.kernels.rows import (
    copy_rows,
    fill_beyond,
    locate,
    repeated_word,
)
from manylane.backends.cpu.ops.movement.records import Tiles
from manylane.backends.cpu.vectors import (
    Ints,
    Pointer,
    address,
    copy_bytes,
    inline,
    item_range,
    kernel,
    typed,
)
from manylane.backends.cpu.vectors.entry import call_routine, resolve


@inline
def _spread(buffer: Pointer, x: Pointer, layout: Ints, tiles: Tiles, rows: int) -> int:
    """Writes out a block of an input that is broadcast, and gives the mask to read it with."""
    size, down, across = layout[0], layout[1], layout[2]
    row_bytes = tiles.columns * size
    if across:
        copy_rows(buffer, row_bytes, x, 0, tiles.height, row_bytes)
    elif down and row_bytes <= 16:
        for row in range(rows):
            words = typed(buffer + row * row_bytes, np.int64)
            words[0] = words[1] = repeated_word(x + row * size, size)
    elif down:
        for row in range(rows):
            fill_beyond(buffer + row * row_bytes, repeated_word(x + row * size, size), row_bytes)
    else:
        fill_beyond(buffer, repeated_word(x, size), STEP * size)
    return -1 if across or down else 0


@kernel
def chain(item: int, scratch: Pointer, bases: Ints, p: ChainStep) -> None:
    """A block is whole rows, or part of one. `operands` are the inputs and then the output.

    Each has three words in `layouts`: the size of an element, and whether it changes from row to
    row and from column to column. One that does both is used where it is.
    """
    counts = p.counts
    output = counts.inputs
    registers = typed(scratch + counts.registers * BUFFER_BYTES, np.int64)
    offsets = registers + counts.registers * REGISTER_WORDS
    for number in range(counts.registers):
        register, buffer = registers + number * REGISTER_WORDS, scratch + number * BUFFER_BYTES
        register[PLACE], register[MASK], register[ORIGIN] = address(buffer), -1, -1
        if output < number <= output + counts.constants:
            fill_beyond(buffer, p.constants[number - output - 1], 8 * STEP)
            register[MASK] = 0
    for tile in item_range(item, p.tiles.chunk, p.tiles.total):
        rows, columns = locate(p.tiles, tile, offsets, output + 1)
        count = rows * columns
        for number in range(output + 1):
            register, buffer = registers + number * REGISTER_WORDS, scratch + number * BUFFER_BYTES
            x, layout = resolve(p.operands[number], bases) + offsets[number], p.layouts + 3 * number
            if layout[1] and layout[2]:
                register[PLACE] = address(x if count >= STEP else buffer)
                if count < STEP and number < output:
                    copy_bytes(buffer, x, count * layout[0])
            elif register[ORIGIN] != offsets[number]:
                register[ORIGIN] = offsets[number]
                register[MASK] = _spread(buffer, x, layout, p.tiles, rows)
        instruction = p.program
        for _ in range(counts.instructions):
            words = address(instruction), address(registers), max(count, STEP), count
            call_routine(instruction[KERNEL], *words)
            instruction += instruction[LENGTH]
        if count < STEP:
            y = resolve(p.operands[output], bases) + offsets[output]
            copy_bytes(y, scratch + output * BUFFER_BYTES, count * p.layouts[3 * output])
