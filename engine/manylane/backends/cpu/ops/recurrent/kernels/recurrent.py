"""The recurrence of LSTM, GRU and RNN. `records.py` describes its blocks and its moves."""

from typing import Any, NamedTuple

import numpy as np

from manylane.backends.cpu.ops.products.kernels.counts import by_count
from manylane.backends.cpu.ops.quantization.kernels.dynamic import byte_levels
from manylane.backends.cpu.ops.recurrent.records import (
    GATES,
    KEPT,
    MOVES_PER_STEP,
    RESET,
    STATE_ROWS,
    RecurrentStep,
    Sequences,
    rows_at_once,
)
from manylane.backends.cpu.vectors import (
    LANES,
    TARGET,
    Floats,
    Pointer,
    Vector,
    address,
    clamp,
    fault,
    fma,
    inline,
    kernel,
    load,
    local,
    maximum,
    minimum,
    reduce_max,
    reduce_min,
    round_even,
    splat,
    store,
    typed,
)
from manylane.backends.cpu.vectors.elementary import sigmoid, tanh
from manylane.backends.cpu.vectors.entry import Entry

ROWS = rows_at_once(TARGET.registers)
CHAINS = 8  # independent sums that it takes to keep the multipliers busy
ROOM = 4 * ROWS


class Share(NamedTuple):
    """An item's direction, and its ranges of sequences and of blocks."""

    side: int
    row: int
    rows: int
    block: int
    blocks: int


class Block(NamedTuple):
    """Where a cell finds one block of one sequence. `kept` and `reset` are rows of its state."""

    driven: Any
    recalled: Any
    extras: Any
    kept: Any
    reset: Any


class Options(NamedTuple):
    clip: Any
    cell_clip: Any
    input_forget: int


def recur(cell: str, activation: str) -> Entry:
    """`extras` has three vectors a block: an LSTM's peepholes, or the biases of a GRU's state."""
    gates, moves, can_round = GATES[cell], MOVES_PER_STEP[cell], cell == "lstm"
    squash = tanh if activation == "tanh" else _relu
    advance = {"rnn": _rnn, "gru": _gru, "gru_reset_first": _gru_finish, "lstm": _lstm}[cell](
        squash
    )
    # Where the state is reset first, two gates come before that and the last one after it.
    late = 2 * (moves - 1)
    recall = _recaller(gates, late, gates - late)
    recall_early = _recaller(gates, 0, late) if late else recall

    @kernel
    def run_moves(item: int, lap: int, scratch: Pointer, p: RecurrentStep) -> int:
        shape = p.shape
        first, end = lap * p.span, min((lap + 1) * p.span, 1 + shape.steps * moves)
        share, sums = _find_share(item, shape), typed(scratch, np.float32)
        options, padded = Options(p.clip, p.cell_clip, shape.input_forget), shape.blocks * LANES
        own = p.states + (share.side * shape.batch + share.row) * STATE_ROWS * padded
        first_block = share.side * shape.blocks + share.block
        panels = p.weights + first_block * shape.hidden * gates * LANES
        if first == 0:
            for row in range(share.row, share.row + share.rows):
                if not 0 <= _length(p.lengths, row, shape) <= shape.steps:
                    return fault(_length(p.lengths, row, shape))
            _take_in(own, p.initial_h, share, shape)
            _take_in(own + KEPT * padded, p.initial_c, share, shape)
        for move in range(max(first, 1), end):
            step, part = divmod(move - 1, moves)
            time = shape.steps - 1 - step if share.side or shape.reverse else step
            before, after = step % 2 * padded, (step + 1) % 2 * padded
            is_early = late > 0 and part == 0
            if is_early:
                recall_early(sums, own + before, panels, share, shape, step % 2)
            else:
                seen = own + (RESET * padded if late else before)
                if can_round and shape.rounds:
                    rounded = sums + share.rows * share.blocks * gates * LANES
                    _round(rounded, seen, share, shape)
                    seen = rounded
                recall(sums, seen, panels, share, shape, step % 2)
            for index in range(share.rows):
                row = share.row + index
                place, output = _places(time, row, share.side, shape)
                for offset in range(share.blocks):
                    unit = (share.block + offset) * LANES
                    state = own + index * STATE_ROWS * padded + unit
                    block = Block(
                        p.driven + (place * shape.blocks * LANES + unit) * gates,
                        sums + (index * share.blocks + offset) * gates * LANES,
                        p.extras + (first_block + offset) * 3 * LANES
                        if address(p.extras)
                        else p.extras,
                        state + KEPT * padded,
                        state + RESET * padded,
                    )
                    h, shown = load(state + before), splat(np.float32(0))
                    if is_early:
                        _gru_start(block, h, options)
                        continue
                    if time < _length(p.lengths, row, shape):
                        h = shown = advance(block, h, options)
                    store(state + after, h)
                    store(p.y + output * shape.hidden + unit, shown, shape.hidden - unit)
        if end == 1 + shape.steps * moves:
            _hand_out(p.final_h, own + shape.steps % 2 * padded, share, shape)
            _hand_out(p.final_c, own + KEPT * padded, share, shape)
        return 0

    return run_moves


