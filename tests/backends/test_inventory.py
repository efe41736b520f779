"""Whatever the `cpu` backend accepts, its kernels are on the list. Nothing is compiled here."""

import contextlib
import itertools
from unittest import mock

import numpy as np
import pytest

from manylane import InternalError, ModelError
from manylane.backends.cpu import backend
from manylane.backends.cpu.isa import LEVELS, current_target
from manylane.backends.cpu.ops.elementwise.instructions import QUANTIZERS, TYPES
from manylane.backends.cpu.ops.elementwise.signatures import NUMBERS
from manylane.backends.cpu.ops.inventory import inventory, listed_kernel
from manylane.backends.cpu.toolchain.kernel import Kernel
from manylane.graph import Tensor
from tests.cpu.harness import Sketch, noise, program

DTYPES = [*map(np.dtype, (*NUMBERS, "bool", "float16"))]
BYTES, SCALE = (np.int8, np.uint8), np.float32(0.1)
REDUCTIONS = ("L1", "L2", "LogSum", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
ATTRIBUTES = {
    "BitShift": [{"direction": "LEFT"}, {"direction": "RIGHT"}],
    "Cast": [{"to": each} for each in DTYPES],
    "Gelu": [{}, {"approximate": "tanh"}],
    "Mod": [{}, {"fmod": 1}],
    **{op: [{}, {"select_last_index": 1}] for op in ("ArgMax", "ArgMin")},
}


@pytest.fixture
def asked(monkeypatch):
    kernels = set()
    monkeypatch.setattr(Kernel, "prepare", lambda each: kernels.add(each))
    return kernels


def lower_alone(op, *inputs, **attributes):
    """Makes the layer's workload, if the operator and the backend both take such inputs."""
    sketch, cpu = Sketch(), backend.CpuBackend()
    tensors = [Tensor("x", x, (2, 2)) if isinstance(x, np.dtype) else x for x in inputs]
    with contextlib.suppress(ModelError):
        getattr(sketch, op)(*tensors, **attributes)
    for layer in filter(cpu.supports, sketch.layers):
        cpu.create_workload(layer, [], [])


def lower(build, *inputs, **options):
    with (
        mock.patch("manylane.assembly.blocks._Assembler.trace"),
        mock.patch("tests.cpu.harness.Program"),
    ):
        program(build, inputs, "cpu", **options)


def unasked(asked, target, *modules):
    return {x for x in inventory(target) if x.name.split(".")[0] in modules} - asked


def test_a_kernel_that_is_not_listed_is_a_bug():
    with pytest.raises(InternalError, match=r"transpose.tiled\(itemsize=16\) is not in"):
        listed_kernel(current_target(), "transpose.tiled", itemsize=16)


def test_every_type_of_every_elementwise_operator_and_reduction(asked):
    ops = [*TYPES, *[f"Reduce{each}" for each in REDUCTIONS], "ArgMax", "ArgMin", "Transpose"]
    for op, dtype in itertools.product(ops, DTYPES):
        for count, attributes in itertools.product((1, 2, 3), ATTRIBUTES.get(op, [{}])):
            lower_alone(op, *[dtype] * count, **attributes)
    for a, b in itertools.product(DTYPES, DTYPES):
        for op in TYPES:
            lower_alone(op, a, b)
        lower_alone("Where", a, b, b)
        for op, zero in itertools.product(QUANTIZERS, (None, b.type(0))):
            lower_alone(op, a, SCALE, zero, output_dtype=b)
            lower_alone(op, a, SCALE, zero)
    for dtype in DTYPES:
        zero, one, two = map(dtype.type, range(3))
        lower_alone("Clip", dtype, zero, one)
        lower_alone("Cast", SCALE, to=dtype)
        lower_alone("CumSum", dtype, 0)
        lower_alone("Range", zero, two, one)
        lower_alone("Gather", dtype, np.dtype(np.int64), axis=1)
        lower_alone("GatherElements", dtype, np.dtype(np.int64))
    for a, b, y in itertools.product(BYTES, repeat=3):
        for op in ("Add", "Sub", "Mul"):

            def build(g, *xs, op=op, y=y):
                xs = [g.DequantizeLinear(x, SCALE) for x in xs]
                results = getattr(g, op)(*xs), g.ReduceMean(xs[0])
                return [g.QuantizeLinear(each, SCALE, y(0)) for each in results]

            lower(build, noise(4, dtype=a), noise(4, dtype=b))
    modules = "operations", "folding", "search", "sequence", "transpose", "gather"
    assert not unasked(asked, current_target(), *modules)


@pytest.mark.parametrize("level", LEVELS)
def test_products_on_every_level(asked, level):
    target = LEVELS[level]

    def product(shape, levels=None, zero=0, to_bytes=False, precision="float32", **attributes):
        """With `levels`, the weights are bytes up to that, less `zero`."""

        def build(g, x):
            weights = np.ones(shape, np.float32) / 3
            if levels:
                stored = np.full(shape, levels, np.int8)
                x, weights = (
                    g.DequantizeLinear(x, SCALE),
                    g.DequantizeLinear(stored, SCALE, np.int8(zero)),
                )
            y = g.Conv(x, weights, channels_last=True, **attributes)
            # Spare weights pay for Winograd's.
            spare = g.MatMul(g.Cast(x, to=np.dtype(np.float32)), noise(x.shape[-1], extra))
            return g.QuantizeLinear(y, SCALE) if to_bytes else y, spare

        side, channels = attributes.pop("side", 16), shape[1] * attributes.get("group", 1)
        extra = 2048 if shape[2:] == (3, 3) else 1
        x = np.zeros((1, side, side, channels), np.uint8 if levels else np.float32)
        with mock.patch.object(backend, "current_target", return_value=target):
            lower(build, x, precision=precision)

    for vectors, depth in itertools.product((1, 2, 3, 4, 5), (1, 2048)):
        shape = (vectors * target.lanes, depth, 1, 2)
        for levels, zero in ((None, 0), (1, 0), (127, 0), (127, -100)):
            product(shape, levels, zero)
        product(shape, precision="bfloat16")
    for channels, levels in itertools.product((2, 16), (None, 1)):
        for taps, (stride, gap) in itertools.product((3, 4, 5, 7), ((1, 1), (2, 1), (1, 2))):
            sliding = {"strides": (1, stride), "dilations": (1, gap)}
            product((channels, 1, 1, taps), levels, group=channels, **sliding)
    for group, (taps, stride) in itertools.product((2, 4, 8), ((3, 1), (3, 2), (4, 1))):
        product((32, group, 1, taps), group=32 // group, strides=(1, stride))
    for side, levels, to_bytes in itertools.product((8, 16), (None, 127), (False, True)):
        product((32, 32, 3, 3), levels, to_bytes=to_bytes, side=side)
    assert not unasked(asked, target, "sweep", "depthwise", "winograd")
