"""What an operator is: attributes, a type rule, a shape rule, and a meaning in NumPy.

Operators follow the newest ONNX opset, and importers translate to them. The meaning is one
function: its positional parameters are the inputs, and its keyword-only parameters, with their
defaults, are the attributes. A `Literal` annotation lists the values that an attribute may take.
Attributes and the kinds of inputs are checked against the annotations when a layer is made.
A keyword named `output_count` is filled in with the number of the layer's outputs.

    @operator("Flatten", shape=flatten_shape)
    def flatten(x: Array, *, axis: int = 1) -> Array: ...

Rules take the same arguments, with a `Tensor` in place of each array. A shape rule gives a shape,
or a list of shapes for several outputs. It raises `ModelError` for inputs that do not fit
together, and kernels rely on that: given numbers, a rule checks everything that an index is
computed from. It raises `Unknown` (which `Tensor` and `Dim` do for it) where it cannot tell yet.
A meaning raises `ModelError` for values that it cannot take. Any other exception is a bug.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import typing
from collections import UserDict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

from numpy.typing import DTypeLike

from manylane.graph import Array, Kind, Shape, Tensor, Value
from manylane.operators.elements import ANYTHING, Elements

Meaning = TypeVar("Meaning", bound=Callable[..., Any])
ShapeRule: TypeAlias = Callable[..., Shape | Sequence[Shape | None] | None]
TypeRule: TypeAlias = Callable[..., DTypeLike | list[DTypeLike]]
KindRule: TypeAlias = Callable[..., Kind | list[Kind]]

Steps: TypeAlias = Generator[Any, None, Sequence[Value]]
Body: TypeAlias = Callable[..., Steps]
"""A subgraph, as a meaning sees it: `outputs = yield from body(*inputs)`.

The meaning of an operator with subgraphs is a generator, so that a run can pause inside it.
"""


def like_first(first: Tensor, *_: Tensor | None, **__: Any) -> DTypeLike:
    return first.dtype


def always(dtype: DTypeLike) -> TypeRule:
    return lambda *_, **__: dtype


def same_shape(first: Tensor, *_: Tensor | None, **__: Any) -> Shape:
    return first.dims


class Trait:
    """The names of the operators that have a property, or one that implies it. See `traits.py`."""

    def __init__(self, *implied: Trait) -> None:
        self.implied: set[Trait] = {self}.union(*(each.implied for each in implied))
        self.members: set[str] = set()

    def __contains__(self, op: object) -> bool:
        return op in self.members

    def __iter__(self) -> Iterator[str]:
        return filter(self.__contains__, OPERATORS)


@dataclass(frozen=True, eq=False)
class Operator:
    """
    name: ONNX's name, prefixed with the domain outside the default one: "ai.onnx.ml.Scaler".
    compute: the meaning. It gives one value, or a tuple for several, and never writes its inputs.
    shape: None where the output's shape depends on the data.
    outline: for an operator without `shape`, a rule for the little that is known before a run.
    dtype, kind: one answer for all outputs, or a list with one for each. Neither may be unknown.
    shaped_by: the slots of the inputs whose values, and not only shapes, the shape rule reads.
    takes: the element types that each input may have. The last entry stands for all further ones.
    pure: False for operators that may neither be folded nor merged, such as random ones.
    traits: what passes and backends may assume of it.
    is_composite: `compute` is an expansion, and takes the place of all rules. See `composite.py`.
    like: for a `compute` that takes `**attributes`, the function whose attributes those are.
    bind: builds what depends on the attributes alone, and gives the meaning of the inputs.
    """

    name: str
    compute: Callable[..., Any]
    shape: ShapeRule | None = None
    dtype: TypeRule = like_first
    kind: KindRule | Kind = "tensor"
    shaped_by: tuple[int, ...] = ()
    pure: bool = True
    outline: ShapeRule | None = None
    takes: tuple[Elements, ...] = (ANYTHING,)
    traits: tuple[Trait, ...] = ()
    is_composite: bool = False
    like: Callable[..., Any] | None = None
    bind: Callable[..., Callable[..., Any]] | None = None

    def __post_init__(self) -> None:
        for trait in self.traits:
            for implied in trait.implied:
                implied.members.add(self.name)

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        own = list(inspect.signature(self.compute).parameters.values())[self.is_composite :]
        shared = inspect.signature(self.like).parameters.values() if self.like else ()
        return {p.name: p for p in (*own, *(p for p in shared if p.kind is p.KEYWORD_ONLY))}

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """Each attribute's default, which is `inspect.Parameter.empty` for a required one."""
        return {p.name: p.default for p in self.parameters.values() if p.kind is p.KEYWORD_ONLY}

    @cached_property
    def slots(self) -> list[str]:
        """The names of the inputs."""
        return [p.name for p in self.parameters.values() if p.kind <= p.VAR_POSITIONAL]

    @cached_property
    def hints(self) -> dict[str, Any]:
        shared = typing.get_type_hints(self.like) if self.like else {}
        return shared | typing.get_type_hints(self.compute)

    @cached_property
    def choices(self) -> dict[str, tuple[Any, ...]]:
        """The values allowed to each attribute that has a fixed set of them."""
        return {
            name: typing.get_args(self.hints[name])
            for name in self.defaults
            if typing.get_origin(self.hints.get(name)) is Literal
        }

    @cached_property
    def arity(self) -> tuple[int, float]:
        """The least and the greatest number of inputs."""
        kinds = [p.kind for p in self.parameters.values()]
        slots = [p for p in self.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        variadic = inspect.Parameter.VAR_POSITIONAL in kinds
        return sum(p.default is p.empty for p in slots), float("inf") if variadic else len(slots)


class Catalogue(UserDict[str, Operator]):
    """Operators by name. The families, which take long to import, add theirs at the first use."""

    def __init__(self) -> None:
        self.defined: dict[str, Operator] = {}

    @cached_property
    def data(self) -> dict[str, Operator]:  # type: ignore[override]
        for file in sorted(Path(__file__).parent.glob("*/[a-z]*.py")):
            importlib.import_module(f"{__package__}.{file.parent.name}.{file.stem}")
        return self.defined

    def __getitem__(self, name: str) -> Operator:
        return self.data[name]


OPERATORS = Catalogue()


def operator(name: str, **rules: Any) -> Callable[[Meaning], Meaning]:
    """Adds the decorated meaning to `OPERATORS`. `rules` are the fields of `Operator`."""

    def define(compute: Meaning) -> Meaning:
        OPERATORS.defined[name] = Operator(name, compute, **rules)
        return compute

    return define


def tabled(name: str, inputs: Callable[..., Any], **rules: Any) -> Callable[[Meaning], Meaning]:
    """For an operator that makes tables of its attributes, which a network does once, at load.

    The decorated function takes the attributes, and gives a function with the signature of
    `inputs`. No rule is asked before that one runs, so it checks shapes and sizes itself.
    """

    def define(bind: Meaning) -> Meaning:
        def compute(*values: Value, **attributes: Any) -> Any:
            return bind(**attributes)(*values)

        functools.update_wrapper(compute, inputs)
        OPERATORS.defined[name] = Operator(name, compute, like=bind, bind=bind, **rules)
        return bind

    return define


def one_tensor(x: Array) -> None:
    """The inputs of most `tabled` operators."""
