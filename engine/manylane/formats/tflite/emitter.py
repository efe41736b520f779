"""What a translation is, and the `Emitter` through which it writes layers.

A translation takes an `Emitter` and the operator's inputs, has the operator's options as keywords
(named in `schema.OPTIONS`), and gives a tensor or a list of them. It is written for real numbers:
`emit(...)` dequantizes what it is given, and results are quantized as the file declares them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from manylane.errors import ModelError, UnsupportedError
from manylane.formats.tflite.model import Model, Operation
from manylane.formats.tflite.tensors import Declared, stored_zero
from manylane.formats.tflite.usage import Resource, Survey, Variable
from manylane.graph import Array, DType, Graph, Layer, Quantization, Tensor, Unknown
from manylane.operators import emitter
from manylane.operators.arguments import is_float, normalize_axis
from manylane.operators.checks import expect_integers
from manylane.operators.emitter import Operand
from manylane.operators.foresight import Foresight

Translation: TypeAlias = Callable[..., Tensor | list[Tensor]]
Decorated = TypeVar("Decorated", bound=Translation)

TRANSLATIONS: dict[str, Translation] = {}
END = int(np.iinfo(np.int64).max)

TANH = 4
_TOO_LARGE = {4: (1 << 31) - 1, 8: 1 << 40}
_RANGES = {2: (-1.0, 1.0), 3: (0.0, 6.0)}


def translates(*kinds: str) -> Callable[[Decorated], Decorated]:
    def register(translation: Decorated) -> Decorated:
        TRANSLATIONS.update(dict.fromkeys(kinds, translation))
        return translation

    return register


@dataclass(slots=True)
class Store:
    """What all the scopes of one translation know of its variables.

    called: the subgraphs that `CALL_ONCE` has run.
    unassigned: state that neither `CALL_ONCE` nor any operator so far gives a value.
    """

    survey: Survey
    handles: dict[Tensor, Resource] = dataclasses.field(default_factory=dict)
    called: set[int] = dataclasses.field(default_factory=set)
    unassigned: set[Resource] = dataclasses.field(default_factory=set)


@dataclass(slots=True)
class Scope:
    """The graph that is being written.

    variables: what each holds at this point. A variable tensor is among them only if it is state.
    """

    model: Model
    foresight: Foresight
    layers: list[Layer]
    store: Store
    variables: dict[Variable, Tensor]
    declared: dict[Tensor, Declared]
    inline: Callable[[Scope, int, Sequence[Tensor]], list[Tensor]]
    is_nested: bool = False

    def call_once(self, subgraph: int) -> None:
        if subgraph not in self.store.called:
            if self.is_nested:
                raise UnsupportedError("inside a branch or a loop")
            self.store.called.add(subgraph)
            if self.inline(self, subgraph, ()):
                raise ModelError(f"subgraph {subgraph} is called once, and has outputs")


class Emitter(emitter.Emitter):
    """Writes the layers of one operator. `updates` holds its variable inputs' new values.

    Any number among a layer's inputs takes the element type of the last tensor beside it.
    """

    def __init__(self, scope: Scope, operation: Operation, outputs: list[Declared]) -> None:
        name = outputs[0].name if outputs else operation.kind
        super().__init__(name, scope.layers, scope.foresight)
        self.scope, self.operation, self.outputs = scope, operation, outputs
        self.updates: dict[int, Tensor] = {}

    def __call__(self, op: str, /, *operands: Operand, **attributes: Any) -> Tensor:
        """An operator on real numbers."""
        real = [self.real(each) if isinstance(each, Tensor) else each for each in operands]
        return self.raw(op, *real, **attributes)

    raw = emitter.Emitter.add
    """An operator on the stored numbers, whatever they stand for."""

    def move(self, op: str, x: Tensor, *operands: Operand, **attributes: Any) -> Tensor:
        """An operator that only moves the elements of `x`, so that they can stay integers."""
        result = self.raw(op, x, *operands, **attributes)
        if x.quantization and x.quantization.axis is None:
            result.quantization = x.quantization
        return result

    def settled(self, x: Tensor) -> Tensor:
        """`x` as a constant, if layers compute it from constants alone."""
        if x.value is not None or (value := self.foresight.value(x)) is None:
            return x
        return dataclasses.replace(x, shape=value.shape, value=value)

    def numbers(self, x: Tensor, noun: str) -> list[int]:
        """The elements of an operand that only a constant can be."""
        if x.dtype.kind not in "iu":
            raise ModelError(f"its {noun} is of type {x.dtype}")
        if (value := self.settled(x).value) is None:
            raise UnsupportedError(f"a computed {noun}")
        return value.astype(np.int64).ravel().tolist()

    def axis(self, x: Tensor) -> int:
        if len(numbers := self.numbers(x, "axis")) != 1:
            raise ModelError(f"it has {len(numbers)} axes, and takes one")
        return numbers[0]

    def natural(self, x: Tensor, noun: str) -> Tensor:
        """Integers to which ONNX gives a meaning below 0, and TFLite does not.

        In a run, a negative one becomes so large that whatever reads it refuses it.
        """
        expect_integers(x)
        x = x if x.dtype == np.int32 else self.cast(x)
        if (value := self.settled(x).value) is None:
            return self.raw("Where", self.raw("Less", x, 0), _TOO_LARGE[x.dtype.itemsize], x)
        if (value < 0).any():
            raise ModelError(f"its {noun} {value.min()} is negative")
        return x

    def nested(self) -> Emitter:
        """An emitter for a subgraph, which `finish` then gives."""
        scope = dataclasses.replace(self.scope, layers=[], variables={}, is_nested=True)
        return Emitter(scope, self.operation, self.outputs)

    def finish(self, inputs: list[Tensor], results: Sequence[Tensor]) -> Graph:
        return Graph(inputs, self.own(results, [x.name for x in results]), self.layers, self.name)

    def inline(self, subgraph: int, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Writes the layers of one of the file's subgraphs here, and gives its outputs."""
        return self.scope.inline(self.scope, subgraph, inputs)

    def real(self, x: Tensor) -> Tensor:
        """A dequantization for this consumer alone, so that a backend can fuse it."""
        if x.quantization is None:
            return x
        return self._convert("DequantizeLinear", x, x.quantization, x.dtype)

    def floats(self, x: Tensor) -> Tensor:
        """`x`, for an operator that has no meaning for plain integers."""
        if not (x.quantization or is_float(x.dtype)):
            raise ModelError(f"its input is {x.dtype}, and has no scale")
        return x

    def relabel(self, x: Tensor, quantization: Quantization | None) -> Tensor:
        """The same stored numbers, even if they come to mean something else."""
        if x.quantization == quantization:
            return x
        result = self.raw("Identity", x) if x.value is None else dataclasses.replace(x)
        result.quantization = quantization
        return result

    def like_output(self, x: Tensor) -> Tensor:
        """For operators whose kernels work on the stored numbers, and never rescale them."""
        output = self.outputs[0]
        return self.relabel(x, output.quantization) if x.dtype == output.dtype else x

    def quantize(self, x: Tensor, like: Declared | Tensor) -> Tensor:
        """`x` in the element type and quantization of `like`."""
        if like.quantization in (None, x.quantization) and x.dtype == like.dtype:
            return x
        if like.quantization is None:
            return self.real(x)
        result = self._convert("QuantizeLinear", self.real(x), like.quantization, like.dtype)
        result.quantization = like.quantization
        return result

    def activate(self, x: Tensor, activation: int, *, may_squash: bool = False) -> Tensor:
        """Most of LiteRT's kernels only clamp, and skip a tanh that the file asks for."""
        if activation == TANH and may_squash:
            return self("Tanh", x)
        if activation in _RANGES:
            return self("Clip", x, *_RANGES[activation])
        if activation not in (0, 1):
            raise UnsupportedError(f"fused activation number {activation}")
        return self("Relu", x) if activation else x

    def transpose(self, x: Tensor, *order: int) -> Tensor:
        """A constant is transposed as a view. Scales follow their axis."""
        if sorted(order) != list(range(len(order) if x.shape is None else x.rank)):
            raise ModelError(f"the axes of {x!r} cannot be put in the order {list(order)}")
        if x.value is None:
            result = self.raw("Transpose", x, perm=order)
        else:
            result = Tensor.constant(x.value.transpose(order), x.name)
        result.quantization = x.quantization
        if x.quantization and x.quantization.axis is not None:
            axis = order.index(normalize_axis(x.quantization.axis, len(order)))
            result.quantization = dataclasses.replace(x.quantization, axis=axis)
        return result

    def reshape(self, x: Tensor, *parts: Tensor | int) -> Tensor:
        return self.move("Reshape", x, self.vector(*parts), allowzero=1)

    def vector(self, *parts: Tensor | int) -> Tensor:
        """Numbers and vectors of integers, joined into one vector of int64."""
        if not any(isinstance(part, Tensor) for part in parts):
            return Tensor.constant(np.array(parts, np.int64))
        pieces = [self.cast(part) if isinstance(part, Tensor) else [part] for part in parts]
        if len(pieces) == 1 and isinstance(pieces[0], Tensor):
            return pieces[0]
        return self.raw("Concat", *pieces, axis=0)

    def dims(self, x: Tensor, start: int = 0, stop: int = END) -> Tensor:
        """Some of a tensor's dimensions, as a vector."""
        if x.shape is not None and all(isinstance(dim, int) for dim in x.shape[start:stop]):
            return Tensor.constant(np.array(x.shape[start:stop], np.int64))
        return self.raw("Shape", x, start=start, **({} if stop == END else {"end": stop}))

    def dim(self, x: Tensor, axis: int) -> Tensor:
        if x.shape is not None:
            axis = normalize_axis(axis, x.rank)
        return self.dims(x, axis, axis + 1 or END)

    def extents(self, x: Tensor) -> tuple[int | None, ...]:
        """The dimensions that are fixed: as inferred or, failing that, as the file declares."""
        declared = self.scope.declared[x].shape if x in self.scope.declared else None
        if x.shape is None:
            if declared is None:
                raise Unknown
            return declared
        hints = declared if declared and len(declared) == x.rank else [None] * x.rank
        return tuple(d if isinstance(d, int) else h for d, h in zip(x.shape, hints, strict=True))

    def extent(self, x: Tensor, axis: int) -> int:
        if (size := self.extents(x)[normalize_axis(axis, self.rank(x))]) is None:
            raise Unknown
        return size

    def rank(self, x: Tensor) -> int:
        return len(self.extents(x))

    def _convert(self, op: str, x: Tensor, quantization: Quantization, dtype: DTypeLike) -> Tensor:
        scale = np.array(quantization.scale, np.float32)
        per_axis = {} if quantization.axis is None else {"axis": quantization.axis}
        return self.raw(op, x, scale, np.array(quantization.zero_point, dtype), **per_axis)

    def _emit(
        self, op: str, inputs: list[Tensor | None], attributes: dict[str, Any], count: int
    ) -> list[Tensor]:
        """Small constants are computed at once, since translations read axes and sizes."""
        if any(tensor and tensor.dtype == np.void for tensor in inputs):
            raise UnsupportedError("a resource variable as an operand")
        outputs = super()._emit(op, inputs, attributes, count)
        if op != "DequantizeLinear" and (constants := self.foresight.constants(self.layers[-1])):
            self.layers.pop()
            return constants
        return outputs

    def _number(self, number: float, beside: list[Tensor]) -> Array:
        if not _holds(dtype := beside[-1].dtype, number):
            raise ModelError(f"it needs the number {number}, and its input is {dtype}")
        return np.array(number, dtype)


def zero_of(x: Tensor) -> Array:
    """What stands for 0 among the elements that `Emitter.move` moves."""
    return stored_zero(x.dtype, x.quantization)


def _holds(dtype: DType, number: float) -> bool:
    if dtype.kind in "iu":
        return number % 1 == 0 and np.iinfo(dtype).min <= number <= np.iinfo(dtype).max
    return is_float(dtype) or dtype.kind == "c"
