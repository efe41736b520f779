"""What importers need of constants and shapes, before anything has been folded."""

import numpy as np
import onnx
import pytest

from manylane.formats import read_model
from manylane.graph import Tensor
from manylane.operators import make_layer
from manylane.operators.foresight import Foresight
from manylane.optimizer import run_passes
from tests.formats.helpers import assert_agrees, floats, model

PACKED = np.random.default_rng(0).integers(0, 256, (4, 1, 16), np.uint8)
LOOK_UP = "com.microsoft.GatherBlockQuantized <block_size = 32> (table, ids, scales)"


def contributed(text, opset=21, **constants):
    proto = model(text, opset, **constants)
    for each in (proto, *proto.functions):
        each.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return proto


@pytest.mark.parametrize(
    "nodes",
    [
        f"table = Reshape(packed, shape)  y = {LOOK_UP}",
        f"a = Identity(packed)  b = Transpose(a)  table = Reshape(b, shape)  y = {LOOK_UP}",
        f"a = Cast <to = 6> (packed)  b = Cast <to = 2> (a)  table = Squeeze(b)  y = {LOOK_UP}",
        f"table = local.flat(packed)  y = {LOOK_UP}",
        f"""table = Squeeze(packed)  y = If(flag) <
            then_branch = t () => (float[N, 32] a) {{ a = {LOOK_UP} }},
            else_branch = e () => (float[N, 32] b) {{ b = {LOOK_UP} }}>""",
        f"""yes = Constant <value = bool {{1}}> ()  table = If(yes) <
            then_branch = t () => (uint8[4, 16] a) {{ a = Squeeze(packed) }},
            else_branch = e () => (uint8[4, 16] b) {{ b = Reshape(packed, shape) }}>
            y = {LOOK_UP}""",
    ],
)
def test_weights_that_layers_compute_are_decoded_at_load(nodes):
    proto = contributed(
        f"""g (int64[N] ids, bool flag) => (float[N, 32] y) {{
            scales = DequantizeLinear(steps, step)  {nodes}
        }}
        <domain: "local", opset_import: ["" : 21]> flat (x) => (y) {{ y = Flatten(x) }}""",
        packed=PACKED,
        shape=[4, 16],
        steps=np.int8([[1], [2], [3], [4]]),
        step=np.float32(0.5),
    )
    assert_agrees(proto, ids=np.array([3, 1]), flag=np.array(True))
    graph = read_model(proto)
    assert "DequantizeLinear" in {layer.op for layer in graph.layers}
    run_passes(graph)
    assert "UnpackTable" not in {layer.op for each in graph.walk() for layer in each.layers}


def test_sizes_and_ranks_that_come_from_arithmetic_on_shapes():
    """The way in which PyTorch writes `view` and `expand`."""
    proto = contributed(
        """g (float[B, S, 2, 8] x, int32[1, S] row) => (float[B, S, 16] y) {
            lead = Shape <end = 2> (x)
            target = Concat <axis = 0> (lead, width)
            q = Reshape(x, target)
            count = Shape(lead)
            ones = ConstantOfShape <value = int64[1] {1}> (count)
            wide = Max(ones, lead)
            mask = Expand(row, wide)
            y = com.microsoft.MultiHeadAttention <num_heads = 2> (q, q, q, bias, mask)
        }""",
        width=[16],
        bias=floats(48),
    )
    assert_agrees(proto, x=floats(2, 3, 2, 8), row=np.int32([[1, 0, 1]]))


def test_what_is_not_constant_or_is_too_large_has_no_value():
    foresight = Foresight()

    def add(op, *inputs, **attributes):
        return make_layer(op, inputs, attributes, foresight=foresight).output

    ones = Tensor.constant(np.ones(1000, np.float32))
    chain = ones
    for _ in range(2001):
        chain = add("Neg", chain)
    assert foresight.value(chain).tolist() == [-1] * 1000
    assert chain.value is None
    assert foresight.value(add("Add", chain, Tensor("x", ones.dtype, (1000,)))) is None
    assert foresight.value(add("RandomUniformLike", ones)) is None
    assert foresight.value(add("Tile", ones, Tensor.constant(np.array([100_000])))) is None
