"""Recurrent layers. One driver handles directions, layouts and lengths; each cell is one step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from manylane.errors import ModelError, UnsupportedError
from manylane.graph import Array, DType, Shape, Tensor
from manylane.operators.arguments import widen
from manylane.operators.checks import expect_rank, expect_shape, shared_float_type
from manylane.operators.definition import operator
from manylane.operators.elements import FLOATS, INTEGERS
from manylane.operators.traits import PRODUCTS

Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]
Floats: TypeAlias = Sequence[float] | None
Activation: TypeAlias = Callable[[Array], Array]
States: TypeAlias = tuple[Array, ...]
Step: TypeAlias = Callable[[int, Array, States], States]
"""(direction, the input's contribution to the gates, states) to the next states."""

_ACTIVATIONS: dict[str, tuple[Callable[..., Array], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "elu": (lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x), (1.0,)),
    "hardsigmoid": (lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
    "leakyrelu": (lambda x, alpha: np.where(x < 0, alpha * x, x), (0.01,)),
    "relu": (lambda x: np.maximum(x, 0), ()),
    "scaledtanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), (1.0, 1.0)),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), ()),
    "softplus": (lambda x: np.logaddexp(x, 0), ()),
    "softsign": (lambda x: x / (1 + np.abs(x)), ()),
    "tanh": (np.tanh, ()),
    "thresholdedrelu": (lambda x, alpha: np.where(x > alpha, x, 0), (1.0,)),
}
"""Each function, with the defaults of the alpha and the beta that it takes."""

_USUAL = {1: ("Tanh",), 3: ("Sigmoid", "Tanh"), 4: ("Sigmoid", "Tanh", "Tanh")}
"""A cell's default activations, by its number of gates."""


def _activations(
    gates: int,
    *,
    direction: str,
    activations: Sequence[str] | None,
    activation_alpha: Floats,
    activation_beta: Floats,
    **_: Any,
) -> list[list[Activation]]:
    """The cell's activation functions, for each direction."""
    count, directions = len(_USUAL[gates]), 2 if direction == "bidirectional" else 1
    names = activations or _USUAL[gates] * directions
    if len(names) not in (count * directions, count * 2):
        raise ModelError(f"it has {len(names)} activations, and needs {count * directions}")
    supplies = iter(activation_alpha or ()), iter(activation_beta or ())
    functions: list[Activation] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"activation {name!r} of a recurrent layer")
        function, defaults = _ACTIVATIONS[name.lower()]
        values = zip(("alpha", "beta"), map(next, supplies, defaults), strict=False)
        functions.append(functools.partial(function, **dict(values)))
    return [functions[:count], functions[count:]]


def recurrent_shapes(
    gates: int,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    direction: str,
    hidden_size: int | None,
    layout: int,
    **_: Any,
) -> list[Shape]:
    steps, batch, features = expect_rank(x, "the input", 3)
    if layout:
        steps, batch = batch, steps
    directions = 2 if direction == "bidirectional" else 1
    hidden = expect_rank(r, "R", 3)[2] if hidden_size is None else hidden_size
    state = (batch, directions, hidden) if layout else (directions, batch, hidden)
    expect_shape(w, "W", directions, gates * hidden, features)
    expect_shape(r, "R", directions, gates * hidden, hidden)
    expect_shape(bias, "the bias", directions, 2 * gates * hidden)
    expect_shape(lengths, "sequence_lens", batch)
    expect_shape(initial_h, "initial_h", *state)
    expect_shape(initial_c, "initial_c", *state)
    expect_shape(peepholes, "P", directions, 3 * hidden)
    every_step = (batch, steps, directions, hidden) if layout else (steps, *state)
    return [every_step, state, state] if gates == 4 else [every_step, state]


def recurrent_type(gates: int, x: Tensor, *inputs: Tensor | None, **attributes: Any) -> DType:
    _activations(gates, **attributes)
    return shared_float_type(x, *inputs[:3], *inputs[4:])


def cell_rules(gates: int) -> dict[str, Any]:
    return {
        "shape": functools.partial(recurrent_shapes, gates),
        "dtype": functools.partial(recurrent_type, gates),
        "takes": (*[FLOATS] * 4, INTEGERS, FLOATS),
    }


def _biases(bias: Array | None, w: Array) -> Sequence[Array]:
    """The input's bias and the state's, each [directions, gates * hidden]."""
    return (
        [np.zeros(w.shape[:2], widen(w).dtype)] * 2 if bias is None else np.hsplit(widen(bias), 2)
    )


def _limit(x: Array, clip: float | None) -> Array:
    return x if clip is None else np.clip(x, -clip, clip)


def _unroll(
    step: Step,
    initial: Sequence[Array | None],
    x: Array,
    w: Array,
    r: Array,
    input_bias: Array,
    lengths: Array | None,
    *,
    direction: str,
    layout: int,
    **_: Any,
) -> States:
    sequence = widen(x.swapaxes(0, 1) if layout else x)
    steps, batch, features = sequence.shape
    if lengths is not None and lengths.size and not 0 <= lengths.min() <= lengths.max() <= steps:
        raise ModelError(f"sequence_lens must be from 0 to {steps}")
    y = np.zeros((steps, len(w), batch, r.shape[2]), sequence.dtype)
    finals = np.zeros((len(initial), *y.shape[1:]), y.dtype)
    for final, given in zip(finals, initial, strict=True):
        if given is not None:
            final[:] = given.swapaxes(0, 1) if layout else given
    for side in range(len(w)):
        driven = sequence.reshape(steps * batch, features) @ widen(w[side]).T + input_bias[side]
        driven = driven.reshape(steps, batch, w.shape[1])
        states = finals[:, side]
        for time in range(steps)[:: -1 if side or direction == "reverse" else 1]:
            running = True if lengths is None else (time < lengths)[:, None]
            np.copyto(states, step(side, driven[time], tuple(states)), where=running)
            np.copyto(y[time, side], states[0], where=running)
    outputs = [y.transpose(2, 0, 1, 3), *finals.swapaxes(1, 2)] if layout else [y, *finals]
    return tuple(np.ascontiguousarray(output, x.dtype) for output in outputs)


@operator("RNN", **cell_rules(1), traits=(PRODUCTS,))
def rnn(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    *,
    activation_alpha: Floats = None,
    activation_beta: Floats = None,
    activations: Sequence[str] | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
) -> States:
    arguments = dict(locals())
    functions, recurrence = _activations(1, **arguments), widen(r)

    def step(side: int, driven: Array, states: States) -> States:
        return (functions[side][0](_limit(driven + states[0] @ recurrence[side].T, clip)),)

    return _unroll(step, [initial_h], input_bias=np.add(*_biases(bias, w)), **arguments)


@operator("GRU", **cell_rules(3), traits=(PRODUCTS,), like=rnn)
def gru(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> States:
    functions, recurrence, clip = _activations(3, **attributes), widen(r), attributes["clip"]
    (input_bias, state_bias), split = _biases(bias, w), 2 * r.shape[2]

    def step(side: int, driven: Array, states: States) -> States:
        (h,), (gate, squash) = states, functions[side]
        weights, offset = recurrence[side], state_bias[side]
        gates = driven[:, :split] + h @ weights[:split].T + offset[:split]
        update, reset = np.hsplit(gate(_limit(gates, clip)), 2)
        if linear_before_reset:
            recalled = reset * (h @ weights[split:].T + offset[split:])
        else:
            recalled = (reset * h) @ weights[split:].T + offset[split:]
        return ((1 - update) * squash(_limit(driven[:, split:] + recalled, clip)) + update * h,)

    return _unroll(step, [initial_h], x, w, r, input_bias, lengths, **attributes)


@operator("LSTM", **cell_rules(4), traits=(PRODUCTS,), like=rnn)
def lstm(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    peepholes: Array | None = None,
    *,
    input_forget: int = 0,
    cell_clip: float | None = None,
    **attributes: Any,
) -> States:
    """`cell_clip`, which is TFLite's and not ONNX's, bounds the cell state after each step."""
    return run_lstm(attributes | locals(), seen=lambda h: h)


def run_lstm(arguments: dict[str, Any], seen: Activation) -> States:
    """`seen` gives the state as the recurrent weights see it."""
    functions, recurrence = _activations(4, **arguments), widen(arguments["r"])
    peepholes, clip = arguments["peepholes"], arguments["clip"]

    def step(side: int, driven: Array, states: States) -> States:
        (h, cell), (gate, squash, finish) = states, functions[side]
        admit, emit, keep, candidate = np.hsplit(driven + seen(h) @ recurrence[side].T, 4)

        def opening(total: Array, slot: int, peeped: Array) -> Array:
            if peepholes is not None:
                total = total + widen(peepholes[side]).reshape(3, -1)[slot] * peeped
            return gate(_limit(total, clip))

        admit = opening(admit, 0, cell)
        keep = 1 - admit if arguments["input_forget"] else opening(keep, 2, cell)
        cell = keep * cell + admit * squash(_limit(candidate, clip))
        cell = _limit(cell, arguments["cell_clip"])
        return opening(emit, 1, cell) * finish(cell), cell

    input_bias = np.add(*_biases(arguments["bias"], arguments["w"]))
    initial = arguments["initial_h"], arguments["initial_c"]
    return _unroll(step, initial, input_bias=input_bias, **arguments)
