"""The activations that products call by address, on sums that are still in the nearest cache."""

from collections.abc import Callable

from manylane.backends.cpu.vectors import (
    LANES,
    Floats,
    Vector,
    clamp,
    fma,
    inline,
    load,
    store,
    where,
)
from manylane.backends.cpu.vectors.elementary import gelu, gelu_tanh, sigmoid, swish, tanh
from manylane.backends.cpu.vectors.entry import Entry, routine

_FUNCTIONS: dict[str, Callable[[Vector, Vector], Vector]] = {
    "gelu": lambda x, _: gelu(x),
    "gelu_tanh": lambda x, _: gelu_tanh(x),
    "hard_swish": lambda x, _: x * clamp(fma(x, 1 / 6, 0.5), 0.0, 1.0),
    "leaky": lambda x, slope: where(x < 0.0, x * slope, x),
    "sigmoid": lambda x, _: sigmoid(x),
    "swish": lambda x, _: swish(x),
    "tanh": lambda x, _: tanh(x),
}
"""Of a value and its channel's slope. Relu and Clip are every kernel's bounds."""


def activate(function: str) -> Entry:
    """`y` may be `x`. The rows of `y` are `stride` apart, and those of `x` are `pitch` apart."""
    apply, has_slopes = inline(_FUNCTIONS[function]), function == "leaky"

    @inline
    def at_column(x: Floats, slopes: Floats, column: int, count: int) -> Vector:
        return apply(load(x + column, count), load((slopes if has_slopes else x) + column, count))

    @routine
    def run(
        y: Floats, stride: int, x: Floats, pitch: int, rows: int, width: int, slopes: Floats
    ) -> None:
        if not has_slopes and stride == pitch == width:
            rows, width = 1, rows * width
        last = max(width - LANES, 0)
        for _ in range(rows):
            # It overlaps its neighbour, so it is read before that is written.
            ending = at_column(x, slopes, last, width)
            for column in range(0, last, LANES):
                store(y + column, at_column(x, slopes, column, LANES))
            store(y + last, ending, width)
            x, y = x + pitch, y + stride

    return run
