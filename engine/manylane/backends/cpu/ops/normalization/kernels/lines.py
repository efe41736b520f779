"""Operators that scale each line of a tensor by its own statistics: softmax and the norms.

All of them summarize a line as a centre (its peak, its mean or zero) and a total of terms about
that centre, and then apply the two. A row is read along its lanes, and its statistics are the same
in every lane. Columns are read side by side, one in each lane.

LogSoftmax keeps its total less one, which is the peak's own term, or a small rest would round away.
"""

from typing import Any, NamedTuple

import numpy as np

from manylane.backends.cpu.ops.normalization.records import (
    APPLY,
    KINDS,
    SUMMARIZE,
    WHOLE,
    Lines,
    LinesStep,
)
from manylane.backends.cpu.vectors import (
    LANES,
    Floats,
    Pointer,
    Vector,
    first_lanes,
    fma,
    inline,
    kernel,
    load,
    magnitude,
    maximum,
    reduce_any,
    reduce_max,
    reduce_sum,
    splat,
    sqrt,
    store,
    typed,
    where,
)
from manylane.backends.cpu.vectors.elementary import LOG2_E, exp2_negative
from manylane.backends.cpu.vectors.entry import Entry
from manylane.backends.cpu.vectors.special import log1p

SOFTMAX, LOG_SOFTMAX, LAYER, RMS, L1, L2 = range(len(KINDS))
PEAK, SUM, SQUARES, MAGNITUDES, POWERS, PEAKS, LESSER_POWERS = range(7)

LOWEST = float(np.finfo(np.float32).min)  # a finite peak keeps a piece of only -inf from being NaN
SHORT_ROW = 9  # up to here, turning rows into columns costs less than reducing across lanes
TURNED_ROWS = 64


class Line(NamedTuple):
    """`length` elements of a row, or of each of `width` columns, as vectors `stride` apart."""

    is_row: bool
    length: int
    stride: int
    width: int


class Finish(NamedTuple):
    """What the output needs besides the statistics. `saved` has room for a piece."""

    scale: Any
    bias: Any
    epsilon: Any
    saved: Any


def normalize(kind: str) -> Entry:
    method = KINDS.index(kind)
    has_columns = method not in (LAYER, RMS)

    @kernel
    def normalize_lines(item: int, scratch: Pointer, p: LinesStep) -> None:
        lines = p.lines
        first, end = item * lines.chunk, min(lines.tasks, (item + 1) * lines.chunk)
        finish = Finish(p.scale, p.bias, p.epsilon, typed(scratch, np.float32))
        if has_columns and lines.inner > 1:
            _run_tasks(method, False, p.x, p.y, p.summaries, finish, lines, first, end)
        elif has_columns and lines.length <= SHORT_ROW:
            _run_short_rows(method, p.x, p.y, finish, lines.length, first, end)
        else:
            _run_tasks(method, True, p.x, p.y, p.summaries, finish, lines, first, end)

    return normalize_lines


@inline
def _run_tasks(
    method: int,
    is_row: bool,
    x: Floats,
    y: Floats,
    summaries: Floats,
    finish: Finish,
    lines: Lines,
    first: int,
    end: int,
) -> None:
    length, inner, pieces = lines.length, lines.inner, lines.pieces
    groups = (inner + LANES - 1) // LANES
    for task in range(first, end):
        index, piece = (task, 0) if pieces == 1 else divmod(task, pieces)
        outer, group = (index, 0) if is_row else divmod(index, groups)
        start = piece * lines.piece
        at = (outer * length + start) * inner + group * LANES
        count = min(lines.piece, length - start)
        line = Line(is_row, count, LANES if is_row else inner, inner - group * LANES)
        if lines.phase == APPLY:
            centre, total = _merge(method, summaries + 2 * LANES * index * pieces, lines)
            if method == SOFTMAX:
                _fold(POWERS, x + at, line, centre, finish.saved)
        else:
            centre, total = summarize(method, x + at, line, finish.saved)
        if lines.phase == SUMMARIZE:
            store(summaries + 2 * LANES * task, centre)
            store(summaries + 2 * LANES * task + LANES, total)
        else:
            # A row's last vector may run into the item's later rows, which overwrite it.
            room = (end - task) * length if lines.phase == WHOLE else count
            factor = _factor(method, total, length, finish.epsilon)
            _apply(method, x + at, y + at, line, centre, factor, finish, start, room)


