"""Assembling chains of elementwise instructions, and planning them for a set of shapes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from manylane.backends.cpu.ops.elementwise.records import BLOCK, OPERANDS, ChainStep, Counts
from manylane.backends.cpu.ops.movement.strided import StridedCopy, cover
from manylane.backends.cpu.ops.movement.tiling import Axis, broadcast_strides, even_part, merge_axes
from manylane.backends.cpu.toolchain.kernel import Kernel
from manylane.backends.cpu.workload import FLOAT
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape
from manylane.derivations import as_array
from manylane.graph import Array, DType
from manylane.tracing import all_of, no, require, surely, when, where

HALF = np.dtype(np.float16)

_LONG_ROW = 256
_SMALL_BLOCK = 48
_ELEMENT_NS = 0.08
_RELATIVE_COSTS = {
    **dict.fromkeys(("Div", "Sqrt", "Reciprocal", "QuantizeLinear", "FromHalf", "ToHalf"), 2),
    **dict.fromkeys(("Exp", "Log", "Sigmoid", "Swish", "Tanh", "Erf", "Gelu", "GeluTanh"), 5),
    **dict.fromkeys(
        ("Sin", "Cos", "Elu", "Selu", "Celu", "Expm1", "Log1p", "Softplus", "Mish"), 12
    ),
    **dict.fromkeys(("Pow", "Mod", "Remainder", "Tan", "Sinh", "Cosh"), 100),
    **dict.fromkeys(("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh"), 100),
}


@dataclass(eq=False)
class Value:
    """An input, a result, or a `constant` that is the same for every element."""

    dtype: DType
    constant: Array | None = None


class Instruction(NamedTuple):
    kernel: Kernel
    result: Value
    operands: Sequence[Value]


def constant(number: Any, dtype: DType = FLOAT) -> Value:
    with np.errstate(all="ignore"):
        return Value(dtype, as_array(number).reshape(()).astype(dtype))


class Chain:
    """Built at load, in the name of the workload that will run it."""

    def __init__(self, owner: StridedCopy) -> None:
        self._owner, self._kernel = owner, owner.use("chain.chain")
        self._inputs: list[Value] = []
        self._instructions: list[Instruction] = []
        self._cost = 0

    def input(self, dtype: DType) -> Value:
        self._inputs.append(Value(dtype))
        return self._inputs[-1]

    def apply(self, operation: str, *operands: Value, to: DType | None = None) -> Value:
        """One of the formulas. Its result has the type of its last operand, or else `to`."""
        types, result = [each.dtype for each in operands], to or operands[-1].dtype
        cost = _RELATIVE_COSTS.get(operation, 1)
        cost = 30 if operation == "Div" and result.kind != "f" else cost
        return self.add("operations.apply", operation, types, result, operands, cost)

    def add(
        self,
        factory: str,
        operation: str,
        types: Sequence[DType],
        result: DType,
        operands: Sequence[Value],
        cost: int,
    ) -> Value:
        names = " ".join(dtype.name for dtype in types)
        kernel = self._owner.use(factory, operation=operation, operands=names, result=result.name)
        self._instructions.append(Instruction(kernel, Value(result), operands))
        self._cost += cost
        return self._instructions[-1].result

    def cast(self, x: Value, to: DType) -> Value:
        if x.dtype == to:
            return x
        if x.constant is not None:
            return constant(x.constant, to)
        if x.dtype == HALF:
            return self.cast(self.apply("FromHalf", x, to=FLOAT), to)
        if to == HALF:
            return self.apply("ToHalf", self.cast(x, FLOAT), to=HALF)
        return self.apply("Cast", x, to=to)

    def finish(self, result: Value) -> None:
        if not self._instructions or self._instructions[-1].result is not result:
            self.apply("Identity", result)

    @functools.cached_property
    def _code(self) -> tuple[Counts, tuple[int, ...], tuple[Any, ...]]:
        """The counts, the constants and the program, which no shape changes."""
        last_read = {x: each for each in self._instructions for x in each.operands}
        constants = {x: x.constant for x in last_read if x.constant is not None}
        fixed = [*self._inputs, self._instructions[-1].result, *constants]
        numbers = {value: number for number, value in enumerate(fixed)}
        program, free, registers = list[Any](), list[int](), len(fixed)
        for instruction in self._instructions:
            kernel, result, operands = instruction
            if result not in numbers:
                numbers[result] = free.pop() if free else registers
                registers = max(registers, numbers[result] + 1)
            program += (kernel, OPERANDS + len(operands), numbers[result])
            program += [numbers[x] for x in operands]
            spent = [numbers[x] for x in dict.fromkeys(operands) if last_read[x] is instruction]
            free += [number for number in spent if number >= len(fixed)]
        words = [np.tile(x, 8 // x.itemsize).view(np.int64)[0] for x in constants.values()]
        counts = Counts(len(self._inputs), len(constants), registers, len(self._instructions))
        return counts, tuple(words), tuple(program)

    def emit(self, tape: Tape, inputs: Sequence[Operand], shape: tuple[int, ...]) -> Operand:
        """The chain's result in `shape`, to which all the inputs must broadcast."""
        y = tape.allocate(shape, self._instructions[-1].result.dtype)
        for _ in when(y.count):
            axes = _axes([*inputs, y], y)
            # Broadcasts that change every few elements would make for tiny blocks.
            is_choppy = len(axes) > 2 and (shape[-1] < _SMALL_BLOCK) & (y.count > BLOCK)
            is_choppy &= axes[-1][0] * axes[-2][0] < _SMALL_BLOCK
            for _ in when(is_choppy):
                operands = [*[self._expanded(tape, x, shape) for x in inputs], y]
                self._emit_blocks(tape, operands, _axes(operands, y))
            for _ in when(no(is_choppy)):
                self._emit_blocks(tape, [*inputs, y], axes)
            tape.count(y.count * len(self._instructions))
        return y

    def _emit_blocks(self, tape: Tape, operands: list[Operand], axes: list[Axis]) -> None:
        (rows, *down), (columns, *across) = axes[-2:]
        # Part of a row needs no buffer, unless there are results to hand on.
        most = BLOCK if len(self._instructions) > 1 or self._cost > 12 else 4 * BLOCK
        height, width, down = where(
            (columns >= _LONG_ROW) | (rows == 1),
            (1, even_part(columns, most, 64), across),
            (even_part(rows, BLOCK // columns), columns, down),
        )
        layouts = zip([x.dtype.itemsize for x in operands], down, across, strict=True)
        tiles = cover(axes, (height, width), height * width * self._cost * _ELEMENT_NS)
        tape.emit(
            self._kernel, tiles.items, ChainStep(operands, sum(layouts, ()), *self._code, tiles)
        )

    def _expanded(self, tape: Tape, x: Operand, shape: tuple[int, ...]) -> Operand:
        if surely(x.count == 1):
            return x
        strides = broadcast_strides(x.shape, x.dtype.itemsize, shape)
        return self._owner.read(tape, x, shape, shape, strides)


def _axes(operands: Sequence[Operand], y: Operand) -> list[Axis]:
    """At least two merged axes."""
    single, is_whole = (1, *[0] * len(operands)), [surely(x.count == y.count) for x in operands]
    if all(whole or surely(x.count == 1) for x, whole in zip(operands, is_whole, strict=True)):
        strides = [x.dtype.itemsize * whole for x, whole in zip(operands, is_whole, strict=True)]
        return [single, (y.count, *strides)]
    pairs = [pair for x in operands for pair in zip(x.shape[::-1], y.shape[::-1], strict=False)]
    fits = all(len(x.shape) <= len(y.shape) for x in operands)
    require(
        fits and all_of((ours == theirs) | (ours == 1) for ours, theirs in pairs),
        lambda: f"its operands do not stretch to {list(y.shape)}",
    )
    spread = [broadcast_strides(x.shape, x.dtype.itemsize, y.shape) for x in operands]
    return [single, *(merge_axes(zip(y.shape, *spread, strict=True)) or [single])]
