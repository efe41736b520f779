import numpy as np
import pytest

from manylane.errors import InputError
from manylane.vm import run_once
from tests.cpu.harness import check, noise, program

CELLS = [
    ("LSTM", 4, {}),
    ("GRU", 3, {"linear_before_reset": 1}),
    ("GRU", 3, {}),
    ("RNN", 1, {"activations": ("Relu", "Relu")}),
]


def weights(directions, gates, hidden, features):
    shapes = (gates * hidden, features), (gates * hidden, hidden), (2 * gates * hidden,)
    return [noise(directions, *shape) * 0.7 / shape[-1] ** 0.5 for shape in shapes]


def check_cell(op, gates, attributes, rng, steps, batch, hidden):
    """Each optional input and attribute is there or not, at random."""

    def maybe(value):
        return value if rng.integers(2) else None

    direction, layout = str(rng.choice(["forward", "reverse", "bidirectional"])), rng.integers(2)
    sides, is_lstm = 1 + (direction == "bidirectional"), op == "LSTM"
    w, r, bias = weights(sides, gates, hidden, 5)
    x = noise(*((batch, steps) if layout else (steps, batch)), 5)
    x.flat[40:41] = rng.choice([0, np.nan, np.inf if op != "RNN" else 1])
    state = (batch, sides, hidden) if layout else (sides, batch, hidden)
    lengths = rng.integers(0, steps + 1, batch, np.int32)
    optional = [maybe(bias), maybe(lengths), maybe(noise(*state))]
    attributes = attributes | {"direction": direction, "layout": int(layout), "clip": maybe(0.9)}
    if is_lstm:
        optional += [maybe(noise(*state, seed=1)), maybe(noise(sides, 3 * hidden))]
        attributes |= {"input_forget": int(rng.integers(2)), "cell_clip": maybe(0.8)}
    outputs = int(rng.choice([1, 2 + is_lstm, 2 + is_lstm]))
    check(lambda g, x: getattr(g, op)(x, w, r, *optional, outputs=outputs, **attributes), x)


@pytest.mark.parametrize(("op", "gates", "attributes"), CELLS)
def test_random_layers(op, gates, attributes):
    rng = np.random.default_rng(0)
    for _ in range(16):
        steps, batch = rng.integers(1, 9, 2).tolist()
        check_cell(op, gates, attributes, rng, steps, batch, int(rng.choice([1, 16, 21])))


@pytest.mark.parametrize(("op", "gates", "attributes"), CELLS)
@pytest.mark.parametrize("sizes", [(0, 2, 4), (3, 0, 4), (70, 1, 130), (3, 4, 520)])
def test_empty_long_and_wide_layers(op, gates, attributes, sizes):
    check_cell(op, gates, attributes, np.random.default_rng(sizes), *sizes)


@pytest.mark.parametrize("length", [-1, 4])
def test_a_length_out_of_range_is_refused(length):
    inputs = [noise(3, 2, 5), np.int32([1, length])]
    compiled = program(lambda g, x, n: g.LSTM(x, *weights(1, 4, 16, 5), n), inputs, "cpu")
    with pytest.raises(InputError, match=f"sequence_lens must be from 0 to 3, not {length}"):
        run_once(compiled, inputs)


@pytest.mark.parametrize(
    ("steps", "batch", "hidden"), [(4, 1, 21), (3, 14, 5), (2, 2, 520), (0, 2, 4), (3, 0, 4)]
)
def test_states_rounded_to_bytes(steps, batch, hidden):
    """Weights this large would show a range that was taken from a part of the batch."""
    w, r, bias = weights(2, 4, hidden, 5)
    lengths, initial = np.arange(batch, dtype=np.int32) % 2 * steps, noise(2, batch, hidden)
    inputs = w, 3 * r, bias, lengths if batch > 1 else None, initial

    def build(g, x):
        return g.RoundingLSTM(x, *inputs, outputs=3, direction="bidirectional")

    check(build, noise(steps, batch, 5), ops=["RoundingLSTM"])