@inline
def _run_short_rows(
    method: int, x: Floats, y: Floats, finish: Finish, length: int, first: int, end: int
) -> None:
    turned, line = finish.saved + SHORT_ROW * LANES, Line(False, length, TURNED_ROWS, LANES)
    for row in range(first, end, TURNED_ROWS):
        count = min(TURNED_ROWS, end - row)
        for at in range(length):
            # What scratch holds in the spare lanes may be denormal, and so very slow.
            store(turned + at * TURNED_ROWS + (count - 1 & -LANES), splat(np.float32(0)))
            _copy_strided(turned + at * TURNED_ROWS, 1, x + row * length + at, length, count)
        for column in range(0, count, LANES):
            place = turned + column
            centre, total = summarize(method, place, line, finish.saved)
            factor = _factor(method, total, length, finish.epsilon)
            _apply(method, place, place, line, centre, factor, finish, 0, 0)
        for at in range(length):
            _copy_strided(y + row * length + at, length, turned + at * TURNED_ROWS, 1, count)


@inline
def _copy_strided(target: Floats, to_step: int, source: Floats, step: int, count: int) -> None:
    if count == TURNED_ROWS:
        for at in range(TURNED_ROWS):
            target[at * to_step] = source[at * step]
    else:
        for at in range(count):
            target[at * to_step] = source[at * step]


@inline
def summarize(method: int, x: Floats, line: Line, saved: Floats) -> tuple[Vector, Vector]:
    centre = splat(np.float32(0))
    if method in (SOFTMAX, LOG_SOFTMAX):
        centre = _fold(PEAK, x, line, centre, saved)
        if method == SOFTMAX:
            return centre, _fold(POWERS, x, line, centre, saved)
        ties = _fold(PEAKS, x, line, centre, saved) - 1.0
        return centre, ties + _fold(LESSER_POWERS, x, line, centre, saved)
    if method == LAYER:
        total = _fold(SUM, x, line, centre, saved)
        mean = total / line.length
        if line.is_row:
            # Squares about zero need not wait for the mean. They will do if it is small enough
            # that taking it out afterwards costs no more than one bit.
            squares, excess = _fold(SQUARES, x, line, centre, saved), total * mean
            if not reduce_any(~(excess + excess < squares) | (squares == np.inf)):
                return mean, squares - excess
        centre = mean
    return centre, _fold(MAGNITUDES if method == L1 else SQUARES, x, line, centre, saved)


@inline
def _merge(method: int, summaries: Floats, lines: Lines) -> tuple[Vector, Vector]:
    """The summary of a line, from those of its pieces."""
    is_softmax = method in (SOFTMAX, LOG_SOFTMAX)
    origin = centre = load(summaries)
    total = shift = peaks = splat(np.float32(0))
    for piece in range(lines.pieces):
        own = load(summaries + 2 * LANES * piece)
        centre = maximum(own, centre)
        shift += (own - origin) * min(lines.piece, lines.length - piece * lines.piece)
    if not is_softmax:
        centre = origin + shift / lines.length
    for piece in range(lines.pieces):
        distance = load(summaries + 2 * LANES * piece) - centre
        own = load(summaries + 2 * LANES * piece + LANES)
        if method == SOFTMAX:
            total += own * exp2_negative(distance * LOG2_E)
        elif method == LOG_SOFTMAX:
            total += where(distance == 0.0, own, (own + 1.0) * exp2_negative(distance * LOG2_E))
            peaks = where(distance == 0.0, peaks + 1.0, peaks)
        else:
            count = min(lines.piece, lines.length - piece * lines.piece)
            total += own + distance * distance * count
    return centre, total + (peaks - 1.0) if method == LOG_SOFTMAX else total


