"""Turning a recorded tape and its trace into a blueprint's tables."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from manylane.backends.native.operands import Buffer, Operand, Place
from manylane.backends.native.tape import Tape
from manylane.derivations import derivation
from manylane.executable import Blueprint, Message, Output, layout
from manylane.graph import Array
from manylane.tracing import Word, maximum, where
from manylane.tracing.operations import ARGUMENT
from manylane.tracing.word import HIGHEST, LOWEST

_MOST_NEIGHBOURS = 128
_WORTH_SHARING = 6_000_000
"""Operations and bytes, some 80 microseconds' worth. With less, a second thread gains nothing."""
_WORTH_A_CONVOY = 4 << 20
"""Bytes of weights. Fewer stay in the caches from one run to the next."""
_MOST_WORK_PER_WEIGHT_BYTE = 16
"""With more, a run waits for arithmetic and not for memory, and company would only delay it."""
_LEAST_WORK_PER_NS = 10
_FIELD = re.compile(r"\0(\d+):([^\0{}]*)\0")


class _Registers:
    """Numbers the arguments, then the constants, then those words that `wanted` depends on."""

    def __init__(self, words: Sequence[Word], wanted: Iterable[Any]) -> None:
        live, self._constants = bytearray(len(words)), dict[int, int]()

        def want(numbers: Iterable[Any]) -> None:
            for number in numbers:
                if type(number) is Word:
                    live[number.index] = True
                else:
                    self._constants.setdefault(_bits(number), len(self._constants))

        want(wanted)
        self._arguments = sum(word.code == ARGUMENT for word in words)
        for word in reversed(words[self._arguments :]):
            if live[word.index]:
                want(word.operands)
        self._results = [word for word in words[self._arguments :] if live[word.index]]
        self._numbers = list(range(len(words)))
        for number, word in enumerate(self._results, self._arguments + len(self._constants)):
            self._numbers[word.index] = number

    def __call__(self, number: Any) -> int:
        if type(number) is Word:
            return self._numbers[number.index]
        return self._arguments + self._constants[_bits(number)]

    def constants(self) -> Array:
        return np.array([*self._constants], np.int64)

    def operations(self) -> Array:
        """An operation with fewer than three operands repeats its first."""
        rows = [(word.code, *([*map(self, word.operands)] * 3)[:3]) for word in self._results]
        return _table(rows, layout.OPERATION_FIELDS)


