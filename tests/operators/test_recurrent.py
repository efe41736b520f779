import numpy as np
import pytest

from tests.operators.oracle import Fed, check, codes, f32, i32, normal

X = Fed(normal(5, 3, 4), (0, 1))


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [
        ("RNN", 1, {}),
        ("GRU", 3, {}),
        ("GRU", 3, {"linear_before_reset": 1, "clip": 0.7}),
        ("LSTM", 4, {}),
        ("LSTM", 4, {"input_forget": 1, "clip": 0.7}),
    ],
)
def test_sequences_of_several_lengths(op, gates, attributes, direction):
    sides = 2 if direction == "bidirectional" else 1
    weights = (
        normal(sides, gates * 6, 4),
        normal(sides, gates * 6, 6) / 2,
        normal(sides, gates * 12),
    )
    inputs = [X, *weights, Fed(i32(5, 2, 1)), Fed(normal(sides, 3, 6), (1,))]
    if op == "LSTM":
        inputs += [normal(sides, 3, 6, seed=1), normal(sides, 18)]
    outputs = 3 if op == "LSTM" else 2
    check(op, *inputs, outputs=outputs, hidden_size=6, direction=direction, **attributes)


def test_activations_take_their_parameters_in_turn():
    settings = {"activation_alpha": [0.3, 0.1], "activation_beta": [0.4], "hidden_size": 6}
    activations = ["HardSigmoid", "Softsign", "LeakyRelu"]
    check("LSTM", X, normal(1, 24, 4), normal(1, 24, 6), activations=activations, **settings)


def test_dynamic_quantize_lstm():
    w, r = (codes(np.int8, 1, rows, 24, low=-60, high=60) for rows in (4, 6))
    parameters = abs(normal(1, 24)) / 200, np.zeros((1, 24), np.int8), f32(0.01), np.int8([3])
    inputs = X, w, r, normal(1, 48), None, None, None, None, *parameters
    check("com.microsoft.DynamicQuantizeLSTM", *inputs, outputs=3, hidden_size=6)