@inline
def _fold(term: int, x: Floats, line: Line, centre: Vector, saved: Floats) -> Vector:
    """The peak or a sum over a line. Powers are also saved, vector after vector."""
    a = b = c = d = splat(np.float32(LOWEST if term == PEAK else 0))
    full = line.length // LANES if line.is_row else line.length if line.width >= LANES else 0
    stride = line.stride
    for _ in range(full // 4):
        a = _add(term, a, load(x), centre, saved)
        b = _add(term, b, load(x + stride), centre, saved + LANES)
        c = _add(term, c, load(x + 2 * stride), centre, saved + 2 * LANES)
        d = _add(term, d, load(x + 3 * stride), centre, saved + 3 * LANES)
        x, saved = x + 4 * stride, saved + 4 * LANES
    a = maximum(maximum(a, b), maximum(c, d)) if term == PEAK else (a + b) + (c + d)
    for index in range(full // 4 * 4, _vectors(line)):
        count = line.length - index * LANES if line.is_row else line.width
        if count >= LANES:
            a = _add(term, a, load(x), centre, saved)
        else:
            a = where(first_lanes(count), _add(term, a, load(x, count), centre, saved), a)
        x, saved = x + stride, saved + LANES
    return splat(reduce_max(a) if term == PEAK else reduce_sum(a)) if line.is_row else a


@inline
def _add(term: int, total: Vector, x: Vector, centre: Vector, saved: Floats) -> Vector:
    if term == PEAK:
        return maximum(x, total)
    if term == SQUARES:
        return fma(x - centre, x - centre, total)
    if term == PEAKS:
        return where(x - centre == 0.0, total + 1.0, total)
    if term == LESSER_POWERS:
        return where(x - centre == 0.0, total, total + exp2_negative((x - centre) * LOG2_E))
    if term == POWERS:
        x = exp2_negative((x - centre) * LOG2_E)
        store(saved, x)
    return total + (magnitude(x) if term == MAGNITUDES else x)


@inline
def _factor(method: int, total: Vector, length: int, epsilon: float) -> Vector:
    if method == SOFTMAX:
        return 1.0 / total
    if method == LOG_SOFTMAX:
        return log1p(total)
    if method in (LAYER, RMS):
        return 1.0 / sqrt(total / length + epsilon)
    return where(total == 0.0, np.inf, total if method == L1 else sqrt(total))


@inline
def _apply(
    method: int,
    x: Floats,
    y: Floats,
    line: Line,
    centre: Vector,
    factor: Vector,
    finish: Finish,
    start: int,
    room: int,
) -> None:
    full = line.length // LANES if line.is_row else line.length if line.width >= LANES else 0
    for pair in range(full // 2):
        for side in range(2):
            index = 2 * pair + side
            at = index * line.stride
            store(y + at, _result(method, x + at, index, LANES, centre, factor, finish, start))
    for index in range(full // 2 * 2, _vectors(line)):
        at = index * line.stride
        count = line.length - at if line.is_row else line.width
        result = _result(method, x + at, index, count, centre, factor, finish, start)
        store(y + at, result, room - at if line.is_row else count)


@inline
def _result(
    method: int,
    x: Floats,
    index: int,
    count: int,
    centre: Vector,
    factor: Vector,
    finish: Finish,
    start: int,
) -> Vector:
    if method == SOFTMAX:
        return load(finish.saved + index * LANES) * factor
    if method == LOG_SOFTMAX:
        return load(x, count) - centre - factor
    if method in (L1, L2):  # a tiny norm has no reciprocal
        return load(x, count) / factor
    normal, at = (load(x, count) - centre) * factor, start + index * LANES
    if method == LAYER:
        return fma(normal, load(finish.scale + at, count), load(finish.bias + at, count))
    return normal * load(finish.scale + at, count)


@inline
def _vectors(line: Line) -> int:
    return (line.length + LANES - 1) // LANES if line.is_row else line.length
