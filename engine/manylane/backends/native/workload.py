"""The interface of a backend whose layers become steps on a tape."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from manylane.backends.interface import Backend
from manylane.backends.native.operands import Operand, weight
from manylane.backends.native.tape import Tape
from manylane.graph import Array, Layer, Tensor
from manylane.operators import OPERATORS, output_shapes
from manylane.tracing import branching


class NativeBackend(Backend):
    """`linker` names the module whose `link(symbols)` gives the addresses of its machine code."""

    linker: str

    @abstractmethod
    def load(self, kernels: Iterable[Any]) -> None:
        """Makes the kernels of a model's workloads ready to be emitted. It may compile."""

    @abstractmethod
    def copy(self, tape: Tape, x: Operand, y: Operand) -> None:
        """Emits a step that copies one operand to another of its size."""


class NativeWorkload(ABC):
    """A layer's kernels and packed weights, for any input shapes.

    The constructor names every kernel that any shape could need, and packs weights. It must not
    keep the layer, its tensors or their values, so that they can be freed.

    `arrange` is traced: a dimension that is open at load is a word, as `tracing` describes. It is
    also the last line of defence, since kernels check nothing. It gets the values of constants, and
    of the slots in its operator's `shaped_by`, but only shapes for those that are `absorbed`.
    """

    absorbed: tuple[int, ...] = ()

    def __init__(self, layer: Layer) -> None:
        self.op, self.attributes = layer.op, layer.attributes
        self.dtypes = [tensor.dtype for tensor in layer.outputs]
        self.kernels: list[Any] = []
        self.weights: list[Operand] = []

    @abstractmethod
    def arrange(self, tape: Tape, *inputs: Any, **_: Any) -> Operand | Sequence[Operand]:
        """Emits steps that write every element of the outputs, or gives views of the inputs.

        A subclass names its inputs. One that the layer leaves out is None, or is not passed.
        """

    def keep(self, packed: Array) -> Operand:
        """Makes an array a weight, which moves to the store, aligned to 64 bytes."""
        self.weights.append(weight(packed, "packed"))
        return self.weights[-1]

    def shapes(self, *inputs: Operand | None) -> Sequence[tuple[int, ...]]:
        return checked_shapes(self.op, inputs, self.attributes)

    def output(self, tape: Tape, *inputs: Operand | None) -> Operand:
        return tape.allocate(self.shapes(*inputs)[0], self.dtypes[0])

    def __call__(self, *_: Any) -> NoReturn:
        raise TypeError("a native workload runs from a tape")


def checked_shapes(
    op: str, inputs: Sequence[Operand | None], attributes: Mapping[str, Any]
) -> Sequence[tuple[int, ...]]:
    """The outputs' shapes, by the operator's own rule, which also checks the inputs."""
    definition = OPERATORS[op]
    # A network repeats its blocks, so the same question has often been asked before.
    question: list[Hashable] = [op, *[x and (x.dtype, x.shape) for x in inputs]]
    for slot in definition.shaped_by:
        if slot < len(inputs) and (x := inputs[slot]):
            question.append(tuple(x.ints()))
    is_plain = all(
        x is None or isinstance(x, int | float | str | tuple) for x in attributes.values()
    )
    key = (*question, *attributes.items()) if is_plain else None
    return branching(lambda: output_shapes(definition, inputs, attributes), key)


@dataclass(frozen=True)
class Fusion:
    """Several layers that one workload computes. It is the payload of the layer that replaces them.

    `build` makes the workload from that layer, which has this `op`, `inputs`, `outputs` and
    `attributes`. `part` is in running order, and no other tensor of it may be needed outside.
    `shaped_by` has the slots of the inputs on whose values the shapes of the outputs depend.
    """

    part: Sequence[Layer]
    op: str
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor]
    attributes: dict[str, Any]
    build: Callable[..., NativeWorkload]
    shaped_by: tuple[int, ...] = ()
