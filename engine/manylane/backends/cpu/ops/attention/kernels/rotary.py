"""Rotary positions: turning pairs of a head's features by angles that depend on its position."""

from manylane.backends.cpu.ops.attention.rotary.records import RotaryStep
from manylane.backends.cpu.vectors import LANES, Floats, inline, item_range, kernel, load, store


@kernel
def rotate(item: int, p: RotaryStep) -> None:
    outer, middle, inner = p.outer, p.middle, p.inner
    rest, k = divmod(item * p.chunk, inner.length)
    i, j = divmod(rest, middle.length)
    for row in item_range(item, p.chunk, outer.length * middle.length * inner.length):
        x = p.x + (p.start + i * outer.x + j * middle.x + k * inner.x)
        cos = p.cos + (i * outer.cos + j * middle.cos + k * inner.cos)
        sin = p.sin + (i * outer.sin + j * middle.sin + k * inner.sin)
        _turn(p.y + row * p.length, x, p.length, cos, sin, p.pairs, p.interleaved, p.full)
        k += 1
        if k == inner.length:
            j, k = j + 1, 0
            if j == middle.length:
                i, j = i + 1, 0


@inline
def rotate_head(
    y: Floats, x: Floats, length: int, cos: Floats, sin: Floats, pairs: int, interleaved: int
) -> None:
    """A pair is two neighbours, or else two features `pairs` apart. The rest is copied."""
    _turn(y, x, length, cos, sin, pairs, interleaved, 0)


@inline
def _turn(
    y: Floats,
    x: Floats,
    length: int,
    cos: Floats,
    sin: Floats,
    pairs: int,
    interleaved: int,
    full: int,
) -> None:
    """Angles that are `full` lie as the features do. Otherwise a pair shares one."""
    if interleaved:
        for at in range(pairs):
            first, second, angle = x[2 * at], x[2 * at + 1], at + at * full
            y[2 * at] = first * cos[angle] - second * sin[angle]
            y[2 * at + 1] = first * sin[angle + full] + second * cos[angle + full]
    else:
        for at in range(0, pairs, LANES):
            left, later = pairs - at, at + pairs * full
            low, high = load(x + at, left), load(x + pairs + at, left)
            store(y + at, low * load(cos + at, left) - high * load(sin + at, left), left)
            turned = low * load(sin + later, left) + high * load(cos + later, left)
            store(y + pairs + at, turned, left)
    for at in range(2 * pairs, length, LANES):
        store(y + at, load(x + at, length - at), length - at)
