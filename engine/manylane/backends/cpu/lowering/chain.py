"""Assembling chains of elementwise instructions, and planning them for a set of shapes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from manylane.backends.cpu.instructions import BLOCK, OPERANDS, Counts
from manylane.backends.cpu.lowering.strided import StridedCopy, emit_tiles
from manylane.backends.cpu.machine.kernel import Kernel
from manylane.backends.cpu.tape import Operand, Tape
from manylane.backends.cpu.tiling import Axis, broadcast_strides, even_part, merge_axes
from manylane.backends.cpu.workload import FLOAT
from manylane.errors import ModelError
from manylane.graph import Array, DType
from manylane.graph.dims import broadcast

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
        return Value(dtype, np.asarray(number).reshape(()).astype(dtype))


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
    def _code(self) -> dict[str, Any]:
        """The kernel's arguments that no shape changes. Kernels have no address before a plan."""
        last_read = {x: each for each in self._instructions for x in each.operands}
        constants = {x: x.constant for x in last_read if x.constant is not None}
        fixed = [*self._inputs, self._instructions[-1].result, *constants]
        numbers = {value: number for number, value in enumerate(fixed)}
        program, free, registers = list[int](), list[int](), len(fixed)
        for instruction in self._instructions:
            kernel, result, operands = instruction
            if result not in numbers:
                numbers[result] = free.pop() if free else registers
                registers = max(registers, numbers[result] + 1)
            program += (kernel.address, OPERANDS + len(operands), numbers[result])
            program += [numbers[x] for x in operands]
            spent = [numbers[x] for x in dict.fromkeys(operands) if last_read[x] is instruction]
            free += [number for number in spent if number >= len(fixed)]
        words = [np.tile(x, 8 // x.itemsize).view(np.int64).item() for x in constants.values()]
        counts = Counts(len(self._inputs), len(constants), registers, len(self._instructions))
        return {"counts": counts, "constants": tuple(words), "program": tuple(program)}

    def emit(self, tape: Tape, inputs: Sequence[Operand], shape: tuple[int, ...]) -> Operand:
        """The chain's result in `shape`, to which all the inputs must broadcast."""
        y = tape.allocate(shape, self._instructions[-1].result.dtype)
        if 0 in shape:
            return y
        operands = [*inputs, y]
        axes = _axes(operands, y)
        if axes[-1][0] * axes[-2][0] < _SMALL_BLOCK and y.count > BLOCK:
            operands = [self._expanded(tape, x, shape) for x in operands]
            axes = _axes(operands, y)
        (rows, *down), (columns, *across) = axes[-2:]
        if columns >= _LONG_ROW or rows == 1:
            # Part of a row needs no buffer, unless there are results to hand on.
            most = BLOCK if len(self._instructions) > 1 or self._cost > 12 else 4 * BLOCK
            height, width, down = 1, even_part(columns, most, 64), across
        else:
            height, width = even_part(rows, BLOCK // columns), columns
        layouts = zip([x.dtype.itemsize for x in operands], down, across, strict=True)
        emit_tiles(
            tape, self._kernel, axes, (height, width), height * width * self._cost * _ELEMENT_NS,
            operands=operands, layouts=sum(layouts, ()), **self._code,
        )  # fmt: skip
        tape.count(y.count * len(self._instructions))
        return y

    def _expanded(self, tape: Tape, x: Operand, shape: tuple[int, ...]) -> Operand:
        """For broadcasts that change every few elements, which would make for tiny blocks."""
        if x.count == 1:
            return x
        strides = broadcast_strides(x.shape, x.dtype.itemsize, len(shape))
        return self._owner.read(tape, x, shape, shape, strides)


def _axes(operands: Sequence[Operand], y: Operand) -> list[Axis]:
    """At least two merged axes."""
    count, single = y.count, (1, *[0] * len(operands))
    counts = [x.count for x in operands]
    if {*counts} <= {1, count}:
        sizes = zip(operands, counts, strict=True)
        return [single, (count, *[x.dtype.itemsize if n == count else 0 for x, n in sizes])]
    if broadcast(*[x.shape for x in operands]) != y.shape:
        raise ModelError(f"its operands do not stretch to {list(y.shape)}")
    strides = [broadcast_strides(x.shape, x.dtype.itemsize, len(y.shape)) for x in operands]
    return [single, *merge_axes(zip(y.shape, *strides, strict=True))]
