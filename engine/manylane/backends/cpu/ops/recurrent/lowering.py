"""LSTM, GRU and RNN: one matrix product for the inputs of all time steps, then the recurrence."""

from __future__ import annotations

import math

import numpy as np

from manylane.backends.cpu.ops.products.packed import PackedMatrix
from manylane.backends.cpu.ops.recurrent.records import (
    GATES,
    MOVES_PER_STEP,
    STATE_ROWS,
    RecurrentStep,
    Sequences,
    rows_at_once,
)
from manylane.backends.cpu.weights.formats import BIAS
from manylane.backends.cpu.workload import FLOAT, CpuWorkload, Settings
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape
from manylane.graph import Array, Layer
from manylane.tracing import ceil_div, maximum, minimum, where

_W, _R, _BIAS, _LENGTHS, _PEEPHOLES = 1, 2, 3, 4, 7
_ROUNDING = "RoundingLSTM"
_ITEM_NS = 80_000
_UNDIVIDED_BYTES = 1 << 20  # beyond this, the blocks of each move are divided between items
_ITEM_BYTES = 256 << 10


class Recurrent(CpuWorkload):
    ops = ("LSTM", "GRU", "RNN", _ROUNDING)
    absorbed = (_W, _R, _BIAS, _PEEPHOLES)

    @classmethod
    def accepts(cls, layer: Layer) -> bool:
        lengths = layer.input(_LENGTHS)
        return (
            layer.output.dtype == FLOAT
            and (lengths is None or lengths.dtype == np.int32)
            and bool(_activation(layer))
            and _has_fitting_weights(layer)
        )

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        self.cell, self.rounds = _cell(layer), layer.op == _ROUNDING
        w, r = layer.operand(_W).array, layer.operand(_R).array
        directions, columns, self.hidden = r.shape
        bias, peepholes = layer.input(_BIAS), layer.input(_PEEPHOLES)
        biases = np.zeros((directions, 2 * columns), FLOAT) if bias is None else bias.array
        input_bias, state_bias = biases[:, :columns], biases[:, columns:]
        extras = None if peepholes is None else peepholes.array
        if self.cell == "gru":  # the reset gate scales the last bias, which must stay apart
            extras = state_bias
            state_bias = np.where(np.arange(columns) < 2 * self.hidden, extras, 0)
        projection = self._in_blocks(w).reshape(-1, w.shape[2]).T
        header = {BIAS: self._in_blocks(input_bias + state_bias).ravel()}
        self.projection = PackedMatrix(self, projection[None], header)
        self.recurrence = self.keep(np.moveaxis(self._in_blocks(r), 4, 2).copy())
        self.extras = None if extras is None else self.keep(self._in_blocks(extras).copy())
        self.kernel = self.use("recurrent.recur", cell=self.cell, activation=_activation(layer))

    def _in_blocks(self, values: Array) -> Array:
        """[directions, gates * hidden, ...] as [directions, blocks, gates, lanes, ...]."""
        directions, rest, lanes = len(values), values.shape[2:], self.target.lanes
        gates = values.reshape(directions, -1, self.hidden, *rest)
        padding = [(0, 0), (0, 0), (0, -self.hidden % lanes), *[(0, 0)] * len(rest)]
        return np.pad(gates, padding).reshape(*gates.shape[:2], -1, lanes, *rest).swapaxes(1, 2)

    def arrange(self, tape: Tape, x: Operand, *others: Operand | None) -> list[Operand]:
        inputs = x, *others
        lengths, initial_h, initial_c = (*inputs[_LENGTHS:], None, None, None)[:3]
        outputs = [tape.allocate(each, FLOAT) for each in self.shapes(*inputs)[: len(self.dtypes)]]
        y, final_h, final_c = (*outputs, None, None)[:3]
        shape, items, span = self._divide(x)
        driven = tape.allocate((shape.steps * shape.batch, self.projection.columns), FLOAT)
        self.projection.multiply(tape, x, driven, driven.shape[0])
        padded = shape.blocks * self.target.lanes
        states = tape.allocate((shape.directions, shape.batch, STATE_ROWS, padded), FLOAT)
        clip, cell_clip = (_bound(self.attributes.get(name)) for name in ("clip", "cell_clip"))
        step = RecurrentStep(
            driven, self.recurrence, self.extras, lengths, initial_h, initial_c, states,
            y, final_h, final_c, clip, cell_clip, shape, span,
        )  # fmt: skip
        laps = ceil_div(1 + shape.steps * MOVES_PER_STEP[self.cell], span)
        fault = f"sequence_lens must be from 0 to {shape.steps}, not {{value}}"
        tape.emit(self.kernel, items, step, laps=laps, fault=fault)
        products = outputs[0].count * GATES[self.cell] * (x.shape[2] + self.hidden)
        weights = self.recurrence.nbytes + self.projection.weights.nbytes
        tape.count(2 * products, x.nbytes + outputs[0].nbytes + weights)
        return outputs

    def _divide(self, x: Operand) -> tuple[Sequences, int, int]:
        """Also gives the items, and the moves that they make in one lap."""
        options = self.attributes
        steps, batch = x.shape[1::-1] if options["layout"] else x.shape[:2]
        directions, blocks = self.recurrence.shape[:2]
        rows, size = rows_at_once(self.target.registers), self.recurrence.nbytes // directions
        chunk = blocks if size <= _UNDIVIDED_BYTES else max(blocks * _ITEM_BYTES // size, 1)
        move_ns = 50 + maximum(minimum(batch, rows), 2) * (size / 200 + 15 * blocks)
        flags = options["layout"], options["direction"] == "reverse", options.get("input_forget", 0)
        sizes = steps, batch, directions, self.hidden, blocks, chunk
        shape = Sequences._make((*sizes, *map(int, flags), int(self.rounds)))
        items = directions * -(-batch // rows) * -(-blocks // chunk)
        span = maximum(math.floor(_ITEM_NS / move_ns), 1) if chunk == blocks else 1
        # Rounding takes the range of every sequence's state, so items must then move in step.
        return shape, items, where(batch > rows, 1, span) if self.rounds else span


def _kind(layer: Layer) -> str:
    return "LSTM" if layer.op == _ROUNDING else layer.op


def _cell(layer: Layer) -> str:
    resets_first = layer.op == "GRU" and not layer.attributes["linear_before_reset"]
    return "gru_reset_first" if resets_first else _kind(layer).lower()


def _activation(layer: Layer) -> str:
    """The one function that squashes values if the gates are sigmoids, or else nothing."""
    names = [name.lower() for name in layer.attributes["activations"] or ()]
    for squash in ("tanh", "relu"):
        one = {"RNN": [squash], "GRU": ["sigmoid", squash], "LSTM": ["sigmoid", squash, squash]}
        if names in ([], one[_kind(layer)], 2 * one[_kind(layer)]):
            return squash
    return ""


def _has_fitting_weights(layer: Layer) -> bool:
    """The operator's rule has not seen the weights yet if the input's rank is open."""
    tensors = [layer.input(slot) for slot in Recurrent.absorbed]
    if any(each is not None and (each.value is None or not each.value.size) for each in tensors):
        return False
    w, r = layer.operand(_W).array, layer.operand(_R).array
    if w.ndim != 3 or r.ndim != 3:
        return False
    directions, hidden = len(r), r.shape[2]
    columns = GATES[_cell(layer)] * hidden
    shapes = (columns, w.shape[2]), (columns, hidden), (2 * columns,), (3 * hidden,)
    pairs = zip(tensors, shapes, strict=True)
    return all(each is None or each.shape == (directions, *shape) for each, shape in pairs)


def _bound(clip: float | None) -> float:
    return math.inf if clip is None else clip
