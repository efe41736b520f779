"""Turning an optimized graph into blocks and segments that no longer refer to it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from manylane.backends.cpu.backend import SHAPE_READERS
from manylane.backends.cpu.machine.kernel import Kernel, find_kernel
from manylane.backends.cpu.machine.target import current_target
from manylane.backends.cpu.tape import Operand, Tape, known
from manylane.backends.cpu.workload import NativeWorkload
from manylane.backends.interface import Backend
from manylane.backends.third_party import create_workload
from manylane.errors import ModelError
from manylane.execution import block
from manylane.execution.block import Action, Block, Observer, Stage
from manylane.execution.partition import Stretch, originals, partition
from manylane.execution.segment import Node, Recipe, Segment
from manylane.graph import Array, Graph, Layer, LayerInfo, Tensor, subgraphs
from manylane.operators import OPERATORS, Operator, blame, compute

Keep: TypeAlias = Callable[[Array], Array]

_SMALLEST_WEIGHT = 256
"""In bytes. Smaller constants are copied into each tape."""


class Numbering:
    """Gives tensors positions in a list, and fills in those of constants."""

    def __init__(self, inputs: Sequence[Tensor], constant: Callable[[Tensor], Any]) -> None:
        self.contents: list[Any] = [None] * len(inputs)
        self._slots: dict[Tensor | None, int] = {t: slot for slot, t in enumerate(inputs)}
        self._constant = constant

    def __call__(self, tensors: Iterable[Tensor | None]) -> list[int]:
        return [self._slot(tensor) for tensor in tensors]

    def _slot(self, tensor: Tensor | None) -> int:
        if tensor not in self._slots:
            self._slots[tensor] = len(self.contents)
            is_constant = tensor is not None and tensor.value is not None
            self.contents.append(self._constant(tensor) if tensor and is_constant else None)
        return self._slots[tensor]


class Assembler:
    """Lives for one load. Afterwards, `kernels` and `weight_bytes` say what each layer uses."""

    def __init__(
        self,
        infos: Mapping[Layer, LayerInfo],
        backends: Sequence[Backend],
        keep: Keep,
        observer: Observer | None,
    ) -> None:
        self.kernels: dict[Layer | None, list[Kernel]] = {}
        self.weight_bytes: dict[Layer, int] = {}
        self._infos, self._keep, self._observer = infos, keep, observer
        self._backends = {backend.name: backend for backend in backends}
        self._kept: dict[Tensor, Array] = {}

    def whole(self, graph: Graph) -> Segment | Block:
        """One segment if that can be the whole graph, which spares a run the generator."""
        wrappers = {layer.output: layer for layer in graph.layers if _only_wraps(layer)}
        outputs = [
            wrappers[each].operand(0) if each in wrappers else each for each in graph.outputs
        ]
        rest = partition([layer for layer in graph.layers if not _only_wraps(layer)])
        plain = all(
            t.kind == "tensor" and t.dtype.kind in "biuf" for t in (*graph.inputs, *outputs)
        )
        if plain and not self._observer and len(rest) == 1 and isinstance(rest[0], Stretch):
            segment = self._segment(rest[0], graph.inputs, outputs)
            for slot, tensor in enumerate(graph.outputs):
                if layer := wrappers.get(tensor):
                    segment.wrappers[slot] = partial(
                        OPERATORS[layer.op].compute, **layer.attributes
                    )
            return segment
        return self._block(graph)

    def _block(self, graph: Graph) -> Block:
        parts = partition(graph.layers, layer_by_layer=self._observer is not None)
        last_use: dict[Tensor, int] = {}
        for index, part in enumerate(parts):
            for layer in part.layers if isinstance(part, Stretch) else [part]:
                last_use.update(dict.fromkeys((*layer.operands, *layer.outputs), index))
        last_use.update(dict.fromkeys(graph.outputs, len(parts)))
        number, stages = Numbering(graph.inputs, self._value), []
        for index, part in enumerate(parts):
            inputs: Sequence[Tensor | None]
            if isinstance(part, Stretch):
                read = dict.fromkeys(t for layer in part.layers for t in layer.operands)
                inputs = entering = [t for t in read if t.value is None and t not in part.producers]
                outputs = [t for t in part.producers if last_use[t] > index or self._observer]
                action: Action = partial(block.launch, self._segment(part, entering, outputs))
                layer = part.layers[0]
            else:
                layer, inputs, outputs, action = part, part.inputs, part.outputs, self._host(part)
            if self._observer:
                names = [tensor.name for tensor in outputs]
                action = partial(block.observed, action, self._observer, self._infos[layer], names)
            spent = [t for t in (*inputs, *outputs) if t and last_use[t] == index]
            stages.append(Stage(action, number(inputs), number(outputs), number(spent)))
        results = number(graph.outputs)
        return Block(stages, number.contents, results, parallel=bool(self.kernels))

    def _host(self, layer: Layer) -> Action:
        info, graphs = self._infos[layer], subgraphs(layer)
        if not graphs:
            return partial(block.host, info, self._workload(layer), len(layer.outputs))
        attributes = {key: value for key, value in layer.attributes.items() if key not in graphs}
        blocks = {name: self._block(graph) for name, graph in graphs.items()}
        return partial(
            block.control, info, partial(OPERATORS[layer.op].compute, **attributes), blocks
        )

    def _segment(self, stretch: Stretch, inputs: list[Tensor], outputs: list[Tensor]) -> Segment:
        keyed = [slot for slot, tensor in enumerate(inputs) if tensor in stretch.keyed]
        self.kernels[None] = [copy := find_kernel(current_target(), "copy.copy")]
        recipe = self._recipe(stretch, inputs, outputs)
        return Segment(recipe, [tensor.info for tensor in inputs], keyed, copy)

    def _recipe(self, stretch: Stretch, inputs: list[Tensor], outputs: list[Tensor]) -> Recipe:
        number, nodes = Numbering(inputs, self._operand), []

        def add(layer: Layer, plan: Any, reads: Iterable[Tensor | None], owner: Layer) -> None:
            slots = number(reads), number(layer.outputs)
            nodes.append(Node(self._infos[owner].id, str(layer), plan, *slots))

        for layer in stretch.layers:
            if layer in stretch.settled:
                for each in originals(layer):
                    add(
                        each,
                        partial(_settle, OPERATORS[each.op], each.attributes),
                        each.inputs,
                        layer,
                    )
            elif layer in stretch.branches:
                graphs = subgraphs(layer)
                recipes = {
                    name: self._recipe(branch, graphs[name].inputs, graphs[name].outputs)
                    for name, branch in stretch.branches[layer].items()
                }
                add(layer, partial(_choose, recipes), layer.inputs, layer)
            else:
                workload = self._native(layer)
                reads = [
                    _shape_only(tensor) if tensor and slot in workload.absorbed else tensor
                    for slot, tensor in enumerate(layer.inputs)
                ]
                add(layer, workload.plan, reads, layer)
        results = number(outputs)
        return Recipe(nodes, number.contents, results)

    def _workload(self, layer: Layer) -> Any:
        with blame(layer, ModelError):
            return create_workload(self._backends[layer.backend or ""], layer)

    def _native(self, layer: Layer) -> NativeWorkload:
        workload: NativeWorkload = self._workload(layer)
        for weight in workload.weights:
            weight.value = self._keep(weight.array)
            weight.address = weight.value.ctypes.data
        self.kernels[layer] = workload.kernels
        self.weight_bytes[layer] = sum(weight.nbytes for weight in workload.weights)
        return workload

    def _value(self, constant: Tensor) -> Array:
        """A constant's value, apart from the model's file, which a view would keep in memory."""
        if constant not in self._kept:
            value = constant.array
            is_weight = value.nbytes >= _SMALLEST_WEIGHT and not value.dtype.hasobject
            self._kept[constant] = self._keep(value) if is_weight else value.copy()
        return self._kept[constant]

    def _operand(self, constant: Tensor) -> Operand:
        if isinstance(constant, _Absorbed):
            return Operand(constant.name, constant.dtype, constant.array.shape)
        operand = known(self._value(constant), constant.name)
        if operand.nbytes >= _SMALLEST_WEIGHT:
            operand.address = operand.array.ctypes.data
        return operand


def _only_wraps(layer: Layer) -> bool:
    """ZipMap ends nearly every exported classifier, and only turns an output into dicts."""
    return (layer.op, layer.backend) == ("ai.onnx.ml.ZipMap", "reference")


class _Absorbed(Tensor):
    """A constant that a workload has packed, of which planning needs only the shape."""


def _shape_only(constant: Tensor) -> Tensor:
    return _Absorbed(constant.name, constant.dtype, constant.shape, constant.array)


def _settle(
    definition: Operator, attributes: dict[str, Any], _: Tape, *inputs: Operand | None
) -> list[Operand]:
    if definition.name == "Dimensions":
        return [known(definition.compute(*inputs, **attributes))]
    if definition.name in SHAPE_READERS:
        values: list[Any] = [np.broadcast_to(0, each.shape) for each in inputs if each]
    else:
        values = [each.array if each else None for each in inputs]
    return [known(result) for result in compute(definition, values, attributes)]


def _choose(
    branches: Mapping[str, Recipe], tape: Tape, condition: Operand, *captures: Operand
) -> list[Operand]:
    branch = branches["then_branch" if condition.array.item() else "else_branch"]
    return branch.record(tape, captures)
