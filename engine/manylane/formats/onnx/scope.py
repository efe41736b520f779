"""Turning the nodes of a graph or a function into layers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto

from manylane.derivations import as_array
from manylane.errors import ModelError
from manylane.faults import blame, locating
from manylane.formats.onnx.catalogue import (
    Functions,
    Opsets,
    bind,
    domain_of,
    find_schema,
    opset_of,
    qualified_name,
    read_opsets,
)
from manylane.formats.onnx.control_flow import CONTROL_FLOW, Subgraph
from manylane.formats.onnx.node import Node
from manylane.formats.onnx.ordering import in_running_order
from manylane.formats.onnx.survey import check_limits
from manylane.formats.onnx.upgrades import upgrades
from manylane.formats.onnx.values import Decoder
from manylane.graph import Array, Graph, Layer, Tensor
from manylane.operators import OPERATORS
from manylane.operators.emitter import Emitter
from manylane.operators.foresight import Foresight

_CONSTANT_TYPES: dict[str, Any] = {"float": np.float32, "int": np.int64, "string": object}


@dataclass
class Model:
    """What all the scopes of one model share."""

    decoder: Decoder
    functions: Functions
    foresight: Foresight = field(default_factory=Foresight)
    node_count: int = 0


@dataclass
class Scope:
    """One namespace of tensors: the main graph, a subgraph, or one call of a function.

    outer: the scope whose names a subgraph can see.
    captured: for each tensor that it took from there, the input that stands for it here.
    arguments: the attributes of the function being inlined.
    """

    model: Model
    opsets: Opsets
    layers: list[Layer] = field(default_factory=list)
    tensors: dict[str, Tensor | None] = field(default_factory=dict)
    outer: Scope | None = None
    captured: dict[Tensor, Tensor] = field(default_factory=dict)
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)
    prefix: str = ""
    depth: int = 0
    certain: bool = True

    def import_graph(self, proto: GraphProto, inputs: list[Tensor]) -> Graph:
        for tensor in inputs:
            self._define(tensor.name, tensor)
        for dense in proto.initializer:
            with blame(f"tensor {dense.name!r}", ModelError):
                self._define_constant(dense.name, self.model.decoder.tensor(dense))
        for sparse in proto.sparse_initializer:
            with blame(f"tensor {sparse.values.name!r}", ModelError):
                self._define_constant(sparse.values.name, self.model.decoder.sparse_tensor(sparse))
        self._import_nodes(proto.node)
        outputs = self._outputs([str(output.name) for output in proto.output])
        return Graph(inputs, outputs, self.layers, str(proto.name))

    def _outputs(self, names: list[str]) -> list[Tensor]:
        results = [tensor for name in names if (tensor := self._find(name))]
        if len(results) < len(names):
            raise ModelError("an output of the graph has no name")
        return Emitter("", self.layers, self.model.foresight).own(results, names)

    def _define(self, name: str, tensor: Tensor | None) -> None:
        if name in self.tensors:
            raise ModelError(f"tensor {name!r} is defined twice")
        if name:
            self.tensors[name] = tensor

    def _define_constant(self, name: str, value: Array) -> None:
        # Exporters repeat initializers that several nodes share, and the last one counts.
        self.tensors[str(name)] = Tensor.constant(value, str(name))

    def _find(self, name: str) -> Tensor | None:
        if not name or name in self.tensors:
            return self.tensors.get(name) if name else None
        if self.outer is None:
            raise ModelError(f"tensor {name!r} is used, and nothing defines it")
        tensor = self.outer._find(name)
        if tensor is None or tensor.value is not None:
            return tensor
        if tensor not in self.captured:
            self.captured[tensor] = replace(tensor)
            self.model.foresight.note_same(self.captured[tensor], tensor)
        return self.captured[tensor]

    def _import_nodes(self, nodes: Sequence[NodeProto]) -> None:
        self.model.node_count += len(nodes)
        check_limits(self.model.node_count, self.depth)
        for node in in_running_order(nodes):
            name = self.prefix + str(node.name or next(filter(None, node.output), ""))
            with locating(f"{node.op_type!s} {name!r}"):
                results = self._import_node(bind(node, self.arguments), name)
            if any(node.output[len(results) :]):
                raise ModelError(f"{node.op_type!r} {name!r} has more outputs than it can give")
            for output, tensor in zip(node.output, results, strict=False):
                self._define(str(output), tensor)

    def _import_node(self, proto: NodeProto, name: str) -> Sequence[Tensor | None]:
        inputs = [self._find(str(each)) for each in proto.input]
        if function := self.model.functions.find(proto):
            return self._inline(function, proto, name, inputs)
        op, version = qualified_name(proto), opset_of(proto, self.opsets)
        schema, steps = find_schema(domain_of(proto), proto.op_type, version), upgrades(op, version)
        if schema:
            schema.check_attributes(proto)
            schema.check_kinds(inputs)
        if op == "Constant":
            return [self._constant(proto)]
        if op not in OPERATORS and schema and schema.is_function:
            return self._inline(schema.function(proto, version, inputs), proto, name, inputs)
        outputs = [str(each) for each in proto.output]
        while len(outputs) > 1 and not outputs[-1] and not (schema and schema.variadic_outputs):
            outputs.pop()
        outputs = [each and self.prefix + each for each in outputs]
        node = Node(name, self.layers, self.model.foresight, self.certain, op=op, version=version)
        node.inputs, node.outputs, node.attributes = inputs, outputs, self._attributes(proto)
        for step in steps:
            step(node)
        if op in CONTROL_FLOW:
            CONTROL_FLOW[op](node, self._subgraph)
        return node.finish()

    def _attributes(self, proto: NodeProto) -> dict[str, Any]:
        with blame(f"{proto.op_type!s} {proto.name!r}", ModelError):
            values = {str(a.name): self.model.decoder.attribute(a) for a in proto.attribute}
        return {name: value for name, value in values.items() if value is not None}

    def _constant(self, proto: NodeProto) -> Tensor:
        attributes = self._attributes(proto)
        if len(attributes) != 1 or len(proto.output) != 1:
            raise ModelError(f"Constant {proto.name!r}: it must have one attribute and one output")
        ((key, value),) = attributes.items()
        dtype = _CONSTANT_TYPES.get(key.removeprefix("value_").removesuffix("s"))
        return Tensor.constant(as_array(value, dtype), self.prefix + str(proto.output[0]))

    def _inline(
        self, function: FunctionProto, call: NodeProto, name: str, inputs: list[Tensor | None]
    ) -> list[Tensor | None]:
        if len(inputs) > len(function.input):
            raise ModelError(f"{name!r} has more inputs than function {function.name!r} takes")
        scope = Scope(
            self.model,
            {**self.opsets, **read_opsets(function.opset_import)},
            self.layers,
            arguments={each.name: each for each in (*function.attribute_proto, *call.attribute)},
            prefix=f"{name}/",
            depth=self.depth + 1,
            certain=self.certain,
        )
        for slot, parameter in enumerate(function.input):
            scope._define(str(parameter), inputs[slot] if slot < len(inputs) else None)
        scope._import_nodes(function.node)
        wanted = zip(function.output, call.output, strict=False)
        return [scope._find(str(output)) if used else None for output, used in wanted]

    def _subgraph(self, proto: GraphProto, likes: Sequence[Tensor]) -> Subgraph:
        constants = {each.name for each in proto.initializer}
        names = [str(each.name) for each in proto.input if each.name not in constants]
        if len(names) != len(likes):
            raise ModelError(
                f"subgraph {proto.name!r} has {len(names)} inputs, and gets {len(likes)}"
            )
        inputs = [
            Tensor(name, like.dtype, like.shape, kind=like.kind)
            for name, like in zip(names, likes, strict=True)
        ]
        scope = replace(
            self,
            layers=[],
            tensors={},
            outer=self,
            captured={},
            depth=self.depth + 1,
            certain=False,
        )
        return Subgraph(scope.import_graph(proto, inputs), scope.captured)
