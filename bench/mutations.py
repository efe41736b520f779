"""Damaged copies of a model file: bytes changed at random, or fields given awkward values."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, MutableSequence, Sequence
from random import Random
from typing import Any

import flatbuffers
import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from onnx import AttributeProto, TensorProto, helper, numpy_helper

_SMALL = 256
"""In bytes. A larger constant is a weight, whose values decide no size or index."""
_EDGES = (0, 1, -1, 2, -2, 3, 4, 5, 7, 8, 17, 127, 128, 255, 256, -129, 1000, 65536, 1 << 20)
_WIDE_EDGES = ((1 << 31) - 1, -(1 << 31), 1 << 32, 1 << 62, (1 << 63) - 1, -(1 << 63))
_REALS = (0.0, -0.0, 1.0, -1.0, 0.5, 3.0, 1e-45, 1e-20, 1e20, 3e38, np.inf, -np.inf, np.nan)
_WORDS = b"SAME_UPPER SAME_LOWER VALID linear cubic nearest reflect edge wrap reverse x".split()
_OPERATORS = sorted({each.name for each in onnx.defs.get_all_schemas() if not each.domain})


def mutator(data: bytes) -> Mutator:
    return TfliteMutator(data) if data[4:8] == b"TFL3" else OnnxMutator(data)


def awkward(value: Any, rng: Random) -> Any:
    """A number of the same kind: near `value`, or at the edge of a range."""
    if isinstance(value, float):
        return rng.choice((*_REALS, value / 2, value / 1024, -value))
    if rng.random() < 0.5:
        return _wrap(rng.choice((value + 1, value - 1, value * 2, value // 2, -value)), 64)
    return rng.choice(_EDGES + _WIDE_EDGES)


def change_array(array: Any, rng: Random) -> Any:
    """A copy with an awkward element, or in a slightly different shape."""
    if array.size and array.dtype.kind in "iuf" and rng.random() < 0.5:
        array, at = array.copy(), rng.randrange(array.size)
        where = slice(None) if rng.random() < 0.15 else at
        array.flat[where] = np.array(awkward(array.flat[at].item(), rng)).astype(array.dtype)
        return array
    shape = list(array.shape)
    if rng.random() < 0.15:
        shape = rng.choice(([], [0], [1], [1, *shape], [*shape, 1], [array.size]))
    else:
        _change_list(shape, rng)
    shape = [min(abs(dim), 2 * max(array.shape, default=1) + 1) for dim in shape]
    return resized(array, shape)


def resized(array: Any, shape: Sequence[int]) -> Any:
    filler = np.array(["" if array.dtype.hasobject else 0]).astype(array.dtype)
    return np.resize(array if array.size else filler, shape)


def converted(array: Any, dtype: Any) -> Any:
    """`array` in any other element type, with as much of its values as comes easily."""
    if array.dtype == dtype:
        return array
    numbers = np.ones(array.shape) if array.dtype.hasobject else array
    numbers = numbers.real.astype(np.float32)
    return numbers.astype(str).astype(object) if dtype.hasobject else numbers.astype(dtype)


def _wrap(value: int, bits: int) -> int:
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


class Mutator:
    def __init__(self, data: bytes, weights: Iterable[tuple[int, int]]) -> None:
        self.data = data
        is_structure = np.ones(len(data), bool)
        for start, end in weights:
            is_structure[start:end] = False
        self._structure = np.flatnonzero(is_structure)

    def mutate(self, rng: Random) -> bytes:
        changes = rng.choice((1, 1, 1, 2, 2, 4))
        return (self._change_bytes if rng.random() < 0.3 else self._change_fields)(rng, changes)

    def _change_bytes(self, rng: Random, changes: int) -> bytes:
        data = bytearray(self.data)
        for _ in range(changes):
            at = int(self._structure[rng.randrange(len(self._structure))])
            data[at] = rng.choice((data[at] ^ 1 << rng.randrange(8), awkward(data[at], rng) % 256))
        return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.02 else data)

    def _change_fields(self, rng: Random, changes: int) -> bytes:
        raise NotImplementedError


class OnnxMutator(Mutator):
    def __init__(self, data: bytes) -> None:
        self._model = onnx.load_from_string(data)
        if any(each.external_data for each in _constants(self._model.graph)):
            raise ValueError("copies are loaded as bytes, so they cannot have external data")
        stored = [each.SerializeToString() for each in _constants(self._model.graph)]
        starts = [(data.find(each), len(each)) for each in stored if len(each) > _SMALL]
        super().__init__(data, [(at + 48, at + size - 16) for at, size in starts if at >= 0])

    def _change_fields(self, rng: Random, changes: int) -> bytes:
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        graphs = [graph for graph in _graphs(model.graph) if graph.node]
        for _ in range(changes):
            (graph,) = rng.choices(graphs, [len(each.node) for each in graphs])
            rng.choice(_ONNX_CHANGES)(graph, rng)
        if rng.random() < 0.03:
            rng.choice(model.opset_import).version = rng.randrange(1, 28)
        return model.SerializeToString()


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (each for node in graph.node for each in node.attribute):
        if attribute.type == AttributeProto.GRAPH:
            yield from _graphs(attribute.g)


def _constants(root: onnx.GraphProto) -> Iterator[TensorProto]:
    for graph in _graphs(root):
        yield from graph.initializer
        yield from (each.t for node in graph.node for each in node.attribute if each.HasField("t"))


def _change_list(values: MutableSequence[Any], rng: Random) -> None:
    at, dice = rng.randrange(len(values) or 1), rng.random()
    if not values or dice < 0.08:
        values.append(values[-1] if values else 1)
    elif dice < 0.16:
        del values[at]
    elif dice < 0.3:
        values[at], values[-1] = values[-1], values[at]
    else:
        values[at] = awkward(values[at], rng)


def _change_attribute(graph: onnx.GraphProto, rng: Random) -> None:
    nodes = [node for node in graph.node if node.attribute and node.op_type != "Constant"]
    for each in [rng.choice(rng.choice(nodes).attribute)] if nodes else []:
        if each.type == AttributeProto.INT:
            each.i = awkward(each.i, rng)
        elif each.type == AttributeProto.FLOAT:
            each.f = awkward(each.f, rng)
        elif each.type == AttributeProto.STRING:
            each.s = rng.choice(_WORDS)
        elif each.strings:
            each.strings[rng.randrange(len(each.strings))] = rng.choice([*each.strings, b"x"])
        else:
            _change_list(each.floats or each.ints, rng)


def _add_attribute(graph: onnx.GraphProto, rng: Random) -> None:
    """Gives a node an attribute that it has left at its default, or takes one away."""
    node = rng.choice(graph.node)
    if not onnx.defs.has(node.op_type, node.domain):
        return
    known = onnx.defs.get_schema(node.op_type, node.domain).attributes
    for name in rng.sample(sorted(known), min(len(known), 1)):
        if present := [each for each in node.attribute if each.name == name]:
            node.attribute.remove(present[0])
            continue
        numbers = [awkward(1, rng)] * rng.choice((1, 2, 2, 4))
        values = {"INT": numbers[0], "INTS": numbers, "FLOAT": awkward(1.0, rng)}
        value = values.get(known[name].type.name, rng.choice(_WORDS))
        node.attribute.append(helper.make_attribute(name, value))


def _change_constant(graph: onnx.GraphProto, rng: Random) -> None:
    """Changes the values of a small constant, or the shape or type of any, keeping it whole."""
    constants = list(_constants(graph))
    small = [each for each in constants if np.prod(each.dims) <= 8 and each.data_type < 8]
    if small and rng.random() < 0.6:
        array = numpy_helper.to_array(tensor := rng.choice(small))
        _change_list(values := array.ravel().tolist(), rng)
        array = np.array(values).astype(array.dtype)
        array = array.reshape(tensor.dims if array.size == np.prod(tensor.dims) else -1)
    elif constants:
        array = numpy_helper.to_array(tensor := rng.choice(constants))
        _change_list(shape := list(array.shape), rng)
        shape = [min(abs(dim), 2 * max(array.shape, default=1)) for dim in shape]
        dtype = rng.choice("?bBiqefd") if rng.random() < 0.2 else array.dtype
        array = converted(
            resized(array, shape if np.prod(shape) < 1 << 22 else ()), np.dtype(dtype)
        )
    else:
        return
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def _change_input(graph: onnx.GraphProto, rng: Random) -> None:
    weights = {each.name for each in graph.initializer}
    if not (inputs := [each for each in graph.input if each.name not in weights]):
        return
    declared, dice = rng.choice(inputs).type.tensor_type, rng.random()
    if dice < 0.1:
        declared.elem_type = rng.randrange(1, 24)
    elif dice < 0.25 or not declared.shape.dim:
        declared.ClearField("shape")
    elif dice < 0.55:
        rng.choice(declared.shape.dim).dim_param = rng.choice("ab")
    else:
        dim = rng.choice(declared.shape.dim)
        dim.dim_value = awkward(dim.dim_value, rng)


def _rewire(graph: onnx.GraphProto, rng: Random) -> None:
    at = rng.randrange(len(graph.node))
    earlier = [name for node in graph.node[max(at - 8, 0) : at] for name in node.output]
    others = [each.name for each in (*graph.input, *graph.initializer)]
    name = rng.choice(earlier if earlier and rng.random() < 0.7 else [*others, ""])
    inputs, dice = graph.node[at].input, rng.random()
    if dice < 0.15 and graph.output:
        rng.choice(graph.output).CopyFrom(onnx.ValueInfoProto(name=name))
    elif dice < 0.25 or not inputs:
        inputs.append(name)
    else:
        inputs[rng.randrange(len(inputs))] = name


def _change_operator(graph: onnx.GraphProto, rng: Random) -> None:
    node, donor = rng.choice(graph.node), rng.choice(graph.node)
    if node != donor:
        node.op_type, node.domain = donor.op_type, donor.domain
        node.ClearField("attribute")
        node.attribute.extend(donor.attribute)
        node.input[1:] = donor.input[1:]
    elif not node.domain:
        node.op_type = rng.choice(_OPERATORS)
        known = onnx.defs.get_schema(node.op_type).attributes
        for attribute in [each for each in node.attribute if each.name not in known]:
            node.attribute.remove(attribute)


def _change_arity(graph: onnx.GraphProto, rng: Random) -> None:
    """Asks a node for one output more, or takes its last input away."""
    node = rng.choice(graph.node)
    if rng.random() < 0.5:
        del node.input[-1:]
    else:
        node.output.append(name := f"extra{len(graph.output)}")
        graph.output.append(onnx.ValueInfoProto(name=name))


_ONNX_CHANGES = (
    *[_change_attribute, _change_constant] * 3,
    *[_add_attribute, _change_input, _rewire] * 2,
    _change_operator,
    _change_arity,
)


class TfliteMutator(Mutator):
    """Changes fields in place, in a copy of the file that spells out every default."""

    def __init__(self, data: bytes) -> None:
        builder = flatbuffers.Builder()
        builder.ForceDefaults(True)
        builder.Finish(schema.ModelT.InitFromPackedBuf(data, 0).Pack(builder), b"TFL3")
        data = bytes(builder.Output())
        model = schema.Model.GetRootAs(data)
        self._fields: dict[str, list[tuple[range, str]]] = defaultdict(list)
        weights = []
        for buffer in _children(model, "Buffers"):
            if buffer.DataLength() > _SMALL:
                start = buffer._tab.Vector(buffer._tab.Offset(4))
                weights.append((start, start + buffer.DataLength()))
            else:
                self._vector("constants", buffer._tab, 0, "i", per_element=4)
        for code in _children(model, "OperatorCodes"):
            self._scalar("kinds", code._tab, 3, "i")
        for graph in _children(model, "Subgraphs"):
            self._survey(graph)
        super().__init__(data, weights)

    def _survey(self, graph: Any) -> None:
        self._vector("edges", graph._tab, 1, "i")
        self._vector("edges", graph._tab, 2, "i")
        inputs = graph.InputsAsNumpy().tolist() if graph.InputsLength() else []
        for index, tensor in enumerate(_children(graph, "Tensors")):
            for slot in (0, 7):
                self._vector("inputs" if index in inputs else "shapes", tensor._tab, slot, "i")
            self._scalar("types", tensor._tab, 1, "b")
            self._scalar("types", tensor._tab, 2, "i")
            if quantization := tensor.Quantization():
                self._vector("scales", quantization._tab, 2, "f")
                self._vector("zero points", quantization._tab, 3, "q")
                self._scalar("zero points", quantization._tab, 6, "i")
        for operator in _children(graph, "Operators"):
            self._scalar("kinds", operator._tab, 0, "i")
            self._vector("wiring", operator._tab, 1, "i")
            self._vector("edges", operator._tab, 2, "i")
            if options := operator.BuiltinOptions():
                self._options(options)

    def _options(self, table: Any) -> None:
        """The schema is not consulted: a field with four bytes to itself is taken for an int."""
        offsets = sorted(filter(None, (table.Offset(4 + 2 * slot) for slot in range(12))))
        for offset, following in zip(offsets, [*offsets[1:], 1 << 16], strict=False):
            at = table.Pos + offset
            code = "i" if following - offset >= 4 and at % 4 == 0 else "b"
            self._fields[f"options {code}"].append((range(at, at + 1), code))

    def _scalar(self, role: str, table: Any, slot: int, code: str) -> None:
        if offset := table.Offset(4 + 2 * slot):
            self._fields[role].append((range(table.Pos + offset, table.Pos + offset + 1), code))

    def _vector(self, role: str, table: Any, slot: int, code: str, per_element: int = 1) -> None:
        offset, size = table.Offset(4 + 2 * slot), struct.calcsize(code)
        if count := offset and table.VectorLen(offset) // per_element:
            start = table.Vector(offset)
            self._fields[role].append((range(start, start + count * size, size), code))
            self._fields["lengths"].append((range(start - 4, start - 3), "i"))

    def _change_fields(self, rng: Random, changes: int) -> bytes:
        data = bytearray(self.data)
        for _ in range(changes):
            positions, code = rng.choice(rng.choice(list(self._fields.values())))
            at = rng.choice(positions)
            value = awkward(struct.unpack_from(f"<{code}", data, at)[0], rng)
            value = value if code == "f" else _wrap(value, 8 * struct.calcsize(code))
            struct.pack_into(f"<{code}", data, at, value)
        return bytes(data)


def _children(table: Any, field: str) -> list[Any]:
    return [getattr(table, field)(index) for index in range(getattr(table, f"{field}Length")())]
