"""Compares a model of one node with ONNX Runtime."""

from dataclasses import dataclass

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from manylane.formats import read_model
from manylane.graph import dims
from tests.optimizer.helpers import evaluate

onnxruntime.set_default_logger_severity(4)


@dataclass
class Fed:
    """An input that is fed at run time, and is of any length along the axes in `open`."""

    array: np.ndarray
    open: tuple = (0,)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def codes(dtype, *shape, seed=0, low=None, high=None):
    limits = np.iinfo(dtype)
    bounds = limits.min if low is None else low, limits.max if high is None else high
    return np.asarray(np.random.default_rng([seed, *shape]).integers(*bounds, shape), dtype)


def f32(*values):
    return np.array(values, np.float32)


def i32(*values):
    return np.array(values, np.int32)


def i64(*values):
    return np.array(values, np.int64)


def one_node(name, inputs, outputs=1, version=22, ml_version=4, **attributes):
    """A model and its feed. Arrays are constants. `outputs` is a count or the wanted slots."""
    domain, _, op = name.rpartition(".")
    slots = range(outputs) if isinstance(outputs, int) else outputs
    names = ["" if value is None else f"x{slot}" for slot, value in enumerate(inputs)]
    results = [f"y{slot}" if slot in slots else "" for slot in range(max(slots) + 1)]
    declared, constants, feed = [], [], {}
    for each, value in zip(names, inputs, strict=True):
        if isinstance(value, Fed):
            feed[each] = value.array
            shape = [None if axis in value.open else n for axis, n in enumerate(value.array.shape)]
            code = helper.np_dtype_to_tensor_dtype(value.array.dtype)
            declared.append(helper.make_tensor_value_info(each, code, shape))
        elif value is not None:
            constants.append(numpy_helper.from_array(np.asarray(value), each))
    node = helper.make_node(op, names, results, domain=domain, **attributes)
    wanted = [helper.make_empty_tensor_value_info(each) for each in results if each]
    opsets = {"": version, "com.microsoft": 1, "ai.onnx.ml": ml_version}
    model = helper.make_model(
        helper.make_graph([node], op, declared, wanted, constants),
        opset_imports=[helper.make_opsetid(*each) for each in opsets.items()],
        ir_version=10,
    )
    return model.SerializeToString(), feed


def run(model, feed):
    """Manylane's outputs, once their symbolic shapes have turned out right."""
    graph = read_model(model)
    results = evaluate(graph, feed)
    for tensor, value in zip(graph.outputs, results, strict=True):
        for axis, dim in enumerate(tensor.shape or ()):
            if all(symbol.tensor for symbol in dims.symbols(dim)):
                size = dims.substitute(dim, lambda each: feed[each.tensor].shape[each.axis])
                assert size == value.shape[axis]
    return results


def run_onnxruntime(model, feed):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, settings).run(None, feed)


def check(name, *inputs, tolerance=2e-5, **options):
    """Integers may be `tolerance` apart, and floats that share of the largest magnitude."""
    model, feed = one_node(name, inputs, **options)
    expected = run_onnxruntime(model, feed)
    for found, wanted in zip(run(model, feed), expected, strict=True):
        if isinstance(wanted, list):
            assert found == wanted
            continue
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype == object:
            assert found.tolist() == wanted.tolist()
            continue
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1) if found.dtype.kind == "f" else 1
        np.testing.assert_allclose(found.astype(float), wanted, rtol=0, atol=tolerance * scale)


def tokens(length=5, width=32, seed=0, batch=2):
    return Fed(normal(batch, length, width, seed=seed), (0, 1))


def microsoft(op, *inputs, **options):
    check(f"com.microsoft.{op}", *inputs, **options)


def quantized(*shape, seed=0, scale=0.05):
    return Fed(codes(np.uint8, *shape, seed=seed)), np.float32(scale), np.uint8(120 + seed)


def weight_codes(*shape):
    """Seven bits, so that ONNX Runtime's 16-bit sums cannot saturate on older processors."""
    return codes(np.int8, *shape, low=-63, high=63)
