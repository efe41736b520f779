"""A first look at a whole model: its size, and everything in it that is not supported."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from onnx import AttributeProto, NodeProto

from manylane.checkpoints import LAYER_BYTES, spend
from manylane.errors import ModelError, UnsupportedError
from manylane.formats.onnx.catalogue import (
    OLDEST_OPSET,
    Functions,
    Opsets,
    domain_of,
    find_schema,
    opset_of,
    qualified_name,
    read_opsets,
)
from manylane.formats.onnx.upgrades import upgrades
from manylane.limits import MAX_LAYERS, MAX_NESTING
from manylane.operators import OPERATORS
from manylane.operators.signature import TYPE_ATTRIBUTES, unsupported_attributes


def survey(nodes: Iterable[NodeProto], opsets: Opsets, functions: Functions) -> None:
    surveyor = _Surveyor(functions)
    spend(LAYER_BYTES * surveyor.count(nodes, opsets, depth=0))
    if surveyor.missing:
        raise UnsupportedError(f"Manylane does not support: {'; '.join(sorted(surveyor.missing))}")


def check_limits(layers: int, depth: int) -> None:
    if layers > MAX_LAYERS:
        raise ModelError(f"the model is past the limit of {MAX_LAYERS:,} layers")
    if depth > MAX_NESTING:
        raise ModelError(f"subgraphs and functions nest past the limit of {MAX_NESTING} levels")


class _Surveyor:
    def __init__(self, functions: Functions) -> None:
        self.missing: set[str] = set()
        self._functions = functions
        self._sizes: dict[int, int | None] = {}

    def count(self, nodes: Iterable[NodeProto], opsets: Opsets, depth: int) -> int:
        """How many nodes there are once functions are inlined, found without inlining them."""
        nodes = list(nodes)
        total = len(nodes)
        check_limits(total, depth)
        for node in nodes:
            total += self._count_call(node, opsets, depth)
            for attribute in node.attribute:
                if attribute.type == AttributeProto.GRAPH:
                    total += self.count(attribute.g.node, opsets, depth + 1)
        check_limits(total, depth)
        return total

    def _count_call(self, node: NodeProto, opsets: Opsets, depth: int) -> int:
        function = self._functions.find(node)
        if function is None:
            self.missing.update(_unsupported(node, opset_of(node, opsets)))
            return 0
        if id(function) not in self._sizes:
            self._sizes[id(function)] = None
            inner = {**opsets, **read_opsets(function.opset_import)}
            self._sizes[id(function)] = self.count(function.node, inner, depth + 1)
        if (size := self._sizes[id(function)]) is None:
            raise ModelError(f"function {function.name!r} calls itself")
        return size


def _unsupported(node: NodeProto, version: int) -> Iterator[str]:
    op, domain = qualified_name(node), domain_of(node)
    definition, schema = OPERATORS.get(op), find_schema(domain, str(node.op_type), version)
    translated = bool(upgrades(op, version))
    if not (definition or translated or op == "Constant" or (schema and schema.is_function)):
        yield f"operator {_printable(op)}"
        return
    if schema and not domain and version < OLDEST_OPSET:
        oldest = find_schema(domain, node.op_type, OLDEST_OPSET)
        if oldest and oldest.attribute_types != schema.attribute_types:
            yield f"operator {op} at opset {version} (opsets start at {OLDEST_OPSET})"
            return
    if schema:
        schema.check_attributes(node)
    given = {}
    for attribute in node.attribute:
        name = str(attribute.name)
        if schema and name not in schema.attribute_types:
            yield f"attribute {_printable(name)} of {op}"
        elif not attribute.ref_attr_name:
            given[name] = _choice(attribute)
    if definition and not translated:
        for each in unsupported_attributes(definition, given):
            yield f"attribute {_printable(each)} of {op}"


def _choice(attribute: AttributeProto) -> int | str | None:
    """The value, if it is of a kind that operators list their choices for."""
    if attribute.type == AttributeProto.STRING:
        return attribute.s.decode(errors="replace")
    is_number = attribute.type == AttributeProto.INT and attribute.name not in TYPE_ATTRIBUTES
    return attribute.i if is_number else None


def _printable(name: str) -> str:
    return name if name.isprintable() and name else repr(name)
