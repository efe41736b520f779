"""Turning an optimized graph into blocks and segments that no longer refer to it."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from manylane.assembly.details import describe
from manylane.assembly.partition import Stretch, originals, partition
from manylane.assembly.recipes import Node, Recipe, Tracer, choose
from manylane.assembly.settling import settle
from manylane.backends.interface import Backend, Workload
from manylane.backends.native.operands import Operand, known, weight
from manylane.backends.native.workload import NativeBackend, NativeWorkload
from manylane.backends.third_party import create_workload, is_built_in
from manylane.derivations import Keep
from manylane.errors import ModelError
from manylane.executable import Block, Call, Executable, Segment, Stage
from manylane.faults import blame
from manylane.graph import Array, Graph, Layer, LayerInfo, Tensor, subgraphs

_SMALLEST_WEIGHT = 256
"""In bytes. Smaller constants are copied into each tape."""


class Assembly(NamedTuple):
    """An executable, and the code that it needs: for its calls, and for its open segments."""

    executable: Executable
    workloads: dict[Call, Workload]
    tracers: dict[Segment, Tracer]


def assemble(
    graph: Graph, backends: Sequence[Backend], keep: Keep, *, layer_by_layer: bool = False
) -> Assembly:
    """Packs the weights, loads the kernels, which may compile them, and traces each segment.

    `keep` interns a weight: it gives an equal, C-contiguous array, aligned to 64 bytes, whose
    address never changes. With `layer_by_layer`, each layer is a stage, and keeps all its outputs.
    """
    assembler = _Assembler(graph, backends, keep, layer_by_layer)
    with graph.profiler.phase("packing"):
        body, encoder, encoded, wrappers = assembler.whole(graph)
    with graph.profiler.phase("kernels"):
        assembler.load_kernels()
    with graph.profiler.phase("tracing"):
        tracers = assembler.trace()
    layers, ports = tuple(assembler.infos.values()), -len(graph.slots) or None
    is_native = isinstance(body, Segment) or all(x.backend in assembler.native for x in layers)
    executable = Executable(
        name=graph.name,
        inputs=tuple(tensor.info for tensor in graph.inputs[:ports]),
        outputs=graph.output_infos[:ports],
        state=tuple(graph.slots),
        has_independent_rows=graph.has_independent_rows,
        aliases=graph.aliases,
        metadata=graph.metadata,
        layers=layers,
        body=body,
        encoder=encoder,
        encoded=encoded,
        wrappers=wrappers,
        is_native=is_native,
        details=[assembler.describe(layer) for layer in assembler.infos],
    )
    return Assembly(executable, assembler.workloads, tracers)


class _Whole(NamedTuple):
    """Fields of an `Executable`."""

    body: Segment | Block
    encoder: Call | None
    encoded: tuple[int, ...]
    wrappers: dict[int, Call]


class _Numbering:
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


class _Assembler:
    def __init__(
        self, graph: Graph, backends: Sequence[Backend], keep: Keep, layer_by_layer: bool
    ) -> None:
        layers = [layer for each in graph.walk() for layer in each.layers]
        self.infos = {
            layer: LayerInfo(index, layer.name, layer.op, layer.backend or "")
            for index, layer in enumerate(layers)
        }
        self.native: dict[str | None, NativeBackend] = {
            each.name: each for each in backends if isinstance(each, NativeBackend)
        }
        self.workloads: dict[Call, Workload] = {}
        self._backends: dict[str | None, Backend] = {each.name: each for each in backends}
        self._keep, self._layer_by_layer = keep, layer_by_layer
        self._kept: dict[Tensor, Array] = {}
        self._arranged: dict[Layer, NativeWorkload] = {}
        self._tracers: dict[Segment, Tracer] = {}

    def whole(self, graph: Graph) -> _Whole:
        """One segment if that can be all but the edges, which spares a run the generator."""
        if self._layer_by_layer:
            return _Whole(self._block(graph), None, (), {})
        ports = -len(graph.slots) or None
        read = Counter(tensor for layer in graph.layers for tensor in layer.operands)
        last = {tensor for tensor in graph.outputs[:ports] if not read[tensor]}
        wrappers = {x.output: x for x in graph.layers if x.output in last and self._only_wraps(x)}
        outputs = [wrappers[x].operand(0) if x in wrappers else x for x in graph.outputs]
        layers = [layer for layer in graph.layers if layer.output not in wrappers]
        encoder, numbers = None, dict[Tensor, Tensor]()
        read.update(graph.outputs)
        if layers and self._only_encodes(
            layers[0], {x for x in graph.inputs[:ports] if read[x] == 1}
        ):
            first = layers.pop(0)
            encoder = Call(self.infos[first], first.attributes, {})
            numbers = dict(zip(first.operands, first.outputs, strict=True))
        inputs, parts = [numbers.get(x, x) for x in graph.inputs], partition(layers, self.native)
        is_plain = all(t.kind == "tensor" and t.dtype.kind in "biuf" for t in (*inputs, *outputs))
        body: Segment | Block
        if is_plain and len(parts) == 1 and isinstance(parts[0], Stretch):
            body = self._segment(parts[0], inputs, outputs)
        else:
            body = self._block(Graph(inputs, outputs, layers))
        calls = {
            slot: Call(self.infos[layer], layer.attributes, {})
            for slot, layer in enumerate(map(wrappers.get, graph.outputs))
            if layer
        }
        return _Whole(body, encoder, tuple(map(graph.inputs.index, numbers)), calls)

    def load_kernels(self) -> None:
        for name, backend in self.native.items():
            if any(info.backend == name for info in self.infos.values()):
                ours = [x.kernels for layer, x in self._arranged.items() if layer.backend == name]
                backend.load(itertools.chain.from_iterable(ours))

    def trace(self) -> dict[Segment, Tracer]:
        """Gives each segment its blueprints, or else leaves it open, and gives its tracer."""
        for segment, tracer in self._tracers.items():
            segment.blueprints.extend(tracer.for_all_requests() or ())
        return {each: tracer for each, tracer in self._tracers.items() if not each.blueprints}

    def describe(self, layer: Layer) -> dict[str, Any]:
        kernels, weights = [], []
        if workload := self._arranged.get(layer):
            kernels, weights = workload.kernels, workload.weights
        return describe(layer, self.infos[layer], kernels, sum(x.nbytes for x in weights))

    def _only_wraps(self, layer: Layer) -> bool:
        """Nearly every exported classifier ends by turning numbers into dicts, or into names."""
        names = layer.op == "Lookup" and layer.output.dtype.hasobject
        wraps = names or layer.op == "ai.onnx.ml.ZipMap"
        takes_numbers = wraps and not layer.operand(0).dtype.hasobject
        return takes_numbers and is_built_in(self._backends[layer.backend])

    def _only_encodes(self, layer: Layer, inputs: set[Tensor]) -> bool:
        return (
            layer.op == "Intern"
            and is_built_in(self._backends[layer.backend])
            and len(layer.inputs) == len(layer.outputs)
            and inputs.issuperset(layer.operands)
        )

    def _block(self, graph: Graph) -> Block:
        parts = partition(graph.layers, self.native, layer_by_layer=self._layer_by_layer)
        last_use: dict[Tensor, int] = {}
        for index, part in enumerate(parts):
            for layer in part.layers if isinstance(part, Stretch) else [part]:
                last_use.update(dict.fromkeys((*layer.operands, *layer.outputs), index))
        last_use.update(dict.fromkeys(graph.outputs, len(parts)))
        number, stages = _Numbering(graph.inputs, self._value), []
        for index, part in enumerate(parts):
            inputs: Sequence[Tensor | None]
            instruction: Segment | Call
            if isinstance(part, Stretch):
                read = dict.fromkeys(t for layer in part.layers for t in layer.operands)
                inputs = entering = [t for t in read if t.value is None and t not in part.producers]
                outputs = [t for t in part.producers if last_use[t] > index or self._layer_by_layer]
                layer, instruction = part.layers[0], self._segment(part, entering, outputs)
            else:
                layer, instruction = part, self._call(part)
                inputs, outputs = part.inputs, part.outputs
            spent = [t for t in (*inputs, *outputs) if t and last_use[t] == index]
            slots = number(inputs), number(outputs), number(spent)
            stages.append(Stage(instruction, self.infos[layer], [t.name for t in outputs], *slots))
        results = number(graph.outputs)
        return Block(stages, number.contents, results)

    def _call(self, layer: Layer) -> Call:
        graphs = subgraphs(layer)
        attributes = {key: value for key, value in layer.attributes.items() if key not in graphs}
        call = Call(self.infos[layer], attributes, {k: self._block(x) for k, x in graphs.items()})
        if not graphs:
            self.workloads[call] = self._workload(layer)
        return call

    def _segment(self, stretch: Stretch, inputs: list[Tensor], outputs: list[Tensor]) -> Segment:
        backend = self.native[stretch.backend]
        keyed = [slot for slot, tensor in enumerate(inputs) if tensor in stretch.keyed]
        segment = Segment(backend.linker, [tensor.info for tensor in inputs], keyed, [])
        recipe = self._recipe(stretch, inputs, outputs)
        self._tracers[segment] = Tracer(recipe, segment.inputs, keyed, backend.copy)
        return segment

    def _recipe(self, stretch: Stretch, inputs: list[Tensor], outputs: list[Tensor]) -> Recipe:
        number, nodes = _Numbering(inputs, self._operand), []

        def add(layer: Layer, arrange: Any, reads: Iterable[Tensor | None], owner: Layer) -> None:
            slots, shapes = (number(reads), number(layer.outputs)), [x.shape for x in layer.outputs]
            nodes.append(Node(self.infos[owner].id, str(layer), arrange, *slots, shapes))

        for layer in stretch.layers:
            if layer in stretch.settled:
                for each in originals(layer):
                    arrange = partial(settle, each.op, each.attributes, each.output.dtype)
                    add(each, arrange, each.inputs, layer)
            elif layer in stretch.branches:
                graphs = subgraphs(layer)
                recipes = {
                    name: self._recipe(branch, graphs[name].inputs, graphs[name].outputs)
                    for name, branch in stretch.branches[layer].items()
                }
                add(layer, partial(choose, recipes), layer.inputs, layer)
            else:
                workload = self._native(layer)
                reads = [
                    _shape_only(tensor) if tensor and slot in workload.absorbed else tensor
                    for slot, tensor in enumerate(layer.inputs)
                ]
                add(layer, workload.arrange, reads, layer)
        results = number(outputs)
        return Recipe([tensor.shape for tensor in inputs], nodes, number.contents, results)

    def _workload(self, layer: Layer) -> Any:
        with blame(layer, ModelError):
            return create_workload(self._backends[layer.backend], layer)

    def _native(self, layer: Layer) -> NativeWorkload:
        workload = self._arranged[layer] = self._workload(layer)
        for each in workload.weights:
            each.value = each.places[0].buffer.content = self._keep(each.array)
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
        value = self._value(constant)
        return (weight if value.nbytes >= _SMALLEST_WEIGHT else known)(value, constant.name)


class _Absorbed(Tensor):
    """A constant that a workload has packed, of which arranging needs only the shape."""


def _shape_only(constant: Tensor) -> Tensor:
    return _Absorbed(constant.name, constant.dtype, constant.shape, constant.array)
