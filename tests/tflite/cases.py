"""The table of small models that are compared with LiteRT: name to subgraphs."""

import struct

import numpy as np
from flatbuffers import flexbuffers

from tests.tflite.writer import Net, Op, Value, const, fed, options, table, variable

CASES = {}
rng = np.random.default_rng(0)
SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6, TANH = 1, 2, 3, 4
I32, I64 = np.int32, np.int64


def add(name, *nets):
    assert name not in CASES, name
    CASES[name] = nets


def case(name, inputs, settings=None, out=None, **keywords):
    """One operator, the first word of `name`. `out` defaults to the type of the first input."""
    first = inputs[0]
    out = out or Value(first.dtype, scale=first.scale, zero=first.zero)
    outputs = [
        v if isinstance(v, Value) else Value(v) for v in (out if type(out) is list else [out])
    ]
    add(name, Net([Op(name.split()[0], inputs, outputs, settings, **keywords)]))


def noise(*shape, spread=2.0):
    return rng.uniform(-spread, spread, shape).astype(np.float32)


def real(*shape):
    return fed(noise(*shape))


def weight(*shape):
    return const(noise(*shape, spread=0.6))


def ints(*shape, low=-20, high=20, dtype=I32):
    return fed(rng.integers(low, high, shape).astype(dtype))


def flags(*shape):
    return fed(rng.random(shape) < 0.5)


def quantized(*shape, dtype=np.int8, scale=0.03, zero=5):
    limits = np.iinfo(dtype)
    return fed(rng.integers(limits.min, limits.max, shape).astype(dtype), scale=scale, zero=zero)


def narrow(*shape, axis=None):
    """Symmetric int8 weights, with a scale for each index of `axis`."""
    scale = 0.004 if axis is None else rng.uniform(0.002, 0.005, shape[axis])
    return const(rng.integers(-127, 128, shape), np.int8, scale=scale, axis=axis or 0)


def bias_for(x, weights, count, dtype=I32):
    return const(rng.integers(-3000, 3000, count), dtype, scale=x.scale * weights.scale)


def int8(scale=0.05, zero=-3):
    return Value(np.int8, scale=scale, zero=zero)


