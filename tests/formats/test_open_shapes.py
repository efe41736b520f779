"""ONNX's node cases with every dimension left open, on shapes that fit and shapes that do not.

Kernels check nothing, so the planner must refuse whatever the operator's own meaning does.
"""

import os
import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest

import manylane as ml
from manylane.backends.cpu.backend import SUPPORTED_OPERATORS
from tests.formats import node_suite

CASES_PER_OPERATOR = int(os.environ.get("OPEN_SHAPE_CASES", "2"))
FAMILIES = """AveragePool Concat Conv ConvTranspose CumSum DepthToSpace Expand Flatten Gather
    GatherElements GatherND GlobalMaxPool GRU LayerNormalization MatMul MaxPool Pad Range ReduceMax
    Reshape Resize Slice Softmax Split Squeeze Tile TopK Transpose Trilu Where ArgMax
    Clip""".split()  # noqa: SIM905


def opened(case, rng):
    """Some inputs become constants, as weights and axes mostly are. The others have open sizes."""
    model, feed = onnx.ModelProto(), {}
    model.CopyFrom(case.model)
    declared = list(model.graph.input)
    del model.graph.input[:]
    for slot, (info, value) in enumerate(zip(declared, case.data_sets[0][0], strict=True)):
        value = node_suite.plain(value)
        if slot and rng.random() < 0.6:
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, info.name))
            continue
        if not (slot and value.ndim == 1 and value.size <= 8):
            for dim in info.type.tensor_type.shape.dim:
                dim.dim_param = "n"
        model.graph.input.append(info)
        feed[info.name] = value
    return model, feed


def disturbed(feed, rng):
    changes = {size: max(size + rng.integers(-3, 4), 0) for size in rng.integers(1, 8, 3)}
    result = {}
    for name, value in feed.items():
        if value.dtype == np.int64 and value.size <= 8 and result:
            result[name] = value + rng.choice([0, 0, 0, 1, -1, -3], value.shape)
        else:
            shape = [changes.get(n, n) if rng.random() < 0.9 else 1 for n in value.shape]
            result[name] = np.resize(value, shape)
    return result


def outcome(network, feed):
    try:
        return list(network.run(feed).values())
    except ml.InputError as error:
        return error


@pytest.mark.parametrize("op", FAMILIES)
def test_kernels_and_meanings_take_the_same_shapes(op):
    assert op in SUPPORTED_OPERATORS
    rng, seen = np.random.default_rng(0), defaultdict(int)
    cases = [x for x in node_suite.cases() if [n.op_type for n in x.model.graph.node] == [op]]
    with ml.Runtime(threads=1) as runtime, warnings.catch_warnings(action="ignore"):
        for at in rng.choice(len(cases), CASES_PER_OPERATOR):
            model, feed = opened(cases[at], rng)
            ours, plain = (
                runtime.load_blocking(model, backends=each)
                for each in (["cpu", "reference"], ["reference"])
            )
            for given in [feed, *[disturbed(feed, rng) for _ in range(25)]]:
                got, expected = outcome(ours, given), outcome(plain, given)
                context = (
                    cases[at].name,
                    {k: v.shape if v.size > 8 else v for k, v in given.items()},
                )
                assert type(got) is type(expected), (context, got, expected)
                seen[type(got)] += 1
                for a, b in zip(got, expected, strict=True) if type(got) is list else ():
                    assert (a.dtype, a.shape) == (b.dtype, b.shape), context
                    np.testing.assert_allclose(a, b, 2e-3, 1e-4, err_msg=str(context))
    assert seen[list] >= CASES_PER_OPERATOR
