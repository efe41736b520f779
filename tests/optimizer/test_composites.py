"""A composite stays whole for a backend that supports it, and is expanded for the others."""

import numpy as np
import pytest

import manylane as ml
from manylane.backends import Backend, Failure, OptimizationViews
from manylane.backends.reference import ReferenceBackend
from manylane.formats import read_model
from manylane.optimizer import optimize
from tests.formats.helpers import floats, model
from tests.operators.oracle import Fed, codes, i32, normal, one_node, run_onnxruntime, tokens
from tests.optimizer.helpers import assert_same, built, operators

N_BITS = "com.microsoft.MatMulNBits"
PACKED, SCALES = codes(np.uint8, 8, 1, 16), normal(8, 1)
CASES = {
    "Attention": one_node(
        "Attention",
        [tokens(), tokens(width=16, seed=1), tokens(width=16, seed=2), Fed(normal(5, 5), (0, 1))],
        version=23,
        q_num_heads=4,
        kv_num_heads=2,
    ),
    "RotaryEmbedding": one_node(
        "RotaryEmbedding", [tokens(), normal(2, 5, 4), normal(2, 5, 4)], version=23, num_heads=4
    ),
    "com.microsoft.GroupQueryAttention": one_node(
        "com.microsoft.GroupQueryAttention",
        [tokens(width=64), None, None, None, None, Fed(i32(4, 4)), np.int32(5)],
        outputs=3,
        num_heads=4,
        kv_num_heads=2,
    ),
    N_BITS: one_node(N_BITS, [tokens(), PACKED, SCALES], K=32, N=8, block_size=32),
}


class Whole(Backend):
    """Takes one operator, and notes its layers."""

    name = "whole"

    def __init__(self, op, workload=None):
        self.op, self.workload, self.layers = op, workload, []

    def supports(self, layer):
        return layer.op == self.op

    def create_workload(self, layer, inputs, outputs):
        self.layers.append(layer)
        return self.workload


class Failing(Whole):
    def optimize(self, subgraph):
        return OptimizationViews(failed=[Failure(subgraph.layers, "not after all")])


def four_bit_product(x, packed, scales):
    weights = np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1)
    return [x @ ((weights.astype(np.float32) - 8) * scales).T]


@pytest.mark.parametrize("op", CASES)
def test_it_stays_whole_only_for_a_backend_that_supports_it(op):
    source, _ = CASES[op]
    whole = read_model(source)
    assert operators(whole) == {op: 1}
    optimize(whole, [Whole(op), ReferenceBackend()])
    assert [(layer.op, layer.backend) for layer in whole.layers] == [(op, "whole")]
    optimize(apart := read_model(source), [Whole("Sin"), ReferenceBackend()])
    assert op not in operators(apart)
    assert apart.output_infos == whole.output_infos


@pytest.mark.parametrize("op", CASES)
def test_it_is_expanded_if_its_backend_fails_it(op):
    source, feed = CASES[op]
    (fallback,) = optimize(read_model(source), [Failing(op), ReferenceBackend()])
    assert (fallback.reason, fallback.backend, fallback.to) == (
        "not after all",
        "whole",
        "reference",
    )
    with ml.Runtime(threads=1) as runtime:
        network = runtime.load_blocking(source, backends=[Failing(op), "reference"])
        assert not {op, "UnpackNBits"} & {layer.op for layer in network.layers}
        assert_same(network.run(feed).values(), run_onnxruntime(source, feed))


@pytest.mark.parametrize("backend", [Whole, Failing])
def test_among_other_layers_and_in_a_branch(backend):
    product = f"{N_BITS} <K = 32, N = 8, block_size = 32>"
    proto = model(
        f"""g (float[B, 32] x, bool flag) => (float[B, 8] y) {{
            same = Identity(x)  packed = Reshape(flat, shape)  a = {product} (same, packed, scales)
            b = If(flag) <
                then_branch = t () => (float[B, 8] c) {{ c = {product} (same, packed, scales) }},
                else_branch = e () => (float[B, 8] d) {{ d = Neg(a) }}>
            y = Add(a, b)
        }}""",
        flat=PACKED.ravel(),
        shape=PACKED.shape,
        scales=SCALES,
    )
    ours, x = backend(N_BITS, four_bit_product), floats(3, 32)
    with ml.Runtime(threads=1) as runtime:
        network = runtime.load_blocking(
            proto, backends=[ours, "cpu", "reference"], input_shapes={"x": (3, 32)}
        )
        (y,) = network.run({"x": x, "flag": np.array(True)}).values()
    assert_same([y], [2 * four_bit_product(x, PACKED, SCALES)[0]])
    assert len(ours.layers) == (2 if backend is Whole else 0)
    for layer in ours.layers:
        assert layer.output.shape == (3, 8)
        np.testing.assert_array_equal(layer.operand(1).value, PACKED, strict=True)


@pytest.mark.parametrize(("op", "is_exact"), [("Floor", True), ("Sin", False)])
def test_a_jump_after_it_reaches_the_layers_before_it(op, is_exact):
    builder = ml.GraphBuilder()
    x = builder.add("Abs", builder.input("x", np.float32, (4,)))
    graph = built(builder, builder.add(op, builder.add("com.microsoft.QuickGelu", x)))
    optimize(graph, [Whole("com.microsoft.QuickGelu"), ReferenceBackend()])
    assert [layer.op for layer in graph.layers] == ["Abs", "com.microsoft.QuickGelu", op]
    assert graph.layers[0].output.exact == is_exact
