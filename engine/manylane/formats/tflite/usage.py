"""Which variables a subgraph uses and changes, which must be known before it is translated."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from manylane.errors import ModelError, UnsupportedError
from manylane.formats.tflite.model import Model, Operation, pick
from manylane.formats.tflite.schema import STATE_SLOTS
from manylane.formats.tflite.tensors import Declared, declare
from manylane.limits import MAX_LAYERS, MAX_NESTING


@dataclass(frozen=True, slots=True)
class Resource:
    """A resource variable. All the subgraphs of a file share it."""

    container: str
    shared_name: str

    @property
    def name(self) -> str:
        return "/".join(filter(None, (self.container, self.shared_name))) or "variable"


@dataclass(frozen=True, slots=True)
class VariableTensor:
    subgraph: int
    index: int
    name: str = field(default="", compare=False)


Variable: TypeAlias = Resource | VariableTensor
Handles: TypeAlias = tuple[Resource | None, ...]
"""For each of some tensors, the variable that it is a handle of."""

_CALLS = {
    "IF": ("then_index", "else_index"),
    "WHILE": ("condition_index", "body_index"),
    "STABLEHLO_COMPOSITE": ("index",),
}


@dataclass(slots=True)
class Usage:
    """What some subgraphs do, with all that they call but for `CALL_ONCE`.

    used: in the order of first use, each with whether it may be changed.
    once: the subgraphs that `CALL_ONCE` names, each with the variables used before it.
    """

    used: dict[Variable, bool] = field(default_factory=dict)
    once: dict[int, set[Variable]] = field(default_factory=dict)

    @property
    def changed(self) -> list[Variable]:
        return [variable for variable, is_changed in self.used.items() if is_changed]

    def extend(self, later: Usage) -> None:
        for index, earlier in later.once.items():
            self.once.setdefault(index, {*self.used, *earlier})
        for variable, is_changed in later.used.items():
            self.used[variable] = is_changed or self.used.get(variable, False)


class Survey:
    """Follows handles through a file's calls.

    `reads` and `writes` gather what the file declares of each variable's values on the way.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._seen: dict[tuple[int, Handles], tuple[Usage, Handles]] = {}
        self._depth = self._work = 0
        self.reads: dict[Variable, list[Declared]] = {}
        self.writes: dict[Variable, list[Declared]] = {}

    def usage(self, subgraphs: Sequence[int], handles: Handles = ()) -> Usage:
        total = Usage()
        for index in subgraphs:
            self._extend(total, self._visit(index, handles)[0])
        return total

    def _visit(self, index: int, handles: Handles) -> tuple[Usage, Handles]:
        """Also tells which of its outputs are handles."""
        if (index, handles) in self._seen:
            return self._seen[index, handles]
        if self._depth > MAX_NESTING:
            raise ModelError(f"subgraphs are nested past the limit of {MAX_NESTING}")
        subgraph = pick(self._model.subgraphs, index, "subgraph")
        usage, held = Usage(), dict(zip(subgraph.inputs, handles, strict=False))
        self._depth += 1
        for operation in subgraph.operations:
            self._spend(1 + len(operation.inputs) // 8)
            with suppress(UnsupportedError):  # The translation meets it too, and lists it.
                given = self._follow(index, operation, (*map(held.get, operation.inputs),), usage)
                held.update(zip(operation.outputs, given, strict=False))
                self._note_tensors(index, operation, usage)
        self._depth -= 1
        return self._seen.setdefault((index, handles), (usage, (*map(held.get, subgraph.outputs),)))

    def _follow(self, index: int, operation: Operation, handles: Handles, usage: Usage) -> Handles:
        """Notes an operator's use of resources, and tells which of its outputs are handles."""
        match operation.kind, handles, operation.outputs:
            case "VAR_HANDLE", _, _:
                options = operation.options()
                return (Resource(options.get("container", ""), options.get("name", "")),)
            case "READ_VARIABLE", [Resource() as variable], [value]:
                usage.used.setdefault(variable, False)
                self.reads.setdefault(variable, []).append(self._declared(index, value))
            case "ASSIGN_VARIABLE", [Resource() as variable, _], _:
                usage.used[variable] = True
                declared = self._declared(index, operation.inputs[1])
                self.writes.setdefault(variable, []).append(declared)
            case "CALL_ONCE", _, _:
                self._extend(usage, Usage(once={operation.options().get("index", 0): set()}))
            case kind, _, _ if kind in _CALLS:
                for keyword in _CALLS[kind]:
                    called = operation.options().get(keyword, 0)
                    inner, results = self._visit(called, handles[1:] if kind == "IF" else handles)
                    self._extend(usage, inner)
                return results
        return ()

    def _note_tensors(self, index: int, operation: Operation, usage: Usage) -> None:
        subgraph, inputs = self._model.subgraphs[index], operation.inputs
        states = [inputs[at] for at in STATE_SLOTS.get(operation.kind, ()) if at < len(inputs)]
        for at in (*states, *operation.outputs):
            is_variable = 0 <= at < len(subgraph.tensors) and subgraph.tensors[at].number(5, "?")
            if is_variable and at not in subgraph.inputs:
                table, declared = subgraph.tensors[at], self._declared(index, at)
                shape: tuple[int | None, ...] = table.ints(0)
                if shape and at in states and self._has_open_batch(index, operation):
                    shape = (None, *shape[1:])
                usage.used[variable := VariableTensor(index, at, declared.name)] = True
                self.writes.setdefault(variable, []).append(replace(declared, shape=shape))

    def _has_open_batch(self, index: int, operation: Operation) -> bool:
        by_default = operation.kind == "BIDIRECTIONAL_SEQUENCE_LSTM"
        axis = int(operation.options().get("time_major", by_default))
        return self._declared(index, operation.inputs[0]).shape[axis : axis + 1] == (None,)

    def _declared(self, subgraph: int, index: int) -> Declared:
        return declare(pick(self._model.subgraphs[subgraph].tensors, index, "tensor"), index)

    def _extend(self, usage: Usage, later: Usage) -> None:
        self._spend(len(later.used) + len(later.once) * (1 + len(usage.used) + len(later.used)))
        usage.extend(later)

    def _spend(self, work: int) -> None:
        """Subgraphs that pass each other handles in changing orders multiply."""
        self._work += work
        if self._work > MAX_LAYERS:
            raise ModelError(f"the model is past the limit of {MAX_LAYERS:,} layers")
