"""What the recurrent kernel and its lowering agree on.

Hidden units go in *blocks* of one vector. Weights, biases and the input's share of the gates all
keep the gates of a block side by side, so that a block is computed without looking at another.

A run is a series of *moves*. Move zero takes in the initial states, and each later one is a time
step, or half of one in a GRU that must reset its whole state before it can multiply it.
"""

from typing import NamedTuple

from manylane.backends.cpu.parameters import Floats, Pointer

GATES = {"rnn": 1, "gru": 3, "gru_reset_first": 3, "lstm": 4}
MOVES_PER_STEP = {"rnn": 1, "gru": 1, "gru_reset_first": 2, "lstm": 1}

# Each sequence has these rows of state. The hidden state alternates between rows zero and one.
KEPT, RESET, STATE_ROWS = 2, 3, 4  # an LSTM's cell or a GRU's update gate; a GRU's reset state


def rows_at_once(registers: int) -> int:
    """How many sequences of a batch share one pass over the weights."""
    return 3 if registers == 16 else 6


class Sequences(NamedTuple):
    """Direction `d` runs backwards if `d` or `reverse` is set. An item takes `chunk` blocks.

    If it `rounds`, the weights see a direction's hidden states quantized to bytes by their range.
    """

    steps: int
    batch: int
    directions: int
    hidden: int
    blocks: int
    chunk: int
    batch_first: int
    reverse: int
    input_forget: int
    rounds: int


class RecurrentStep(NamedTuple):
    driven: Floats
    weights: Floats
    extras: Floats
    lengths: Pointer
    initial_h: Floats
    initial_c: Floats
    states: Floats
    y: Floats
    final_h: Floats
    final_c: Floats
    clip: float
    cell_clip: float
    shape: Sequences
    span: int
