"""Recurrent layers: ONNX's LSTM and RNN where they fit, and otherwise a Scan over one step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from manylane.errors import ModelError, UnsupportedError
from manylane.formats.tflite.control import parameter
from manylane.formats.tflite.emitter import TANH, Emitter, translates
from manylane.formats.tflite.products import (
    dense,
    is_dynamic_range,
    real_bias,
    require_symmetric,
    signed,
)
from manylane.formats.tflite.schema import STATE_SLOTS
from manylane.graph import Array, Tensor
from manylane.operators.checks import expect_rank, expect_shape

Slots: TypeAlias = Sequence[Tensor | None]
States: TypeAlias = list[Tensor]

_RELU = 1
_ONNX_ACTIVATIONS = {_RELU: "Relu", TANH: "Tanh"}
_INPUT, _FORGET, _CELL, _OUTPUT = range(4)


@dataclass(frozen=True, kw_only=True)
class Cell:
    """A recurrent cell. Its first state is its output."""

    weights: Slots
    activation: int = 0
    asymmetric: bool = False

    def step(self, emit: Emitter, x: Tensor, states: States) -> States:
        raise NotImplementedError

    def onnx(self) -> tuple[str, Array, Array, Array, dict[str, Any]] | None:
        """The ONNX operator that does the same, with its W, R, B and attributes."""
        raise NotImplementedError

    @property
    def width(self) -> int:
        """The number of outputs."""
        raise NotImplementedError

    @property
    def is_plain(self) -> bool:
        present = [tensor for tensor in self.weights if tensor is not None]
        floats = all(tensor.value is not None and tensor.dtype.kind == "f" for tensor in present)
        return floats and self.activation in _ONNX_ACTIVATIONS

    def matrices(self, slots: Sequence[int], rank: int) -> Array:
        """The weights in `slots`, which must be alike, on top of each other."""
        shape = expect_rank(self.weight(slots[0]), "a weight", rank)
        for slot in slots:
            expect_shape(self.weight(slot), "a weight", *shape)
        return np.concatenate([self.weight(slot).array for slot in slots])

    def weight(self, slot: int) -> Tensor:
        if (tensor := self.optional(slot)) is None:
            raise ModelError("one of its weights is missing")
        return tensor

    def optional(self, slot: int) -> Tensor | None:
        return self.weights[slot] if slot < len(self.weights) else None


@dataclass(frozen=True, kw_only=True)
class Rnn(Cell):
    """Weights: the input's, the state's, and the bias."""

    @property
    def width(self) -> int:
        return self.matrices([1], 2).shape[1]

    def step(self, emit: Emitter, x: Tensor, states: States) -> States:
        driven = dense(emit, x, self.weight(0), self.weight(2), self.asymmetric)
        recalled = dense(emit, states[0], self.weight(1), None, self.asymmetric)
        return [emit.activate(emit("Add", driven, recalled), self.activation, may_squash=True)]

    def onnx(self) -> tuple[str, Array, Array, Array, dict[str, Any]] | None:
        w, r, bias = self.matrices([0], 2), self.matrices([1], 2), self.matrices([2], 1)
        return "RNN", w, r, bias, {"activations": (_ONNX_ACTIVATIONS[self.activation],)}


@dataclass(frozen=True, kw_only=True)
class Lstm(Cell):
    """Weights, four to a kind in the order of the gates: the input's from 0, the state's from 4,
    three peepholes from 8, biases from 11, the projection and its bias at 15, and the scales of
    layer normalization from 17. Without an input gate, it admits as much as it forgets.
    """

    cell_clip: float = 0.0
    projection_clip: float = 0.0

    @property
    def width(self) -> int:
        return self.matrices([4 + _FORGET], 2).shape[1]

    def step(self, emit: Emitter, x: Tensor, states: States) -> States:
        output, cell = states
        total = functools.partial(self._total, emit, x, output)
        keep = emit("Sigmoid", total(_FORGET, cell))
        coupled = self.optional(_INPUT) is None
        admit = emit("Sub", 1, keep) if coupled else emit("Sigmoid", total(_INPUT, cell))
        candidate = emit.activate(total(_CELL, cell), self.activation, may_squash=True)
        cell = emit("Add", emit("Mul", keep, cell), emit("Mul", admit, candidate))
        cell = emit.quantize(_clip(emit, cell, self.cell_clip), states[1])
        shown = emit.activate(cell, self.activation, may_squash=True)
        output = emit("Mul", emit("Sigmoid", total(_OUTPUT, cell)), shown)
        if projection := self.optional(15):
            output = dense(emit, output, projection, self.optional(16), self.asymmetric)
            output = _clip(emit, output, self.projection_clip)
        return [emit.quantize(output, states[0]), cell]

    def _total(self, emit: Emitter, x: Tensor, output: Tensor, gate: int, cell: Tensor) -> Tensor:
        bias, gain = self.weight(11 + gate), self.optional(17 + gate)
        driven = dense(emit, x, self.weight(gate), None if gain else bias, self.asymmetric)
        total = emit(
            "Add", driven, dense(emit, output, self.weight(4 + gate), None, self.asymmetric)
        )
        if gate != _CELL and (peephole := self.optional(8 + min(gate, 2))):
            peephole = signed(emit, peephole) if is_dynamic_range(x, peephole) else peephole
            total = emit("Add", total, emit("Mul", cell, peephole))
        return emit("LayerNormalization", total, gain, bias, epsilon=1e-8) if gain else total

    def onnx(self) -> tuple[str, Array, Array, Array, dict[str, Any]] | None:
        if self.optional(_INPUT) is None or any([*self.weights[8:11], *self.weights[15:]]):
            return None
        gates = _INPUT, _OUTPUT, _FORGET, _CELL
        w, r, bias = (
            self.matrices([first + gate for gate in gates], rank)
            for first, rank in ((0, 2), (4, 2), (11, 1))
        )
        squash = _ONNX_ACTIVATIONS[self.activation]
        clip = self.cell_clip if self.cell_clip > 0 else None
        return "LSTM", w, r, bias, {"activations": ("Sigmoid", squash, squash), "cell_clip": clip}


def _clip(emit: Emitter, x: Tensor, bound: float) -> Tensor:
    return emit("Clip", x, -bound, bound) if bound > 0 else x


@translates("RNN")
def rnn(emit: Emitter, x: Tensor, *inputs: Tensor | None, **options: Any) -> Tensor:
    step = functools.partial(_rnn_cell(emit, inputs[:3], options).step, emit, x)
    return _advance(emit, inputs, _slots(emit), step)[0]


@translates("LSTM")
def lstm(
    emit: Emitter, x: Tensor, *inputs: Tensor | None, kernel_type: int = 0, **options: Any
) -> Tensor:
    if kernel_type:
        raise UnsupportedError("the basic kernel")
    step = functools.partial(
        _lstm_cell(emit, x, (*inputs[:17], *inputs[19:]), options).step, emit, x
    )
    return _advance(emit, inputs, _slots(emit), step)[0]


@translates("UNIDIRECTIONAL_SEQUENCE_RNN")
def sequence_rnn(
    emit: Emitter, x: Tensor, *inputs: Tensor | None, time_major: bool = False, **options: Any
) -> Tensor:
    return _sequence(
        emit, _rnn_cell(emit, inputs[:3], options), x, inputs, _slots(emit), time_major
    )


@translates("UNIDIRECTIONAL_SEQUENCE_LSTM")
def sequence_lstm(
    emit: Emitter,
    x: Tensor,
    *inputs: Tensor | None,
    time_major: bool = False,
    diagonal: bool = False,
    **options: Any,
) -> Tensor:
    if diagonal:
        raise UnsupportedError("diagonal recurrent weights")
    cell = _lstm_cell(emit, x, (*inputs[:17], *inputs[19:]), options)
    return _sequence(emit, cell, x, inputs, _slots(emit), time_major)


def _settled(emit: Emitter, weights: Slots) -> Slots:
    for tensor in filter(None, weights):
        require_symmetric(tensor)
    return [tensor and emit.settled(tensor) for tensor in weights]


def _rnn_cell(emit: Emitter, weights: Slots, options: dict[str, Any]) -> Rnn:
    return Rnn(weights=_settled(emit, weights), **options)


def _lstm_cell(emit: Emitter, x: Tensor, weights: Slots, options: dict[str, Any]) -> Lstm:
    cell = Lstm(weights=_settled(emit, weights), **options)
    # LiteRT's float kernel is broken without an activation, and its integer one has only tanh.
    if not cell.activation or (x.quantization and cell.activation != TANH):
        raise UnsupportedError(f"activation number {cell.activation}")
    if x.quantization and any(cell.weights[15:]):
        raise UnsupportedError("integers with a projection or layer normalization")
    return cell


@translates("BIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional(
    emit: Emitter, x: Tensor, *inputs: Tensor | None, merge: bool = False, **options: Any
) -> list[Tensor]:
    """An auxiliary input without weights of its own is the backward cell's input."""
    is_lstm = emit.operation.kind.endswith("LSTM")
    time_major = options.pop("time_major", is_lstm)
    if len(inputs) != (expected := 47 if is_lstm else 11):
        raise ModelError(f"it has {len(inputs) + 1} inputs, and takes {expected + 1}")
    cells: list[Cell]
    if is_lstm:
        cells = [_lstm_cell(emit, x, inputs[first : first + 17], options) for first in (0, 17)]
        auxiliary, *weights = inputs[38:]
    else:
        cells = [_rnn_cell(emit, inputs[first : first + 3], options) for first in (0, 4)]
        auxiliary, *weights = inputs[8:]
    if any(weights):
        raise UnsupportedError("auxiliary weights")
    slots = _slots(emit)
    ahead, back = slots[: len(slots) // 2], slots[len(slots) // 2 :]
    forward = _sequence(emit, cells[0], x, inputs, ahead, time_major)
    backward = _sequence(emit, cells[1], auxiliary or x, inputs, back, time_major, reverse=True)
    return [emit("Concat", forward, backward, axis=-1)] if merge else [forward, backward]


@translates("SVDF")
def svdf(
    emit: Emitter,
    x: Tensor,
    features: Tensor,
    times: Tensor,
    bias: Tensor | None,
    state: Tensor,
    *,
    rank: int = 0,
    activation: int = 0,
    asymmetric: bool = False,
) -> Tensor:
    """Each filter remembers its last few responses, and a unit weighs those of `rank` filters."""
    expect_rank(times, "its weights over time", 2)
    filters, length = emit.extent(times, 0), emit.extent(times, 1)
    if rank < 1 or filters % rank:
        raise ModelError(f"a rank of {rank} does not divide its {filters} filters")
    if x.quantization and activation != _RELU:
        raise UnsupportedError(f"integers with activation number {activation}")
    require_symmetric(features)
    batch = emit.dim(x, 0)
    latest = emit.quantize(dense(emit, x, features, None, asymmetric), state)
    past = emit.reshape(_for_batch(emit, state, batch), batch, filters, length)
    kept = emit.move("Slice", past, [1], [length], [2])
    memory = emit.move("Concat", kept, emit.reshape(latest, batch, filters, 1), axis=2)
    emit.updates[STATE_SLOTS["SVDF"][0]] = emit.reshape(memory, batch, filters * length)
    terms = emit("Mul", memory, signed(emit, times))
    y = emit(
        "ReduceSum", emit.reshape(terms, batch, filters // rank, rank * length), [2], keepdims=0
    )
    y = emit.plus(y, real_bias(emit, bias, state, times))
    # LiteRT's integer kernel insists on a ReLU, and then leaves it to the output's range.
    return y if x.quantization else emit.activate(y, activation, may_squash=True)


def _slots(emit: Emitter) -> list[int]:
    """Where the operator's variables are, counted from its second input."""
    return [slot - 1 for slot in STATE_SLOTS[emit.operation.kind]]


def _advance(
    emit: Emitter, inputs: Slots, slots: list[int], run: Callable[[States], States]
) -> States:
    """Runs on the variables in `slots`, which count from the second input, and updates them."""
    states = [state for slot in slots if slot < len(inputs) and (state := inputs[slot])]
    if len(states) != len(slots):
        raise ModelError("one of its states is missing")
    results = run(states)
    for slot, state, result in zip(slots, states, results, strict=False):
        result.quantization = state.quantization
        emit.updates[slot + 1] = result
    return results


def _sequence(
    emit: Emitter,
    cell: Cell,
    x: Tensor,
    inputs: Slots,
    slots: list[int],
    time_major: bool,
    reverse: bool = False,
) -> Tensor:
    steps = x if time_major else emit.transpose(x, 1, 0, 2)

    def run(states: States) -> States:
        # A variable has the batch size of the conversion, so zeros are made anew for the run's.
        batch = emit.dim(steps, 1)
        states = [_for_batch(emit, state, batch) for state in states]
        if cell.is_plain and (native := cell.onnx()):
            return _native(emit, native, steps, states, reverse)
        return _scan(emit, cell, steps, states, reverse)

    outputs = _advance(emit, inputs, slots, run)[-1]
    return outputs if time_major else emit.transpose(outputs, 1, 0, 2)


def _for_batch(emit: Emitter, state: Tensor, batch: Tensor) -> Tensor:
    if state.value is not None and state.rank and (state.value == state.value[:1]).all():
        state = emit.move("Slice", state, [0], [1])
    return emit.move("Expand", state, emit.vector(batch, 1))


def _native(
    emit: Emitter,
    native: tuple[str, Array, Array, Array, dict[str, Any]],
    steps: Tensor,
    states: States,
    reverse: bool,
) -> States:
    """The last states, and then the output of every step."""
    op, w, r, bias, attributes = native
    biases = np.concatenate([bias, np.zeros_like(bias)])
    initial = [emit("Unsqueeze", state, [0]) for state in states]
    outputs, *finals = emit.several(
        op,
        len(states) + 1,
        *(steps, w[None], r[None], biases[None], None, *initial),
        direction="reverse" if reverse else "forward",
        hidden_size=r.shape[1],
        **attributes,
    )
    return [*(emit("Squeeze", final, [0]) for final in finals), emit("Squeeze", outputs, [1])]


def _scan(emit: Emitter, cell: Cell, steps: Tensor, states: States, reverse: bool) -> States:
    """The same as `_native`, for any cell."""
    if any(tensor and tensor.value is None for tensor in cell.weights):
        raise UnsupportedError("computed weights")
    inner, carried, x = emit.nested(), [parameter(state) for state in states], parameter(steps)
    x.shape = x.shape and x.shape[1:]
    updated = cell.step(inner, x, carried)
    results = emit.several(
        "Scan",
        len(states) + 1,
        *states,
        steps,
        body=inner.finish([*carried, x], [*updated, updated[0]]),
        num_scan_inputs=1,
        empty_scans=(np.empty((0, 0, cell.width), states[0].dtype),),
        scan_input_directions=(int(reverse),),
        scan_output_directions=(int(reverse),),
    )
    results[-1].quantization = states[0].quantization
    return results
