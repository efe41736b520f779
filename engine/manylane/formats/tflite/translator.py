"""Walking a file's subgraphs, and handing each operator to its translation."""

from __future__ import annotations

import functools
import inspect
from collections import Counter
from collections.abc import Sequence

import numpy as np

from manylane.checkpoints import LAYER_BYTES, spend
from manylane.errors import ModelError, UnsupportedError, UsageError
from manylane.faults import blame
from manylane.formats.tflite.emitter import TRANSLATIONS, Emitter, Scope, Store, Translation
from manylane.formats.tflite.model import Model, Operation, Signature, pick
from manylane.formats.tflite.state import close_state, open_state
from manylane.formats.tflite.tensors import Declared, declare, initial_value
from manylane.formats.tflite.usage import Survey, VariableTensor
from manylane.graph import Graph, Tensor, Unknown
from manylane.graph.dims import symbol, unknown
from manylane.limits import MAX_LAYERS, MAX_NESTING
from manylane.operators import emitter
from manylane.operators.foresight import Foresight

_OPERANDS_PER_LAYER = 8
"""An operator with many operands counts as several towards the limit on layers."""
_WITHOUT_OUTPUTS = ("ASSIGN_VARIABLE", "CALL_ONCE", "IF", "WHILE", "STABLEHLO_COMPOSITE")


class Frame:
    """One use of a subgraph: what each of its tensors holds so far."""

    def __init__(self, model: Model, number: int, scope: Scope) -> None:
        self.model, self.number, self.scope = model, number, scope
        self.subgraph = pick(model.subgraphs, number, "subgraph")
        self.values: dict[int, Tensor] = {}

    def declared(self, index: int) -> Declared:
        return declare(pick(self.subgraph.tensors, index, "tensor"), index)

    def read(self, index: int) -> Tensor:
        if state := self.scope.variables.get(VariableTensor(self.number, index)):
            return state
        if index not in self.values:
            declared = self.declared(index)
            value = initial_value(self.model, self.subgraph.tensors[index], declared)
            if value is None:
                raise ModelError(f"tensor {declared.name!r} is read before anything writes it")
            self.values[index] = value
        return self.values[index]

    def write(self, index: int, tensor: Tensor, declared: Declared) -> None:
        self.update(index, tensor)
        self.scope.declared[tensor] = declared

    def update(self, index: int, tensor: Tensor) -> None:
        if (variable := VariableTensor(self.number, index)) in self.scope.variables:
            self.scope.variables[variable] = tensor
        else:
            self.values[index] = tensor


class Translator:
    """Translates one entry point. It goes on past what is unsupported, so as to name it all."""

    def __init__(self, model: Model, with_variables: bool) -> None:
        self._model, self._with_variables = model, with_variables
        self._unsupported: dict[str, None] = {}
        self._depth = self._work = 0

    def translate(self, signature_name: str | None) -> Graph:
        try:
            graph = self._entry_point(self._signature(signature_name))
        except UnsupportedError as error:
            self._unsupported[str(error)] = None
        except ModelError:
            if not self._unsupported:  # else it may only follow from an operator that was skipped
                raise
        if self._unsupported:
            listed = ", ".join(self._unsupported)
            raise UnsupportedError(f"the TFLite model needs what is not supported: {listed}")
        return graph

    def _signature(self, name: str | None) -> Signature:
        signatures = self._model.signatures
        if name is None:
            return next((s for s in signatures.values() if s.subgraph == 0), Signature(0, {}, {}))
        if name not in signatures:
            raise UsageError(f"the model has no signature {name!r}; it has {list(signatures)}")
        return signatures[name]

    def _entry_point(self, signature: Signature) -> Graph:
        store = Store(Survey(self._model))
        scope = Scope(self._model, Foresight(), [], store, {}, {}, self._inline)
        frame = Frame(self._model, signature.subgraph, scope)
        subgraph = frame.subgraph
        graph = Graph(layers=scope.layers, name=subgraph.name)
        inputs = _public_names(frame, subgraph.inputs, signature.inputs)
        for name, index in inputs.items():
            if index in frame.values:
                raise ModelError(f"input {name!r} is listed twice")
            declared = frame.declared(index)
            shape = [symbol(name, i) if d is None else d for i, d in enumerate(declared.shape)]
            tensor = Tensor(name, declared.dtype, tuple(shape), quantization=declared.quantization)
            frame.write(index, tensor, declared)
            graph.inputs.append(tensor)
            if declared.name not in inputs:
                graph.aliases[declared.name] = name
        carried = open_state(scope, signature.subgraph, graph) if self._with_variables else []
        self._run(frame)
        outputs = _public_names(frame, subgraph.outputs, signature.outputs)
        results = {name: frame.read(index) for name, index in outputs.items()}
        if not results:
            raise ModelError("the model has no outputs")
        close_state(scope, carried, graph, results)
        graph.outputs = emitter.Emitter(layers=graph.layers).own([*results.values()], [*results])
        if any(tensor.dtype == np.void for tensor in graph.inputs + graph.outputs):
            raise UnsupportedError("a resource variable as an input or output")
        return graph

    def _inline(self, scope: Scope, index: int, inputs: Sequence[Tensor]) -> list[Tensor]:
        frame = Frame(self._model, index, scope)
        subgraph = frame.subgraph
        if len(inputs) != len(subgraph.inputs):
            raise ModelError(f"subgraph {index} takes {len(subgraph.inputs)} inputs")
        if self._depth == MAX_NESTING:
            raise ModelError(f"subgraphs are nested past the limit of {MAX_NESTING}")
        for slot, tensor in zip(subgraph.inputs, inputs, strict=True):
            frame.write(slot, tensor, frame.declared(slot))
        self._depth += 1
        try:
            self._run(frame)
        finally:
            self._depth -= 1
        return [frame.read(slot) for slot in subgraph.outputs]

    def _run(self, frame: Frame) -> None:
        for operation in frame.subgraph.operations:
            # Counted as they are met, since subgraphs that call each other multiply.
            self._work += 1 + len(operation.inputs + operation.outputs) // _OPERANDS_PER_LAYER
            if self._work > MAX_LAYERS:
                raise ModelError(f"the model is past the limit of {MAX_LAYERS:,} layers")
            spend(LAYER_BYTES)
            try:
                _translate(frame, operation)
            except (UnsupportedError, Unknown) as error:
                known = operation.kind in TRANSLATIONS
                detail = f" ({str(error) or 'a dynamic shape'})" if known else ""
                self._unsupported[operation.kind + detail] = None
                _skip(frame, operation)


