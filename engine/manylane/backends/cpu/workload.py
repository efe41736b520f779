"""Workloads that become steps on a tape."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NoReturn, TypeAlias

import numpy as np

from manylane.backends.cpu.machine.kernel import Kernel, find_kernel
from manylane.backends.cpu.machine.target import Target
from manylane.backends.cpu.tape import Operand, Tape
from manylane.graph import Array, Layer, Links, Tensor
from manylane.operators import OPERATORS, output_shapes

FLOAT = np.dtype(np.float32)


@dataclass(frozen=True)
class Settings:
    """What a load compiles for. `bfloat16` is set only where it is asked for and the CPU has it."""

    target: Target
    bfloat16: bool = False


class NativeWorkload(ABC):
    """A layer's kernels and packed weights, for any input shapes.

    The constructor runs once per load: it names every kernel that any shape could need, and packs
    weights. It must not keep the layer, its tensors or their values, so that they can be freed.
    `plan` runs once per new set of shapes, so it has to be quick. It is also the last line of
    defence: kernels check nothing, and the shapes that were inferred at load prove nothing.

    `absorbed` lists the slots of the constants that were packed, of which `plan` gets only shapes.
    It gets the values of other constants, and of the slots in its operator's `shaped_by`.
    """

    ops: ClassVar[tuple[str, ...]] = ()
    absorbed: tuple[int, ...] = ()

    @classmethod
    def accepts(cls, layer: Layer) -> bool:
        """Decided from types, attributes and constants: even ranks may still be open."""
        return all(tensor.dtype == FLOAT for tensor in (*layer.operands, *layer.outputs))

    def __init__(self, layer: Layer, settings: Settings) -> None:
        self.op, self.attributes, self.target = layer.op, layer.attributes, settings.target
        self.dtypes = [tensor.dtype for tensor in layer.outputs]
        self.kernels: list[Kernel] = []
        self.weights: list[Operand] = []

    @abstractmethod
    def plan(self, tape: Tape, *inputs: Any) -> Operand | Sequence[Operand]:
        """Emits steps that write every element of the outputs, or gives views of the inputs."""

    def use(self, name: str, **options: Any) -> Kernel:
        self.kernels.append(find_kernel(self.target, name, **options))
        return self.kernels[-1]

    def keep(self, packed: Array) -> Operand:
        """Makes an array a weight, which moves to the store, aligned to 64 bytes."""
        self.weights.append(Operand("packed", packed.dtype, packed.shape, packed))
        return self.weights[-1]

    def shapes(self, *inputs: Operand | None) -> Sequence[tuple[int, ...]]:
        """The outputs' shapes, by the operator's own rule, which also checks the inputs."""
        return output_shapes(OPERATORS[self.op], inputs, self.attributes)

    def output(self, tape: Tape, *inputs: Operand | None) -> Operand:
        return tape.allocate(self.output_shape(tape, inputs), self.dtypes[0])

    def output_shape(self, tape: Tape, inputs: Sequence[Any]) -> tuple[int, ...]:
        """The first of `shapes`. A network repeats its blocks, so it has often been asked for."""
        question = [self._rule, *[each and each.shape for each in inputs]]
        for slot in OPERATORS[self.op].shaped_by:
            if slot < len(inputs) and inputs[slot]:
                question += inputs[slot].dtype, inputs[slot].array.tobytes()
        if (shape := tape.shapes.get(key := tuple(question))) is None:
            shape = tape.shapes[key] = self.shapes(*inputs)[0]
        return shape

    @cached_property
    def _rule(self) -> object:
        """Equal for workloads whose rules give equal answers."""
        rule = self.op, *self.attributes.items()
        return repr(rule) if all(map(_is_plain, self.attributes.values())) else id(self)

    def __call__(self, *_: Any) -> NoReturn:
        raise TypeError("a native workload runs from a tape")


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, int | float | str | tuple)


@dataclass(frozen=True)
class Fusion:
    """Several layers that one workload computes. It is the payload of the layer that replaces them.

    `build` makes the workload from that layer, which has this `op`, `inputs`, `outputs` and
    `attributes`. `part` is in running order, and no other tensor of it may be needed outside.
    The shapes of the outputs may not depend on the values of inputs that are not constants.
    """

    part: Sequence[Layer]
    op: str
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor]
    attributes: dict[str, Any]
    build: Callable[[Layer, Settings], NativeWorkload]


Matcher: TypeAlias = Callable[[Layer, Links], Fusion | None]
"""Looks for a fusion around a layer. The links know only the layers that are still free."""
