"""Rotary positions: turning pairs of a head's features by angles that depend on its position."""

from manylane.backends.cpu.vectors import LANES, Floats, inline, load, store


@inline
def rotate_head(
    y: Floats, x: Floats, length: int, cos: Floats, sin: Floats, pairs: int, interleaved: int
) -> None:
    """A pair is two neighbours, or else two features `pairs` apart. The rest is copied."""
    if interleaved:
        for at in range(pairs):
            first, second = x[2 * at], x[2 * at + 1]
            y[2 * at] = first * cos[at] - second * sin[at]
            y[2 * at + 1] = first * sin[at] + second * cos[at]
    else:
        for at in range(0, pairs, LANES):
            left = pairs - at
            low, high = load(x + at, left), load(x + pairs + at, left)
            along, across = load(cos + at, left), load(sin + at, left)
            store(y + at, low * along - high * across, left)
            store(y + pairs + at, low * across + high * along, left)
    for at in range(2 * pairs, length, LANES):
        store(y + at, load(x + at, length - at), length - at)
