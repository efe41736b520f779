"""Where TFLite's meaning is not ONNX's: edges compared with LiteRT, and what must be refused."""

import copy
import itertools

import numpy as np
import pytest

import manylane as ml
from tests.tflite import engines
from tests.tflite.cases import CASES, I32, I64, TANH, int8, lstm_weights, narrow, real, weight
from tests.tflite.writer import Net, Op, Value, const, fed, options, variable, write

F32 = np.float32


def one(kind, inputs, out=F32, settings=None):
    outputs = [
        v if isinstance(v, Value) else Value(v) for v in (out if type(out) is list else [out])
    ]
    return Net([Op(kind, inputs, outputs, settings)])


def run(*nets):
    return engines.manylane(write(*nets), nets[0].feed, backends=["reference"])


def assert_agrees(*nets, steps=0):
    theirs = engines.litert(write(*nets), nets[0].feed)
    for actual, expected in zip(run(*nets), theirs, strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
        elif steps:
            np.testing.assert_allclose(actual.astype(int), expected.astype(int), rtol=0, atol=steps)
        else:
            np.testing.assert_array_equal(actual, expected)


def open_ended(data):
    return fed(data, fields={"shapeSignature": [-1] * data.ndim})


def as_uint8(weights):
    weights.dtype = np.dtype(np.uint8)
    return weights


def test_strided_slices_are_pythons():
    rng = np.random.default_rng(0)
    x = rng.random((3, 4, 5), F32)
    for make, open_shape, _ in itertools.product((const, fed), (False, True), range(25)):
        bounds, steps = rng.integers(-7, 8, (2, 3)), rng.choice([1, 2, -1, -2], 3)
        masks = rng.integers(8, size=2) & rng.integers(8, size=2)
        index = [
            slice(*(None if m >> i & 1 else b[i] for m, b in zip(masks, bounds, strict=True)), step)
            for i, step in enumerate(steps)
        ]
        inputs = [open_ended(x) if open_shape else fed(x), *(make(b, I32) for b in bounds)]
        settings = options("StridedSlice", beginMask=masks[0], endMask=masks[1])
        (y,) = run(one("STRIDED_SLICE", [*inputs, const(steps, I32)], F32, settings))
        np.testing.assert_array_equal(y, x[tuple(index)], strict=True)


@pytest.mark.parametrize(("begin", "length", "step"), [(-2, 2, 1), (-9, 2, 1), (-1, -2, -1)])
def test_a_slice_by_offset(begin, length, step):
    inputs = [real(5), fed([begin]), const([length]), const([step])]
    assert_agrees(one("STRIDED_SLICE", inputs, F32, options("StridedSlice", offset=True)))


@pytest.mark.parametrize("sizes", [(14, 23), (2, 82), (26, 22), (6, 1), (5, 10)], ids=str)
def test_nearest_pixels(sizes):
    for corners, half, make in itertools.product((False, True), (False, True), (const, fed)):
        settings = options("ResizeNearestNeighbor", alignCorners=corners, halfPixelCenters=half)
        inputs = [real(1, sizes[0], 2, 1), make([sizes[1], 3])]
        assert_agrees(one("RESIZE_NEAREST_NEIGHBOR", inputs, F32, settings))


@pytest.mark.parametrize("to", [np.int8, np.uint8, np.int16, I32, np.uint32, I64, bool])
def test_casts_saturate(to):
    values = np.array([-300.7, -1.5, -0.5, 0, 255.9, 4e4, 2**31, -3e9, 1e19, -np.inf, np.nan])
    for x in (values.astype(F32), values, (values[:-2] + 1j).astype(np.complex64)):
        assert_agrees(one("CAST", [fed(x)], to))


@pytest.mark.parametrize(("kind", "code"), [("CAST", 17), ("CAST", 19), ("QUANTIZE", 17)])
def test_narrow_results_saturate(kind, code):
    between = Value(np.int8, scale=1.0, fields={"type": code})
    ops = [Op(kind, [fed([-9.0, 3, 20, 1])], [between]), Op("CAST", [between], [Value()])]
    assert_agrees(Net(ops))


@pytest.mark.parametrize(
    "kind", ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"]
)
def test_quantized_comparisons_tie_as_in_litert(kind):
    for dtype, scales in itertools.product((np.int8, np.uint8), [(0.3, 0.1), (0.0013, 0.0007)]):
        codes = np.arange(256).astype(dtype)
        a, b = fed(codes[:, None], scale=scales[0], zero=3), fed(codes, scale=scales[1], zero=9)
        assert_agrees(one(kind, [a, b], bool))


def edges():
    yield "FLOOR_DIV", [fed(np.arange(-20, 20, dtype=F32)), const(0.1)]
    for dtype in (np.int8, np.int16, I32):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        a, b = fed([low, low + 1, high, -7, 7, 6], dtype), fed([3, 7, -3, 2, -2, -3], dtype)
        yield "FLOOR_DIV", [a, b], dtype
    for bounds in [(0.0, 0.3, 0.1), (0.0, 0.6, 0.2), (1.0, 0.0, -0.1)]:
        yield "RANGE", [fed(each) for each in bounds]
    for low, high, bits in [(-1, 1, 8), (-1, 1, 4), (-6, 6, 8), (1, 2, 4)]:
        settings = options("FakeQuant", min=low, max=high, numBits=bits)
        yield "FAKE_QUANT", [fed(np.arange(-700, 700, dtype=F32) / 100)], F32, settings
    yield "ATAN2", [fed([np.inf, -np.inf, 0, -0.0]), fed([np.inf, -np.inf, -0.0, -0.0])]
    yield "COMPLEX_ABS", [fed(np.array([3e30 + 4e30j], np.complex64))]
    yield "BUCKETIZE", [fed([np.nan])], I32, options("Bucketize", boundaries=[0, 1])
    yield "BUCKETIZE", [fed([16777219])], I32, options("Bucketize", boundaries=[16777220])
    yield "SELECT", [fed([True]), fed(1.0), fed(2.0)]
    for kind, x in itertools.product(("REDUCE_MAX", "REDUCE_MIN"), (np.zeros((2, 0)), [[1, 2]])):
        yield kind, [open_ended(np.array(x, F32)), const([1])], F32, options("Reducer")
    yield "RESHAPE", [real(2, 3), const([3, 2], I64)], F32, options("Reshape", newShape=[6])
    yield "ADD", [real(4), real(4)], F32, options("Mul", fusedActivationFunction=1)
    yield "LEAKY_RELU", [real(4)], F32, options("Softmax", beta=2)

    def codes(*shape, scale=0.03):
        return fed(np.arange(np.prod(shape)).reshape(shape) * 7 - 60, np.int8, scale=scale, zero=5)

    yield "NEG", [codes(9)], int8()
    yield "MATRIX_DIAG", [codes(3)], int8()
    yield "MAXIMUM", [codes(4, 1), codes(5, scale=0.1)], int8()
    yield "FLOOR_MOD", [codes(4, 1), codes(5, scale=0.1)], int8()
    window = options("Pool2D", strideH=1, strideW=1, filterHeight=2, filterWidth=2)
    yield "MAX_POOL_2D", [codes(1, 3, 3, 1)], int8(), window
    yield "BATCH_MATMUL", [codes(2, 8), codes(8, 2)], I32, options("BatchMatMul")
    for axis, to in itertools.product((None, 0), (F32, np.float16)):
        yield "EMBEDDING_LOOKUP", [fed([2, 0]), as_uint8(narrow(3, 4, axis=axis))], to
    dense = options("FullyConnected")
    yield "FULLY_CONNECTED", [real(3, 8), weight(3, 8), weight(3, 1)], F32, dense
    yield (
        "FULLY_CONNECTED",
        [real(3, 9), fed(np.arange(18).reshape(2, 9) * 14, np.uint8, scale=0.1)],
        F32,
        dense,
    )
    weights = lstm_weights(lambda *shape: as_uint8(narrow(*shape)))
    weights[8:11] = [as_uint8(narrow(4)) for _ in range(3)]
    settings = options("UnidirectionalSequenceLSTM", fusedActivationFunction=TANH)
    inputs = [real(2, 5, 3), *weights, variable(2, 4), variable(2, 4)]
    yield "UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, F32, settings
    inputs = [fed([1, 8, 8, 3]), weight(3, 3, 3, 2), real(1, 4, 4, 2)]
    settings = options("TransposeConv", strideH=2, strideW=2)
    yield "TRANSPOSE_CONV", inputs, Value(shape=(1, 1, 1, 3)), settings
    boxes, scores = fed([[0.0, 0, 1, 1], [0, 0, 1, 2], [5, 5, 6, 6]]), fed([0.9, 0.8, 0.5])
    for overlap in (0.0, 0.5):
        inputs = [boxes, scores, const(3), const(overlap), const(0.0)]
        yield "NON_MAX_SUPPRESSION_V4", inputs, [I32, I32]


@pytest.mark.parametrize("edge", list(edges()), ids=lambda edge: edge[0])
def test_edges(edge):
    assert_agrees(one(*edge))


def behind_layers(value, ops):
    """The same constant, cut out of one too large to be folded on sight."""
    count = value.data.size
    flat, shaped = Value(value.dtype, (count,)), copy.copy(value)
    shaped.data, shaped.constant = None, False
    ops.append(
        Op("SLICE", [const(np.resize(value.data, 300 + count)), const([0]), const([count])], [flat])
    )
    ops.append(Op("RESHAPE", [flat, const(value.shape, I32)], [shaped]))
    return shaped


@pytest.mark.parametrize(
    "name",
    [
        *("ARG_MAX", "TRANSPOSE", "SPLIT", "SPLIT_V", "REVERSE_V2", "MIRROR_PAD 1", "SLICE"),
        *("STRIDED_SLICE masks const", "BATCH_TO_SPACE_ND", "NON_MAX_SUPPRESSION_V5", "MEAN"),
        *("CONV_2D int8", "DEPTHWISE_CONV_2D dynamic-range", "TRANSPOSE_CONV int8"),
        *("FULLY_CONNECTED dynamic-range True 0", "EMBEDDING_LOOKUP rows"),
        *("UNIDIRECTIONAL_SEQUENCE_LSTM dynamic-range", "BIDIRECTIONAL_SEQUENCE_LSTM"),
    ],
)
def test_constants_may_be_computed(name):
    op, ops = copy.copy(CASES[name][0].ops[0]), []
    op.inputs = [behind_layers(v, ops) if v and v.constant else v for v in op.inputs]
    assert_agrees(Net([*ops, op]), steps=int(op.outputs[0].scale is not None))


def test_constants_may_be_passed_into_branches_and_loops():
    def state():
        return [Value(I32), Value(shape=(2, 2)), Value(I32, (2,))]

    (count, x, order), after, before = state(), state(), state()
    ops = [Op("ADD", [count, const(1)], after[:1]), Op("TRANSPOSE", [x, order], after[1:2])]
    body = Net(ops, [count, x, order], [*after[:2], order])
    test = Net([Op("LESS", [before[0], const(3)], [Value(bool)])], before)
    inputs = [fed(0), real(2, 2), const([1, 0])]
    loop = options("While", condSubgraphIndex=1, bodySubgraphIndex=2)
    assert_agrees(one("WHILE", inputs, state(), loop), test, body)
    branch = options("If", thenSubgraphIndex=1, elseSubgraphIndex=1)
    assert_agrees(one("IF", [fed([True]), *inputs], state(), branch), body)


def out_of_range(make):
    yield "GATHER", [real(4, 2), make([1, -1])]
    yield "GATHER", [real(2, 4), make([[1], [-1]])], F32, options("Gather", axis=1, batchDims=1)
    yield "GATHER_ND", [real(4, 2), make([[1, -1]])]
    yield "EMBEDDING_LOOKUP", [make([-1]), weight(3, 2)]
    yield "SCATTER_ND", [make([[-1]]), real(1), const([3])]
    yield "SPARSE_TO_DENSE", [make([-1]), const([3]), real(1), const(0.0)]
    yield "SEGMENT_SUM", [real(2, 2), make([-1, 0])]
    yield "UNSORTED_SEGMENT_SUM", [real(2, 2), make([0, 2]), const(2)]
    for begin, size in [(-3, 1), (-1, -1), (3, 2), (5, -1), (1, -2)]:
        yield "SLICE", [real(4), make([begin]), make([size])]
    yield "PAD", [real(4), make([[-1, 0]])]
    yield "BATCH_TO_SPACE_ND", [real(2, 2, 1), const([2]), make([[-1, 0]])]


@pytest.mark.parametrize("case", [*out_of_range(const), *out_of_range(fed)], ids=lambda c: c[0])
def test_positions_never_count_from_the_end(case):
    with pytest.raises((ml.ModelError, ml.InputError)):
        run(one(*case))


def changed(name, zero=None, inputs=None, **fields):
    net = copy.deepcopy(CASES[name][0])
    (op,) = net.ops
    for key, value in fields.items():
        setattr(op.options, key, value)
    op.inputs[1].zero = zero or op.inputs[1].zero
    op.inputs = inputs(op.inputs) if inputs else op.inputs
    return net


@pytest.mark.parametrize(
    ("net", "cause"),
    [
        (changed("ADD", fusedActivationFunction=TANH), "activation number 4"),
        (changed("CONV_2D", fusedActivationFunction=TANH), "activation number 4"),
        (changed("LSTM", fusedActivationFunction=0), "activation number 0"),
        (changed("STRIDED_SLICE offset", endMask=1), "offsets with open ends"),
        (changed("DEPTHWISE_CONV_2D int8", zero=9), "zero point"),
        (changed("FULLY_CONNECTED dynamic-range True None", zero=9), "zero point"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_litert_would_ignore_is_refused_by_name(net, cause):
    with pytest.raises(ml.UnsupportedError, match=cause):
        run(net)


@pytest.mark.parametrize(
    ("net", "cause"),
    [
        (changed("ADD", inputs=lambda x: x[:1]), "has 1 inputs, and takes 2"),
        (changed("ADD", inputs=lambda x: [x[0], None]), "input 1 is missing"),
        (changed("RNN", inputs=lambda x: x[:4]), "states is missing"),
        (changed("MIRROR_PAD 1", mode=2), "mode is number 2"),
        (one("EXP", [fed([1])], I32), "has no scale"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_operators_are_explained(net, cause):
    with pytest.raises(ml.ModelError, match=cause):
        run(net)