def elementwise():
    for kind in ["ABS", "CEIL", "COS", "ELU", "EXP", "FLOOR", "HARD_SWISH", "LOGISTIC", "NEG"]:
        case(kind, [real(3, 5)])
    case("RELU", [real(9)])
    case("RELU_N1_TO_1", [real(9)])
    for kind in ["RELU_0_TO_1", "SIGN", "SIN", "SQUARE", "TANH", "LOG_SOFTMAX", "ZEROS_LIKE"]:
        case(kind, [real(3, 5)])
    for kind in ["LOG", "SQRT", "RSQRT"]:
        case(kind, [fed(np.abs(noise(7)) + 0.1)])
    case("RELU6", [fed([-1.0, 3.0, 7.0])])
    case("ROUND", [fed([0.5, 1.5, -2.5, 1.2])])
    case("LEAKY_RELU", [real(9)], options("LeakyRelu", alpha=0.3))
    case("GELU", [real(9)], options("Gelu"))
    case("GELU tanh", [real(9)], options("Gelu", approximate=True))
    case("SOFTMAX", [real(2, 3, 5)], options("Softmax", beta=0.7))
    case("PRELU", [real(1, 2, 3, 4), weight(1, 1, 4)])
    case("ADD_N", [real(2, 3), real(2, 3), real(2, 3)])
    for kind, activation in {"ADD": RELU, "SUB": RELU_N1_TO_1, "MUL": RELU6, "DIV": 0}.items():
        settings = options(kind.title(), fusedActivationFunction=activation)
        case(kind, [real(2, 1, 4), real(3, 1)], settings)
        case(f"{kind} int32", [ints(8), fed([3, -3] * 4)], settings)
    for kind in ["ADD", "SUB", "MUL", "SQUARED_DIFFERENCE"]:
        case(f"{kind} int8", [quantized(4, 6), quantized(6, scale=0.02, zero=-9)], out=int8(0.1))
    for kind in ["MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "FLOOR_DIV", "FLOOR_MOD"]:
        case(kind, [real(2, 6), real(6)])
        case(f"{kind} int32", [ints(8), fed([3, -3] * 4)])
    case("POW", [fed(np.abs(noise(6))), real(6)])
    case("ATAN2", [fed([1.0, 1, -1, -1, 0, 0, 0, 2]), fed([2.0, -2, 2, -2, 0, -1, 1, 0])])
    for kind in ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"]:
        case(kind, [ints(4, 5, low=0, high=3), ints(5, low=0, high=3)], out=bool)
    case("LESS int8", [quantized(30), quantized(30, scale=0.011, zero=-20)], out=bool)
    case("LOGICAL_AND", [flags(3, 4), flags(4)])
    case("LOGICAL_OR", [flags(3, 4), flags(4)])
    case("LOGICAL_NOT", [flags(5)])
    case("BITWISE_XOR", [ints(6), ints(6)])
    case("RIGHT_SHIFT", [ints(4, low=-900, high=900), fed([1, 3, -1, 40])])
    case("SELECT", [flags(3, 3), real(3, 3), real(3, 3)], out=np.float32)
    case("SELECT rows", [fed([True, False, True]), real(3, 3), real(3, 3)], out=np.float32)
    case("SELECT_V2", [flags(3), quantized(2, 3), quantized(1)], out=int8(0.03, 5))
    case("BUCKETIZE", [fed([-5.0, 0, 0.5, 9])], options("Bucketize", boundaries=[0, 1]), I32)
    for kind in ["LOGISTIC", "SOFTMAX"]:
        settings = options("Softmax", beta=1) if kind == "SOFTMAX" else None
        case(f"{kind} int8", [quantized(3, 8)], settings, int8(1 / 256, -128))
    case("TANH int8", [quantized(20)], out=int8(1 / 128, 0))
    case("HARD_SWISH int8", [quantized(20)], out=int8())
    case("RELU int8", [quantized(20)], out=int8())


def conversions():
    case("CAST", [real(9)], out=I32)
    case("CAST bool", [ints(9, low=0, high=2)], out=bool)
    case("CAST quantized", [quantized(9)], out=np.float32)
    case("BITCAST", [real(4)], out=I32)
    case("QUANTIZE", [real(20)], out=int8(0.01))
    case("QUANTIZE again", [quantized(20)], out=Value(np.uint8, scale=0.02, zero=100))
    case("DEQUANTIZE", [quantized(20, dtype=np.int16, zero=0)], out=np.float32)
    case("FAKE_QUANT", [real(30)], options("FakeQuant", min=-0.9, max=1.3, numBits=4))
    for name, stored in {
        "float16": const(noise(3, 4), np.float16),
        "int8": narrow(3, 4, axis=1),
    }.items():
        wide = Value()
        ops = [Op("DEQUANTIZE", [stored], [wide]), Op("ADD", [real(3, 4), wide], [Value()])]
        add(f"DEQUANTIZE {name} weights", Net(ops))
    for kind in ["COMPLEX_ABS", "REAL", "IMAG"]:
        spectrum = Value(np.complex64)
        transform = Op("RFFT2D", [real(2, 3, 10), const([4, 8])], [spectrum])
        add(f"{kind} of RFFT2D", Net([transform, Op(kind, [spectrum], [Value()])]))


def sparse_weights():
    def level(size=None, segments=None, indices=None):
        if size:
            return table("DimensionMetadata", denseSize=size)
        segments, indices = (
            table("Int32Vector", values=segments),
            table("Uint8Vector", values=indices),
        )
        fields = {"arraySegments": segments, "arrayIndices": indices}
        return table(
            "DimensionMetadata", format=1, arraySegmentsType=1, arrayIndicesType=3, **fields
        )

    rows = level(segments=[0, 2, 2, 3, 5], indices=[0, 5, 2, 1, 4])
    blocks = level(segments=[0, 1, 3], indices=[1, 0, 1])
    for name, count, block_map, levels in [
        ("rows", 5, [], [level(4), rows]),
        ("blocks", 18, [0, 1], [level(2), blocks, level(2), level(3)]),
    ]:
        order = list(range(len(levels)))
        layout = table(
            "SparsityParameters", traversalOrder=order, blockMap=block_map, dimMetadata=levels
        )
        stored, dense = const(noise(count), fields={"shape": [4, 6], "sparsity": layout}), Value()
        ops = [Op("DENSIFY", [stored], [dense]), Op("ADD", [real(4, 6), dense], [Value()])]
        add(f"DENSIFY {name}", Net(ops))


def reductions():
    for kind in ["MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"]:
        case(kind, [real(2, 3, 4), const([0, -1, 2])], options("Reducer"))
        case(f"{kind} kept", [real(2, 3, 4), fed(1)], options("Reducer", keepDims=True))
    case("SUM of nothing", [real(2, 3), const([], I32)], options("Reducer"))
    case("MEAN int8", [quantized(2, 5, 5, 3), const([1, 2])], options("Reducer"), int8(0.01))
    case("REDUCE_ANY", [flags(6, 2), const([1])], options("Reducer"))
    case("REDUCE_ALL", [flags(6, 2), const([1])], options("Reducer"))
    case("ARG_MAX", [quantized(3, 9), const([1])], options("ArgMax", outputType=2), I32)
    case("ARG_MIN", [real(3, 4), const(-2)], options("ArgMin", outputType=4), I64)
    case("CUMSUM", [real(3, 4), const(1)], options("Cumsum", exclusive=True))
    case("CUMSUM reverse", [ints(3, 4), const(0)], options("Cumsum", reverse=True))
    case("TOPK_V2", [fed([[1.0, 3, 3, 0], [5, 2, 9, 2]]), const(3)], out=[np.float32, I32])
    case("L2_NORMALIZATION", [fed([[3.0, 4], [0, 0]])], options("L2Norm"))
    settings = options("LocalResponseNormalization", radius=2, bias=1.5, alpha=0.3, beta=0.6)
    case("LOCAL_RESPONSE_NORMALIZATION", [real(1, 2, 3, 7)], settings)


def movement():
    case("RESHAPE", [quantized(2, 6), const([3, -1])])
    case("RESHAPE computed", [real(2, 6), fed([-1, 4])])
    case("RESHAPE by options", [real(2, 6)], options("Reshape", newShape=[4, 3]))
    case("RESHAPE to another scale", [quantized(2, 6), const([12])], out=int8())
    case("SQUEEZE", [real(1, 3, 1)], options("Squeeze"))
    case("SQUEEZE some", [real(1, 3, 1)], options("Squeeze", squeezeDims=[-1]))
    case("EXPAND_DIMS", [real(2, 3), const(-1)])
    case("TRANSPOSE", [quantized(2, 3, 4), const([-1, 0, 1])])
    case("CONCATENATION", [real(2, 3), real(2, 1)], options("Concatenation", axis=-1))
    parts = [quantized(2, 3, dtype=np.uint8), quantized(1, 3, dtype=np.uint8, scale=0.01)]
    case("CONCATENATION uint8", parts, options("Concatenation"))
    case("PACK", [real(2, 3), real(2, 3)], options("Pack", valuesCount=2, axis=-1))
    case(
        "UNPACK",
        [quantized(2, 3)],
        options("Unpack", num=3, axis=1),
        [int8(0.03, 5) for _ in "abc"],
    )
    case("SPLIT", [const(-1), real(2, 6)], options("Split", numSplits=3), [np.float32] * 3)
    sizes = const([1, -1, 2])
    case("SPLIT_V", [real(2, 7), sizes, const(1)], options("SplitV", numSplits=3), [np.float32] * 3)
    case("SLICE", [real(3, 4, 5), const([1, 0, 2]), const([-1, 2, 3])])
    case("SLICE computed", [real(3, 4), fed([1, 1]), fed([1, -1])])
    for name, begin, end, strides, masks in [
        ("plain", [0, 1, -1], [2, 9, 0], [1, 2, -2], {}),
        ("masks", [1, 1, 1], [2, 2, 2], [1, -1, -1], {"beginMask": 3, "endMask": 6}),
        ("shrink", [-1, 1], [0, 2], [1, 1], {"shrinkAxisMask": 3}),
        ("ellipsis", [0, 0, 1], [0, 0, 3], [1, 1, 1], {"ellipsisMask": 1, "newAxisMask": 2}),
        ("new axis", [0, 1, 0], [0, 2, 2], [1, 1, 1], {"newAxisMask": 1, "shrinkAxisMask": 2}),
    ]:
        for make in (const, fed):
            inputs = [real(3, 4, 5), make(begin), make(end), const(strides)]
            case(f"STRIDED_SLICE {name} {make.__name__}", inputs, options("StridedSlice", **masks))
    inputs = [real(3, 4), const([1, 2]), const([1, 2]), const([1, 1])]
    case("STRIDED_SLICE offset", inputs, options("StridedSlice", offset=True))
    case("REVERSE_V2", [real(2, 3, 4), const([1])])
    settings = options("ReverseSequence", seqDim=2, batchDim=1)
    case("REVERSE_SEQUENCE", [real(2, 3, 4), fed([4, 1, 3])], settings)
    widths = [[1, 2], [2, 0]]
    case("PAD", [quantized(3, 4), const(widths)])
    case("PADV2", [real(3, 4), fed(widths), const([7.0])])
    for mode in (0, 1):
        case(f"MIRROR_PAD {mode}", [real(3, 4), const(widths)], options("MirrorPad", mode=mode))
    case("TILE", [real(2, 3), const([2, 3])])
    case("BROADCAST_TO", [real(3, 1), const([2, 3, 4])], version=2)
    case("BROADCAST_ARGS", [fed([3, 1]), fed([2, 1, 4])])
    case("FILL", [fed([2, 3]), fed(1.5)], out=np.float32)
    case("RANGE", [fed(9), const(1), const(-3)])
    case("SHAPE", [quantized(2, 3)], options("Shape", outType=2), I32)
    case("RANK", [real(2, 3)], out=I32)
    case("DEPTH_TO_SPACE", [real(2, 2, 3, 8)], options("DepthToSpace", blockSize=2))
    case("SPACE_TO_DEPTH", [quantized(2, 4, 6, 3)], options("SpaceToDepth", blockSize=2))
    case("SPACE_TO_BATCH_ND", [quantized(2, 3, 4, 2), const([2, 3]), const(widths)])
    case("SPACE_TO_BATCH_ND 1-D", [real(2, 5, 3), const([3]), const([[1, 0]])])
    case("BATCH_TO_SPACE_ND", [real(12, 3, 2, 2), const([2, 3]), const(widths)])


def indexing():
    case("GATHER", [quantized(3, 5, 2), ints(2, 2, low=0, high=5)], options("Gather", axis=1))
    for axis in (1, 2):
        settings = options("Gather", axis=axis, batchDims=1)
        case(f"GATHER batched {axis}", [real(2, 4, 5, 3), ints(2, 6, low=0, high=4)], settings)
    case("GATHER_ND", [real(3, 4, 2), ints(5, 2, low=0, high=3)])
    for name, rows in {
        "float": weight(5, 4),
        "int8": narrow(5, 4),
        "rows": narrow(5, 4, axis=0),
    }.items():
        case(f"EMBEDDING_LOOKUP {name}", [fed([4, 0, 4]), rows], out=np.float32)
    for axis in (-1, 1):
        inputs = [fed([[0, 2], [-1, 5]]), const(3), const(2.0), const(-1.0)]
        case(f"ONE_HOT {axis}", inputs, options("OneHot", axis=axis), np.float32)
    case("SCATTER_ND", [fed([[1], [3], [1]]), real(3, 2), const([4, 2])], out=np.float32)
    inputs = [fed([[0, 1], [2, 0]]), const([3, 2]), fed(4.0), const(-1.0)]
    case("SPARSE_TO_DENSE", inputs, options("SparseToDense"), np.float32)
    case("SEGMENT_SUM", [real(4, 3), fed([0, 0, 1, 2])])
    for kind in ["SUM", "PROD", "MAX", "MIN"]:
        case(f"UNSORTED_SEGMENT_{kind}", [real(5, 2), fed([2, 0, -1, 2, 1]), const([4])])
    case("DYNAMIC_UPDATE_SLICE", [real(4, 5), real(2, 2), fed([1, 9])])
    case("MATRIX_DIAG", [real(2, 3)])
    case("MATRIX_SET_DIAG", [real(2, 4, 3), real(2, 3)])
    case("WHERE", [flags(3, 4)], out=I64)
    case("UNIQUE", [fed([7, 2, 7, 1, 2])], options("Unique"), [I32, I32])
    corners = rng.random((12, 2), np.float32)
    inputs = [fed(np.hstack([corners, corners + 0.6])), real(12), const(9), const(0.3), const(-1.0)]
    case("NON_MAX_SUPPRESSION_V4", inputs, out=[I32, I32])
    case("NON_MAX_SUPPRESSION_V5", [*inputs, const(0.0)], out=[I32, np.float32, I32])


def products():
    relu = options("FullyConnected", fusedActivationFunction=RELU)
    kept = options("FullyConnected", keepNumDims=True)
    case("FULLY_CONNECTED", [real(2, 3, 4), weight(5, 6), weight(5)], relu)
    case("FULLY_CONNECTED kept", [real(2, 3, 4), real(5, 4), None], kept)
    x, weights = quantized(3, 16), narrow(5, 16, axis=0)
    case("FULLY_CONNECTED int8", [x, weights, bias_for(x, weights, 5)], relu, int8(0.02))
    x, out = quantized(3, 16, dtype=np.int16, scale=1e-4, zero=0), Value(np.int16, scale=1e-3)
    case("FULLY_CONNECTED int16", [x, weights, bias_for(x, weights, 5, I64)], relu, out)
    nibbles = const(
        rng.integers(0, 256, 40), np.uint8, scale=0.1, fields={"type": 17, "shape": [5, 16]}
    )
    case("FULLY_CONNECTED int4", [quantized(3, 16), nibbles, None], kept, int8())
    for asymmetric in (False, True):
        shared = {"asymmetricQuantizeInputs": asymmetric}
        settings = options("FullyConnected", keepNumDims=True, **shared)
        for axis in (None, 0):
            inputs = [
                fed(noise(2, 3, 16) * np.float32([[0], [1], [9]])),
                narrow(5, 16, axis=axis),
                weight(5),
            ]
            case(f"FULLY_CONNECTED dynamic-range {asymmetric} {axis}", inputs, settings, version=12)
        settings = options("BatchMatMul", adjY=True, **shared)
        case(f"BATCH_MATMUL dynamic-range {asymmetric}", [real(2, 3, 8), narrow(4, 8)], settings)
    case("BATCH_MATMUL", [real(2, 1, 4, 3), real(3, 4, 5)], options("BatchMatMul", adjX=True))
    inputs = [quantized(2, 3, 8), quantized(2, 4, 8, zero=-7)]
    case("BATCH_MATMUL int8", inputs, options("BatchMatMul", adjY=True), int8(0.3))


def convolutions():
    steps = {"strideH": 2, "strideW": 1, "fusedActivationFunction": RELU6}
    dilated = {"strideH": 1, "strideW": 1, "dilationHFactor": 2, "dilationWFactor": 3}
    for kind, name, shape, axis, extra in [
        ("CONV_2D", "Conv2D", (8, 3, 2, 4), 0, {}),
        ("DEPTHWISE_CONV_2D", "DepthwiseConv2D", (1, 3, 2, 8), 3, {"depthMultiplier": 2}),
    ]:
        strided = options(name, **steps, **extra)
        case(kind, [real(2, 6, 7, 4), weight(*shape), weight(8)], strided)
        settings = options(name, padding=VALID, **dilated, **extra)
        case(f"{kind} dilated", [real(1, 6, 7, 4), real(*shape), weight(8)], settings)
        x, weights = quantized(2, 6, 7, 4), narrow(*shape, axis=axis)
        case(f"{kind} int8", [x, weights, bias_for(x, weights, 8)], strided, int8())
        case(f"{kind} dynamic-range", [real(2, 6, 7, 4), weights, weight(8)], strided)
    strided = options("Conv2D", **steps)
    case("CONV_2D one scale", [real(2, 6, 7, 4), narrow(8, 3, 2, 4), weight(8)], strided)
    case("CONV_2D grouped", [real(1, 5, 5, 6), weight(4, 3, 3, 3), weight(4)], strided)
    settings = options("Conv3D", strideD=1, dilationWFactor=2, **steps)
    case("CONV_3D", [real(1, 4, 5, 6, 2), weight(2, 3, 2, 2, 3), weight(3)], settings)
    inputs = [const([1, 3, 6, 4, 3]), weight(2, 3, 2, 3, 2), real(1, 3, 3, 4, 2), weight(3)]
    case("CONV_3D_TRANSPOSE", inputs, settings, np.float32)
    for padding, size in [(SAME, (8, 9)), (SAME, (7, 7)), (VALID, (9, 8)), (VALID, (10, 10))]:
        settings = options("TransposeConv", padding=padding, strideH=2, strideW=3)
        for make in (const, fed):
            inputs = [make([2, *size, 5]), weight(5, 3, 2, 2), real(2, 4, 3, 2), weight(5)]
            name = f"TRANSPOSE_CONV {padding} {size} {make.__name__}"
            case(name, inputs, settings, np.float32, version=3)
    shape, settings = const([1, 8, 3, 5]), options("TransposeConv", **steps)
    x, weights = quantized(1, 4, 3, 4), narrow(5, 3, 3, 4, axis=0)
    case("TRANSPOSE_CONV int8", [shape, weights, x, bias_for(x, weights, 5)], settings, int8())
    inputs = [shape, weights, real(1, 4, 3, 4), weight(5)]
    case("TRANSPOSE_CONV dynamic-range", inputs, settings, np.float32)


def pools_and_resizes():
    window = {"strideH": 2, "strideW": 1, "filterHeight": 3, "filterWidth": 2}
    for kind in ["AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"]:
        case(kind, [real(2, 6, 5, 3)], options("Pool2D", fusedActivationFunction=RELU, **window))
    for kind in ["AVERAGE_POOL_2D", "MAX_POOL_2D"]:
        case(f"{kind} int8", [quantized(1, 6, 5, 3)], options("Pool2D", padding=VALID, **window))
    for kind in ["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"]:
        name = kind.title().replace("_", "")
        for mode in [{}, {"alignCorners": True}, {"halfPixelCenters": True}]:
            case(f"{kind} {list(mode)}", [real(2, 3, 8, 2), const([5, 4])], options(name, **mode))
        case(f"{kind} int8", [quantized(1, 3, 3, 2), fed([6, 6])], options(name))


def lstm_weights(make=weight, coupled=False, peepholes=False, outputs=4, bias=None):
    """For 3 features and 4 cells."""
    gates = [None if coupled else True, True, True, True]
    return [
        *(gate and make(4, 3) for gate in gates),
        *(gate and make(4, outputs) for gate in gates),
        *(gate and weight(4) if peepholes else None for gate in gates[:3]),
        *(gate and (bias or weight)(4) for gate in gates),
        *((make(outputs, 4), weight(outputs)) if outputs != 4 else (None, None)),
    ]


def recurrent():
    kind, name, tanh = (
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        "UnidirectionalSequenceLSTM",
        {"fusedActivationFunction": TANH},
    )
    states = [variable(2, 4), variable(2, 4)]
    for label, weights, extra in [
        ("plain", lstm_weights(), {}),
        ("clipped", lstm_weights(), {"cellClip": 0.3}),
        ("coupled", lstm_weights(coupled=True, peepholes=True), {"cellClip": 0.3}),
        ("dynamic-range", lstm_weights(narrow), {"asymmetricQuantizeInputs": True}),
    ]:
        case(f"{kind} {label}", [real(2, 5, 3), *weights, *states], options(name, **tanh, **extra))
    rich = [*lstm_weights(peepholes=True, outputs=2), variable(2, 2), variable(2, 4)]
    rich += [weight(4) for _ in range(4)]
    settings = options(name, timeMajor=True, projClip=0.4, **tanh)
    case(f"{kind} projected and normalized", [real(5, 2, 3), *rich], settings)
    case("LSTM", [real(2, 3), *rich], options("LSTM", **tanh))
    weights = lstm_weights(
        narrow, bias=lambda n: const(rng.integers(-999, 999, n), I32, scale=1.2e-4)
    )
    stored = [
        variable(2, 4, dtype=np.int8, scale=1 / 128, zero=3),
        variable(2, 4, dtype=np.int16, scale=2**-12),
    ]
    inner = [Value(np.int8, scale=1 / 128, zero=3) for _ in range(5)]
    inputs, settings = [quantized(2, 5, 3), *weights, *stored], options(name, **tanh)
    case(f"{kind} int8", inputs, settings, int8(1 / 128, 3), intermediates=inner)
    shared, first = [*lstm_weights(), *states], Value()
    twice = [
        Op(kind, [x, *shared], [y], settings)
        for x, y in [(real(2, 5, 3), first), (real(2, 2, 3), Value())]
    ]
    add(f"{kind} twice on one state", Net(twice))

    def cell():
        return [weight(4, 3), weight(4, 4), weight(4), variable(2, 4)]

    case("RNN", [real(2, 3), *cell()], options("RNN", fusedActivationFunction=RELU))
    for activation in (TANH, RELU6):
        settings = options("SequenceRNN", fusedActivationFunction=activation)
        case(f"UNIDIRECTIONAL_SEQUENCE_RNN {activation}", [real(2, 5, 3), *cell()], settings)
    inputs = [real(2, 5, 3), *cell(), *cell(), None, None, None]
    settings = options("BidirectionalSequenceRNN", **tanh)
    case("BIDIRECTIONAL_SEQUENCE_RNN", inputs, settings, [np.float32] * 2)
    inputs = [real(5, 2, 3), *lstm_weights(), *lstm_weights(peepholes=True)]
    inputs += [variable(2, 4) for _ in range(4)] + [None] * 9
    settings = options("BidirectionalSequenceLSTM", mergeOutputs=True, **tanh)
    case("BIDIRECTIONAL_SEQUENCE_LSTM", inputs, settings)


def filter_banks():
    """Six filters, each of which remembers four steps."""
    for asymmetric in (False, True):
        inputs = [real(2, 3), narrow(6, 3), narrow(6, 4), weight(3), variable(2, 24)]
        settings = options("SVDF", rank=2, asymmetricQuantizeInputs=asymmetric)
        case(f"SVDF dynamic-range {asymmetric}", inputs, settings)
    for rank, bias, activation in [(1, None, TANH), (2, weight(3), RELU)]:
        inputs = [real(2, 3), weight(6, 3), weight(6, 4), bias, variable(2, 24)]
        case(f"SVDF {rank}", inputs, options("SVDF", rank=rank, fusedActivationFunction=activation))
    state = variable(2, 24, dtype=np.int16, scale=2e-4)
    times = const(rng.integers(-9000, 9000, (6, 4)), np.int16, scale=5e-5)
    inputs = [quantized(2, 3), narrow(6, 3), times, bias_for(state, times, 3), state]
    case("SVDF int8", inputs, options("SVDF", rank=2, fusedActivationFunction=RELU), int8(0.03))


def dynamic_range_cells():
    def cell():
        return [narrow(4, 3), narrow(4, 4), weight(4), variable(2, 4)]

    def states(count):
        return [variable(2, 4) for _ in range(count)]

    both = [*lstm_weights(narrow), *lstm_weights(narrow), *states(4), *[None] * 9]
    for kind, name, inputs in [
        ("RNN", "RNN", [real(2, 3), *cell()]),
        ("UNIDIRECTIONAL_SEQUENCE_RNN", "SequenceRNN", [real(2, 5, 3), *cell()]),
        ("LSTM", "LSTM", [real(2, 3), *lstm_weights(narrow), *states(2)]),
        ("BIDIRECTIONAL_SEQUENCE_LSTM", "BidirectionalSequenceLSTM", [real(5, 2, 3), *both]),
        (
            "BIDIRECTIONAL_SEQUENCE_RNN",
            "BidirectionalSequenceRNN",
            [real(2, 5, 3), *cell(), *cell(), None, None, None],
        ),
    ]:
        outputs = [np.float32] * (1 + kind.startswith("BI"))
        case(f"{kind} dynamic-range", inputs, options(name, fusedActivationFunction=TANH), outputs)


def control():
    def unary(kind):
        x = Value(shape=(3,))
        return Net([Op(kind, [x], [Value(shape=(3,))])], [x])

    for condition in (True, False):
        settings = options("If", thenSubgraphIndex=1, elseSubgraphIndex=2)
        branch = Op("IF", [fed([condition]), real(3)], [Value(shape=(3,))], settings)
        add(f"IF {condition}", Net([branch]), unary("ABS"), unary("EXP"))
    settings = options(
        "StableHLOComposite",
        name="odml.example",
        decompositionSubgraphIndex=1,
        compositeAttributes=[0],
    )
    add(
        "STABLEHLO_COMPOSITE",
        Net([Op("STABLEHLO_COMPOSITE", [real(3)], [Value(shape=(3,))], settings)]),
        unary("EXP"),
    )

    def carried():
        return [Value(I32), Value(shape=(2,))]

    for start in (0, 7):
        before, (count, x), after = carried(), carried(), carried()
        settings = options("While", condSubgraphIndex=1, bodySubgraphIndex=2)
        loop = Op("WHILE", [fed(start), real(2)], carried(), settings)
        test = Net([Op("LESS", [before[0], const(3)], [Value(bool)])], before)
        double = Op("CONCATENATION", [x, x], after[1:], options("Concatenation"))
        body = Net([Op("ADD", [count, const(1)], after[:1]), double], [count, x], after)
        add(f"WHILE from {start}", Net([loop]), test, body)

    def handle():
        resource = Value(fields={"type": 13})
        return resource, Op("VAR_HANDLE", [], [resource], options("VarHandle", sharedName="sum"))

    resource, find = handle()
    start = Net([find, Op("ASSIGN_VARIABLE", [resource, weight(3)], [])])
    (resource, find), old, new = handle(), Value(), Value()
    ops = [Op("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=1)), find]
    ops += [Op("READ_VARIABLE", [resource], [old]), Op("ADD", [old, real(3)], [new])]
    ops += [Op("ASSIGN_VARIABLE", [resource, new], []), Op("READ_VARIABLE", [resource], [Value()])]
    add("resource variables", Net(ops), start)


def detection():
    anchors = const(np.hstack([rng.random((40, 2)), np.full((40, 2), 0.4)]), np.float32)
    scores = fed(rng.random((1, 40, 4), np.float32))
    shared = {"num_classes": 3, "max_detections": 6, "max_classes_per_detection": 1}
    shared |= {"nms_score_threshold": 0.3, "nms_iou_threshold": 0.3, "_output_quantized": True}
    shared |= {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0}
    for name, extra in {
        "fast": {},
        "regular": {"use_regular_nms": True, "detections_per_class": 3},
        "regular, few": {"use_regular_nms": True, "nms_score_threshold": 0.98},
        "two classes": {"max_classes_per_detection": 2},
    }.items():
        settings, inputs = flexbuffers.Dumps(shared | extra), [real(1, 40, 4), scores, anchors]
        case(f"TFLite_Detection_PostProcess {name}", inputs, settings, [np.float32] * 4)


def transposed_convolution_with_bias():
    for padding in (1, 2):
        inputs = [real(1, 4, 3, 2), weight(5, 2, 2, 2), weight(5)]
        case(
            f"Convolution2DTransposeBias {padding}",
            inputs,
            struct.pack("<3i", padding, 2, 2),
            Value(shape=(1, 8, 6, 5)),
        )


def dynamic_shapes():
    """A flattening as converters write it for an open batch, run at another batch than declared."""
    x = fed(noise(3, 4, 2), fields={"shape": [1, 4, 2], "shapeSignature": [-1, 4, 2]})
    shape, batch, target = Value(I32, (3,)), Value(I32), Value(I32, (2,))
    flat = Value(shape=(1, 8), fields={"shapeSignature": [-1, 8]})
    first = [shape, const([0]), const([1]), const([1])]
    ops = [
        Op("SHAPE", [x], [shape], options("Shape", outType=2)),
        Op("STRIDED_SLICE", first, [batch], options("StridedSlice", shrinkAxisMask=1)),
        Op("PACK", [batch, const(8)], [target], options("Pack", valuesCount=2)),
        Op("RESHAPE", [x, target], [flat]),
        Op("FULLY_CONNECTED", [flat, weight(5, 8), None], [Value()], options("FullyConnected")),
    ]
    add("open batch", Net(ops))


for family in (
    elementwise,
    conversions,
    sparse_weights,
    reductions,
    movement,
    indexing,
    products,
    convolutions,
    pools_and_resizes,
    recurrent,
    control,
    detection,
    transposed_convolution_with_bias,
    dynamic_shapes,
    filter_banks,
    dynamic_range_cells,
):
    family()