def _lstm(squash: Any) -> Any:
    @inline
    def advance(block: Block, h: Vector, options: Options) -> Vector:
        cell = load(block.kept)
        admit = _opening(block, 0, cell, options)
        keep = 1.0 - admit if options.input_forget else _opening(block, 2, cell, options)
        candidate = squash(_limit(_total(block, 3), options.clip))
        cell = _limit(fma(keep, cell, admit * candidate), options.cell_clip)
        store(block.kept, cell)
        return _opening(block, 1, cell, options) * squash(cell)

    return advance


def _gru(squash: Any) -> Any:
    @inline
    def advance(block: Block, h: Vector, options: Options) -> Vector:
        update, reset = _gate(block, 0, options), _gate(block, 1, options)
        recalled = load(block.recalled + 2 * LANES) + load(block.extras + 2 * LANES)
        total = fma(reset, recalled, load(block.driven + 2 * LANES))
        return fma(1.0 - update, squash(_limit(total, options.clip)), update * h)

    return advance


@inline
def _gru_start(block: Block, h: Vector, options: Options) -> None:
    store(block.kept, _gate(block, 0, options))
    store(block.reset, _gate(block, 1, options) * h)


def _gru_finish(squash: Any) -> Any:
    @inline
    def advance(block: Block, h: Vector, options: Options) -> Vector:
        update = load(block.kept)
        return fma(1.0 - update, squash(_limit(_total(block, 2), options.clip)), update * h)

    return advance


def _rnn(squash: Any) -> Any:
    return inline(lambda block, _, options: squash(_limit(_total(block, 0), options.clip)))


@inline
def _total(block: Block, gate: int) -> Vector:
    return load(block.driven + gate * LANES) + load(block.recalled + gate * LANES)


@inline
def _gate(block: Block, gate: int, options: Options) -> Vector:
    return sigmoid(_limit(_total(block, gate), options.clip))


@inline
def _opening(block: Block, gate: int, cell: Vector, options: Options) -> Vector:
    total = _total(block, gate)
    if address(block.extras):
        total = fma(load(block.extras + gate * LANES), cell, total)
    return sigmoid(_limit(total, options.clip))


@inline
def _limit(x: Vector, bound: Any) -> Vector:
    return clamp(x, -bound, bound)


@inline
def _relu(x: Vector) -> Vector:
    return maximum(0.0, x)


@inline
def _round(target: Floats, h: Floats, share: Share, shape: Sequences) -> None:
    """The share's states as DynamicQuantizeLinear over the whole batch would leave them."""
    padded, apart = shape.blocks * LANES, STATE_ROWS * shape.blocks * LANES
    lows = highs = splat(np.float32(0))
    for row in range(-share.row, shape.batch - share.row):
        for unit in range(0, shape.hidden, LANES):
            values = load(h + row * apart + unit, shape.hidden - unit)
            lows, highs = minimum(values, lows), maximum(values, highs)
    step, zero = byte_levels(reduce_min(lows), reduce_max(highs))
    for row in range(share.rows):
        for at in range(row * apart, row * apart + padded, LANES):
            code = clamp(round_even(load(h + at) / step) + zero, 0.0, 255.0)
            store(target + at, (code - zero) * step)