def _translate(frame: Frame, operation: Operation) -> None:
    if operation.kind not in TRANSLATIONS:
        raise UnsupportedError
    outputs = [frame.declared(index) for index in operation.outputs]
    emit = Emitter(frame.scope, operation, outputs)
    with blame(f"{operation.kind} {emit.name!r}", ModelError), np.errstate(all="ignore"):
        _check_operands(operation)
        inputs = [None if index == -1 else frame.read(index) for index in operation.inputs]
        before = len(frame.scope.layers)
        results = TRANSLATIONS[operation.kind](emit, *inputs, **operation.options())
        results = results if isinstance(results, list) else [results]
        if len(results) != len(outputs):
            raise ModelError(f"it has {len(outputs)} outputs, and should have {len(results)}")
        results = [_store(emit, *pair) for pair in zip(results, outputs, strict=True)]
    fresh = {tensor for layer in frame.scope.layers[before:] for tensor in layer.outputs}
    for index, result, declared in zip(operation.outputs, results, outputs, strict=True):
        if result in fresh:
            result.name = declared.name
        frame.write(index, result, declared)
    for slot, value in emit.updates.items():
        frame.update(operation.inputs[slot], value)


def _check_operands(operation: Operation) -> None:
    """Against the translation's parameters, which admit None where an input may be left out."""
    named, rest = _parameters(TRANSLATIONS[operation.kind])
    count, least = len(operation.inputs), sum(each.default is each.empty for each in named)
    if count < least or (count > len(named) and rest is None):
        most = "" if least == len(named) else f" to {len(named)}"
        raise ModelError(f"it has {count} inputs, and takes {least}{' or more' if rest else most}")
    for slot, index in enumerate(operation.inputs):
        parameter = rest if rest and slot >= len(named) else named[slot]
        if index == -1 and "None" not in str(parameter.annotation):
            raise ModelError(f"its input {slot} is missing")
    if not operation.outputs and operation.kind not in _WITHOUT_OUTPUTS:
        raise ModelError("it has no outputs")


@functools.cache
def _parameters(
    translation: Translation,
) -> tuple[list[inspect.Parameter], inspect.Parameter | None]:
    """Those that take one input each, and the one that takes the rest."""
    _, *parameters = inspect.signature(translation).parameters.values()
    named = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    return named, next((each for each in parameters if each.kind is each.VAR_POSITIONAL), None)


def _store(emit: Emitter, result: Tensor, declared: Declared) -> Tensor:
    """A translation's result, in the element type and quantization that the file declares."""
    if result.dtype.kind in "iu" and declared.dtype.kind in "iu":
        result = emit.cast(result, declared.dtype)
    elif declared.quantization and not np.all(declared.quantization.scale):
        raise ModelError("its output has a scale of 0")
    else:
        result = emit.quantize(result, declared)
    if result.dtype != declared.dtype:
        raise ModelError(f"it gives {result.dtype}, and its output is of type {declared.dtype}")
    if declared.bits:
        low = -(1 << declared.bits - 1) if declared.dtype.kind == "i" else 0
        result = emit.raw("Clip", result, low, low + (1 << declared.bits) - 1)
    return emit.relabel(result, declared.quantization)


def _skip(frame: Frame, operation: Operation) -> None:
    """Stands in for an operator's outputs, so that the operators after it can be looked at."""
    for index in operation.outputs:
        try:
            declared = frame.declared(index)
        except UnsupportedError:
            continue  # whatever reads it meets the same error
        shape = tuple(unknown() if dim is None else dim for dim in declared.shape)
        tensor = Tensor(declared.name, declared.dtype, shape, quantization=declared.quantization)
        frame.write(index, tensor, declared)


def _public_names(frame: Frame, indices: Sequence[int], named: dict[str, int]) -> dict[str, int]:
    """The signature's names in the subgraph's order or, without a signature, the tensors' own."""
    if named:
        positions = {index: position for position, index in enumerate(indices)}
        if set(named.values()) != set(positions):
            raise ModelError("a signature does not match the inputs and outputs of its subgraph")
        return dict(sorted(named.items(), key=lambda entry: positions[entry[1]]))
    names = [frame.declared(index).name for index in indices]
    uses = Counter(names)
    unique = [name if uses[name] == 1 else f"{name}#{i}" for i, name in enumerate(names)]
    return dict(zip(unique, indices, strict=True))
