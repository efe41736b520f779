"""Small TFLite files, written through LiteRT's own schema classes."""

from dataclasses import dataclass, field
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema


@dataclass(eq=False)
class Value:
    """A tensor. One with `data` is a constant, or an input that is fed that data."""

    dtype: Any = np.float32
    shape: tuple = ()
    data: Any = None
    constant: bool = False
    scale: Any = None
    zero: Any = 0
    axis: int = 0
    fields: dict = field(default_factory=dict)  # further fields of the schema's Tensor


def fed(data, dtype=None, **keywords):
    """An input. Python's integers and floats become int32 and float32."""
    if dtype is None and not isinstance(data, np.ndarray):
        dtype = {"i": np.int32, "f": np.float32}.get(np.array(data).dtype.kind)
    data = np.array(data, dtype)
    return Value(data.dtype, data.shape, data, **keywords)


def const(data, dtype=None, **keywords):
    return fed(data, dtype, constant=True, **keywords)


def variable(*shape, dtype=np.float32, **keywords):
    return Value(dtype, shape, fields={"isVariable": True}, **keywords)


@dataclass
class Op:
    """`options` is one of the schema's tables, or a custom operator's bytes."""

    kind: str
    inputs: list
    outputs: list
    options: Any = None
    version: int = 1
    intermediates: tuple = ()


@dataclass
class Net:
    """A subgraph. By default it takes whatever is fed, and gives its last operator's outputs."""

    ops: list
    inputs: list | None = None
    outputs: list | None = None

    def __post_init__(self):
        read = dict.fromkeys(value for op in self.ops for value in op.inputs if value)
        if self.inputs is None:
            self.inputs = [v for v in read if v.data is not None and not v.constant]
        if self.outputs is None:
            self.outputs = self.ops[-1].outputs

    @property
    def feed(self):
        return [value.data for value in self.inputs]


def table(kind, /, **fields):
    result = getattr(schema, f"{kind}T")()
    for key, value in fields.items():
        assert hasattr(result, key), key
        setattr(result, key, value)
    return result


def options(kind, /, **fields):
    return table(f"{kind}Options", **fields)


def assemble(*nets):
    model = table("Model", version=3, operatorCodes=[], buffers=[table("Buffer")])
    model.subgraphs = [_subgraph(model, net) for net in nets]
    return model


def pack(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def unpack(data):
    return schema.ModelT.InitFromPackedBuf(data, 0)


def write(*nets):
    return pack(assemble(*nets))


def _subgraph(model, net):
    indices, tensors = {None: -1}, []

    def index(value):
        if value not in indices:
            indices[value] = len(tensors)
            tensors.append(_tensor(model, value, f"t{len(tensors)}"))
        return indices[value]

    inputs = [index(value) for value in net.inputs]
    operators = [_operator(model, op, index) for op in net.ops]
    outputs = [index(value) for value in net.outputs]
    return table("SubGraph", tensors=tensors, inputs=inputs, outputs=outputs, operators=operators)


def _operator(model, op, index):
    number = getattr(schema.BuiltinOperator, op.kind, schema.BuiltinOperator.CUSTOM)
    code = table("OperatorCode", builtinCode=number, version=op.version)
    code.deprecatedBuiltinCode = min(number, 127)
    result = table("Operator", opcodeIndex=len(model.operatorCodes))
    model.operatorCodes.append(code)
    result.inputs, result.outputs = list(map(index, op.inputs)), list(map(index, op.outputs))
    result.intermediates = list(map(index, op.intermediates))
    name = type(op.options).__name__[:-1]
    if number == schema.BuiltinOperator.CUSTOM:
        code.customCode, result.customOptions = op.kind, list(op.options or b"")
    elif hasattr(schema.BuiltinOptions, name):
        result.builtinOptions = op.options
        result.builtinOptionsType = getattr(schema.BuiltinOptions, name)
    elif op.options:
        result.builtinOptions2 = op.options
        result.builtinOptions2Type = getattr(schema.BuiltinOptions2, name)
    return result


def _tensor(model, value, name):
    type_name = {"object": "STRING"}.get(key := np.dtype(value.dtype).name, key.upper())
    fields = {"name": name, "shape": list(value.shape)}
    fields["type"] = getattr(schema.TensorType, type_name)
    if value.constant:
        fields["buffer"] = len(model.buffers)
        model.buffers.append(table("Buffer", data=np.frombuffer(value.data.tobytes(), np.uint8)))
    if value.scale is not None:
        scale, zero = np.broadcast_arrays(np.atleast_1d(value.scale), value.zero)
        fields["quantization"] = table(
            "QuantizationParameters",
            scale=scale.tolist(),
            zeroPoint=zero.tolist(),
            quantizedDimension=value.axis,
        )
    return table("Tensor", **fields | value.fields)