def _recaller(gates: int, first: int, count: int) -> Any:
    """The product of the hidden states and `count` of the gates' weights, into `sums`."""
    pitch, most_ways = gates * LANES, -(-CHAINS // count)

    @inline
    def multiply(
        rows: int, sums: Floats, h: Floats, weights: Floats, apart: Any, depth: int
    ) -> None:
        # A lone sequence has too few sums to hide their latency, so it splits them by depth.
        ways = most_ways if rows == 1 else 1
        totals = local(splat(np.float32(0)), ROOM)
        for index in range(rows * ways * count):
            totals[index] = splat(np.float32(0))
        whole = depth // ways * ways
        for unit in range(0, whole, ways):
            for way in range(ways):
                _add_unit(totals + way * count, rows, count, h + unit + way, apart[0], weights)
                weights += pitch
        for unit in range(whole, depth):
            _add_unit(totals, rows, count, h + unit, apart[0], weights)
            weights += pitch
        for row in range(rows):
            for gate in range(count):
                total = totals[row * count + gate]
                for way in range(1, ways):
                    total += totals[way * count + gate]
                store(sums + row * apart[1] + gate * LANES, total)

    multiply_rows = by_count(multiply, ROWS)

    @inline
    def recall(
        sums: Floats, h: Floats, panels: Floats, share: Share, shape: Sequences, backwards: int
    ) -> None:
        apart = STATE_ROWS * shape.blocks * LANES, share.blocks * pitch
        for index in range(share.blocks):
            # Going to and fro starts each pass on the weights that are still in the cache.
            block = share.blocks - 1 - index if backwards else index
            weights = panels + block * shape.hidden * pitch + first * LANES
            target = sums + block * pitch + first * LANES
            multiply_rows(share.rows, (target, h, weights, apart, shape.hidden))

    return recall


@inline
def _add_unit(totals: Any, rows: int, count: int, h: Floats, apart: int, weights: Floats) -> None:
    for gate in range(count):
        weight = load(weights + gate * LANES)
        for row in range(rows):
            totals[row * count + gate] = fma(h[row * apart], weight, totals[row * count + gate])


@inline
def _find_share(item: int, shape: Sequences) -> Share:
    rest, band = divmod(item, (shape.batch + ROWS - 1) // ROWS)
    side, part = divmod(rest, (shape.blocks + shape.chunk - 1) // shape.chunk)
    row, block = band * ROWS, part * shape.chunk
    return Share(
        side, row, min(ROWS, shape.batch - row), block, min(shape.chunk, shape.blocks - block)
    )


@inline
def _places(time: int, row: int, side: int, shape: Sequences) -> tuple[int, int]:
    """Which row of the input's share of the gates, and which row of the output."""
    if shape.batch_first:
        place = (row * shape.steps + time) * shape.directions + side
        return place, place
    place = (time * shape.batch + row) * shape.directions + side
    return place, (time * shape.directions + side) * shape.batch + row


@inline
def _length(lengths: Pointer, row: int, shape: Sequences) -> int:
    return typed(lengths, np.int32)[row] if address(lengths) else shape.steps


@inline
def _take_in(states: Floats, given: Floats, share: Share, shape: Sequences) -> None:
    for index in range(share.rows):
        start = _state_start(share.row + index, share.side, shape)
        for unit in range(share.block * LANES, (share.block + share.blocks) * LANES, LANES):
            value = (
                load(given + start + unit, shape.hidden - unit)
                if address(given)
                else splat(np.float32(0))
            )
            store(states + index * STATE_ROWS * shape.blocks * LANES + unit, value)


@inline
def _hand_out(final: Floats, states: Floats, share: Share, shape: Sequences) -> None:
    for index in range(share.rows if address(final) else 0):
        start = _state_start(share.row + index, share.side, shape)
        for unit in range(share.block * LANES, (share.block + share.blocks) * LANES, LANES):
            value = load(states + index * STATE_ROWS * shape.blocks * LANES + unit)
            store(final + start + unit, value, shape.hidden - unit)


@inline
def _state_start(row: int, side: int, shape: Sequences) -> int:
    place = row * shape.directions + side if shape.batch_first else side * shape.batch + row
    return place * shape.hidden
