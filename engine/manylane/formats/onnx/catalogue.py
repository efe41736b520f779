"""What a node's operator is: one of the model's functions, one of ours, or a standard function."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, OperatorSetIdProto, defs

from manylane.errors import ModelError, UnsupportedError
from manylane.graph import Tensor, dims

Opsets: TypeAlias = Mapping[str, int]

OLDEST_OPSET = 7
NEWEST_OPSETS = {"": 29, "ai.onnx.ml": 5}
"""The newest opsets whose meaning is known here, whatever the installed `onnx` knows."""
_LARGEST_VERSION = 2**31 - 1


@dataclass(frozen=True)
class Schema:
    """The standard's description of an operator at one opset."""

    proto: Any  # the stubs of OpSchema lack everything about functions
    attribute_types: Mapping[str, int]
    input_kinds: list[set[str]]
    """The first three letters of each slot's types, which tell kinds apart in both spellings."""
    variadic_outputs: bool

    @property
    def is_function(self) -> bool:
        return self.proto.has_function or self.proto.has_context_dependent_function

    def check_attributes(self, node: NodeProto) -> None:
        """A reference to a function's attribute has a type only once it is bound."""
        for each in node.attribute:
            if not each.ref_attr_name and each.type != self.attribute_types.get(
                each.name, each.type
            ):
                name = f"{self.proto.name} {node.name!r}"
                raise ModelError(f"{name}: attribute {each.name} has the wrong type")

    def check_kinds(self, inputs: Sequence[Tensor | None]) -> None:
        """Refuses a sequence in a slot for a tensor, and the like."""
        slots = itertools.chain(self.input_kinds, itertools.cycle(self.input_kinds[-1:]))
        for tensor, allowed in zip(inputs, slots, strict=False):
            if tensor and tensor.kind[:3] not in allowed:
                given = f"{tensor.name!r}, of kind {tensor.kind}"
                raise ModelError(f"{self.proto.name} cannot take {given}")

    def function(
        self, node: NodeProto, version: int, inputs: Sequence[Tensor | None]
    ) -> FunctionProto:
        """The body that the standard gives for `node`, with the defaults of its attributes."""
        if self.proto.has_function:
            newest = _newest(self.proto.function_opset_versions, version)
            body = self.proto.get_function_with_opset_version(newest)
        else:
            newest = _newest(self.proto.context_dependent_function_opset_versions, version)
            types = [_type_proto(tensor).SerializeToString() for tensor in inputs]
            try:
                body = self.proto.get_context_dependent_function_with_opset_version(
                    newest, node.SerializeToString(), types
                )
            except Exception as error:  # whatever its C++ threw
                raise ModelError(f"its function body cannot be built: {error}") from error
        function = FunctionProto.FromString(body)
        if not function.node:
            raise UnsupportedError(f"operator {node.op_type} with these inputs and attributes")
        for name, attribute in self.proto.attributes.items():
            if attribute.default_value.type:
                function.attribute_proto.append(attribute.default_value)
                function.attribute_proto[-1].name = name
        return function


@functools.lru_cache(maxsize=1024)
def find_schema(domain: str, op_type: str, version: int) -> Schema | None:
    """Runtimes took some operators before the standard did, so a later schema serves too."""
    if not (op_type + domain).isascii() or not defs.has(op_type, domain):
        return None
    if not defs.has(op_type, version, domain):
        version = _LARGEST_VERSION
    proto: Any = defs.get_schema(op_type, version, domain)
    types = {name: each.type.value for name, each in proto.attributes.items()}
    variadic = proto.outputs[-1].option == defs.OpSchema.FormalParameterOption.Variadic
    kinds = [{name[:3] for name in each.types} for each in proto.inputs]
    return Schema(proto, types, kinds, variadic)


def domain_of(proto: NodeProto | FunctionProto | OperatorSetIdProto) -> str:
    return "" if proto.domain == "ai.onnx" else str(proto.domain)


def qualified_name(node: NodeProto) -> str:
    return f"{domain}.{node.op_type}" if (domain := domain_of(node)) else str(node.op_type)


def read_opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    opsets = {domain_of(each): each.version for each in imports}
    for domain, version in opsets.items():
        if version > NEWEST_OPSETS.get(domain, version):
            raise UnsupportedError(
                f"opset {version} of {domain or 'ONNX'} is too new: the newest that Manylane knows "
                f"is {NEWEST_OPSETS[domain]}, so export the model with that or an older one"
            )
    # Some converters list a domain that they do not use with a meaningless version.
    return {domain: min(max(version, 1), _LARGEST_VERSION) for domain, version in opsets.items()}


def opset_of(node: NodeProto, opsets: Opsets) -> int:
    if not domain_of(node) and "" not in opsets:
        raise ModelError("the model does not say which opset it uses: the file may be cut short")
    return opsets.get(domain_of(node), 1)


class Functions:
    """The model's own functions."""

    def __init__(self, functions: Iterable[FunctionProto]) -> None:
        self._by_key = {(domain_of(f), f.name, f.overload): f for f in functions}

    def find(self, node: NodeProto) -> FunctionProto | None:
        if not self._by_key:
            return None
        return self._by_key.get((domain_of(node), node.op_type, node.overload))


def bind(node: NodeProto, arguments: Mapping[str, AttributeProto]) -> NodeProto:
    """`node`, with references to its function's attributes replaced by their values."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    bound = NodeProto()
    bound.CopyFrom(node)
    del bound.attribute[:]
    for attribute in node.attribute:
        value = arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if not isinstance(attribute.name, str):  # protobuf reads such a name, and cannot write it
            raise ModelError(f"the name of attribute {attribute.name!r} is not UTF-8")
        if value is not None:
            bound.attribute.append(value)
            bound.attribute[-1].name = attribute.name
    return bound


def _newest(versions: Sequence[int], at_most: int) -> int:
    return max((version for version in versions if version <= at_most), default=min(versions))


def _type_proto(tensor: Tensor | None) -> onnx.TypeProto:
    if tensor is None:
        return onnx.TypeProto()
    shape = None if tensor.shape is None else [dims.label(dim) for dim in tensor.shape]
    return onnx.helper.make_tensor_type_proto(
        onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype), shape
    )