def draw_up(
    tape: Tape, outputs: Sequence[Operand], lengths: Sequence[int], types: str
) -> Blueprint:
    trace = tape.trace
    costs = [
        (layer, tape.operations.get(layer, 0), sum(tape.traffic.get(layer, ())))
        for layer in dict.fromkeys([*tape.traffic, *tape.operations])
    ]
    is_divided = maximum(0, *[step.items for step in tape.steps]) > 1
    work, weights = sum(a + b for _, a, b in costs), sum(map(sum, tape.weights_read.values()))
    parallel = is_divided & (work >= _WORTH_SHARING)
    waits_for_weights = (weights >= _WORTH_A_CONVOY) & (
        work // _MOST_WORK_PER_WEIGHT_BYTE <= weights
    )
    burden_ns = where(parallel & waits_for_weights, work // _LEAST_WORK_PER_NS, 0)
    texts = [check.message for check in trace.checks if check.message] + [*tape.faults.values()]
    register = _Registers(
        trace.words,
        [
            parallel,
            burden_ns,
            *[check.condition for check in trace.checks],
            *[trace.words[int(field[1])] for text in texts for field in _FIELD.finditer(text)],
            *[buffer.size for buffer in tape.lives],
            *[each for row in (*tape.patches, *tape.pointers) for each in (row[0], row[2])],
            *[each for step in tape.steps for each in (step.items, step.laps, step.joins)],
            *[each for row in costs for each in row[1:]],
            *[dim for output in outputs for dim in output.shape],
        ],
    )

    def message(text: str, is_fault: bool = False) -> Message:
        words = [trace.words[int(field[1])] for field in _FIELD.finditer(text)]
        text = _FIELD.sub(r"{:\2}", text.replace("{", "{{").replace("}", "}}"))
        text = text.replace("{{value}}", "{value}", 1) if is_fault else text
        return Message(text, tuple(map(register, words)), tuple(word.is_real for word in words))

    number = {buffer: index for index, buffer in enumerate(tape.lives)}
    listed: dict[int, list[Any]] = {layout.KERNEL: [], layout.WEIGHT: []}
    buffers, neighbours, lives_with = [], list[int](), _neighbours(tape.lives)
    for buffer in tape.lives:
        position, count = buffer.content, 0
        if buffer.storage in listed:
            position = len(listed[buffer.storage])
            listed[buffer.storage].append(buffer.content)
        elif buffer.storage == layout.ARENA:
            position = len(neighbours)
            neighbours += map(number.__getitem__, lives_with.get(buffer, ()))
            count = len(neighbours) - position if buffer in lives_with else layout.CROWDED
        buffers.append((buffer.storage, register(buffer.size), position, count))
    patches = [(register(on), at, register(x), width) for on, at, x, width in tape.patches]
    pointers = [(register(on), at, register(x), number[to]) for on, at, x, to in tape.pointers]
    steps = [
        (number[kernel], parameters, register(items), register(laps), layer, register(joins))
        for kernel, parameters, items, laps, layer, joins in tape.steps
    ]
    return Blueprint(
        lengths=tuple(lengths),
        argument_types=types,
        constants=register.constants(),
        operations=register.operations(),
        checks=np.array([register(check.condition) for check in trace.checks], np.int32),
        buffers=_table(buffers, layout.BUFFER_FIELDS),
        neighbours=np.array(neighbours, np.int32),
        words=_carrying(np.array([*map(_bits, tape.words)], np.int64), tape.carried),
        patches=_table(patches, layout.PATCH_FIELDS),
        pointers=_table(pointers, layout.POINTER_FIELDS),
        steps=_table(steps, layout.STEP_FIELDS),
        kernels=listed[layout.KERNEL],
        weights=listed[layout.WEIGHT],
        outputs=[Output(x.dtype, tuple(map(register, x.shape)), _extended(x)) for x in outputs],
        messages=[
            None if text is None else message(place.replace("\0", "") + text)
            for _, text, place in trace.checks
        ],
        faults={step: message(text, is_fault=True) for step, text in tape.faults.items()},
        costs=_table([(layer, register(a), register(b)) for layer, a, b in costs], 3),
        parallel=register(parallel),
        burden_ns=register(burden_ns),
    )


def _extended(output: Operand) -> int | None:
    """The position of the input that it begins with."""
    match output.places, output.begins_with and output.begins_with.places:
        case [Place(_, Buffer(layout.OUTPUT))], [Place(_, Buffer(layout.INPUT, _, position))]:
            return position
    return None


@derivation
def _carrying(words: Array, constants: dict[int, Array | np.int64]) -> Array:
    words = words.copy()
    for start, constant in constants.items():
        words[start:].view(np.uint8)[: constant.nbytes] = np.frombuffer(
            constant.tobytes(), np.uint8
        )
    return words


def _neighbours(lives: dict[Buffer, list[int]]) -> dict[Buffer, list[Buffer]]:
    """Who is alive together with whom. Those born into a crowd are left out, to stay linear."""
    neighbours: dict[Buffer, list[Buffer]] = {}
    alive: list[Buffer] = []
    for buffer, (first, _) in lives.items():
        if buffer.storage == layout.ARENA:
            alive = [other for other in alive if lives[other][1] >= first]
            if len(alive) < _MOST_NEIGHBOURS:
                neighbours[buffer] = alive.copy()
                for other in alive:
                    neighbours[other].append(buffer)
                alive.append(buffer)
    return neighbours


def _table(rows: Sequence[Sequence[int]], fields: int) -> Array:
    return np.array(rows, np.int32).reshape(-1, fields)


def _bits(number: Any) -> int:
    """An integer that does not fit is far past every limit, as the nearest one that does is too."""
    if isinstance(number, float):
        return struct.unpack("q", struct.pack("d", number))[0]
    return min(max(int(number), LOWEST), HIGHEST)
