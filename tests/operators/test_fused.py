"""The com.microsoft operators, other than those of attention."""

import ml_dtypes
import numpy as np
import pytest

from manylane import UnsupportedError
from tests.operators.oracle import (
    Fed,
    check,
    codes,
    i32,
    i64,
    microsoft,
    normal,
    one_node,
    quantized,
    run,
    tokens,
    weight_codes,
)

X, BIAS, GAIN = tokens(), normal(32), normal(32, seed=1)
OUTPUT = np.float32(0.11), np.uint8(100)
OVERHANGING = {"strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1}


def test_gelus():
    microsoft("Gelu", X)
    microsoft("BiasGelu", X, BIAS)
    microsoft("FastGelu", X, BIAS)
    microsoft("QuickGelu", X, alpha=1.5)


def test_fused_products():
    image, weights = Fed(normal(2, 4, 6, 6)), normal(5, 4, 3, 3)
    clipped = {"activation": "Clip", "activation_params": [0.0, 6.0]}
    microsoft("FusedConv", image, weights, normal(5), Fed(normal(2, 5, 4, 4)), **clipped)
    microsoft("FusedConv", image, weights, activation="HardSigmoid", activation_params=[0.1, 0.4])
    leaky = {"activation": "LeakyRelu", "activation_alpha": 0.2}
    microsoft("FusedGemm", Fed(normal(3, 4)), normal(5, 4), normal(5), transB=1, **leaky)
    microsoft("FusedMatMul", X, tokens(7), transB=1, alpha=0.25)
    microsoft("FusedMatMul", Fed(normal(4, 2, 3, 5)), normal(2, 3, 4, 6), transA=1, transBatchA=1)


def test_layer_norms():
    check("SimplifiedLayerNormalization", X, GAIN)
    microsoft("SkipLayerNormalization", X, tokens(seed=1), GAIN, BIAS, BIAS * 2, outputs=(0, 3))
    microsoft("SkipSimplifiedLayerNormalization", X, tokens(seed=1), GAIN, BIAS, outputs=(0, 3))
    microsoft("SkipSimplifiedLayerNormalization", X, tokens(seed=1), GAIN, outputs=4)
    check("SimplifiedLayerNormalization", X, normal(5, 32), axis=1, outputs=2)
    words, segments = (Fed(codes(np.int32, 2, 5, low=0, high=n), (0, 1)) for n in (20, 2))
    tables = normal(20, 32), normal(9, 32), normal(2, 32), GAIN, BIAS
    mask = Fed(i32([1, 1, 2, 0, 0], [1] * 5), (0, 1))
    microsoft("EmbedLayerNormalization", words, segments, *tables, mask, outputs=3)
    microsoft("EmbedLayerNormalization", words, segments, *tables, outputs=2)


def test_integer_products():
    b, scales, bias = weight_codes(32, 6), abs(normal(6)) / 50, normal(6)
    microsoft("DynamicQuantizeMatMul", X, b, scales, np.zeros(6, np.int8), bias)
    a, scale, zero = quantized(2, 5, 32)
    microsoft("MatMulIntegerToFloat", a, b, scale, scales, zero, None, bias)
    sums = codes(np.int32, 6, low=-999, high=999)
    inputs = *quantized(5, 32), b.T.copy(), scales, np.zeros(6, np.int8), sums
    microsoft("QGemm", *inputs, transB=1, alpha=0.5)
    microsoft("QGemm", *inputs, *OUTPUT, transB=1, tolerance=1)
    weights = weight_codes(6, 4, 3, 3), scales / 9, np.int8(0)
    check("QLinearConv", *quantized(2, 4, 5, 5), *weights, *OUTPUT, sums, tolerance=1)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("QLinearSigmoid", {}),
        ("QLinearLeakyRelu", {"alpha": 0.2}),
        ("QLinearGlobalAveragePool", {"channels_last": 1}),
        ("QLinearAveragePool", {"kernel_shape": [2, 3], "pads": [1, 1, 0, 1]}),
        ("QLinearAveragePool", {"kernel_shape": [2, 3], **OVERHANGING}),
        ("QLinearAveragePool", {"kernel_shape": [2, 3], "pads": [1, 0, 1, 0], **OVERHANGING}),
        ("QLinearSoftmax", {"axis": 2, "opset": 11}),
    ],
)
def test_quantized_unary(op, attributes):
    """Halves may round either way, so results may be one step apart."""
    output = np.float32(1 / 256), np.uint8(0)
    output = output if op in ("QLinearSigmoid", "QLinearSoftmax") else OUTPUT
    microsoft(op, *quantized(2, 3, 5, 4), *output, tolerance=1, **attributes)


def test_quantized_combinations():
    a, b = quantized(2, 8), quantized(2, 8, seed=1, scale=0.02)
    microsoft("QLinearAdd", *a, *b, *OUTPUT, tolerance=1)
    microsoft("QLinearMul", *a, *b, *OUTPUT, tolerance=1)
    microsoft("QLinearConcat", *OUTPUT, *a, *b, axis=1, tolerance=1)
    microsoft("QLinearWhere", normal(2, 8) > 0, *a, *b, *OUTPUT, tolerance=1)


@pytest.mark.parametrize("bits", [4, 8])
def test_few_bit_weights(bits):
    packed, scales = codes(np.uint8, 6, 3, 2 * bits), normal(18)
    zeros = codes(np.uint8, 6 * -(-3 * bits // 8))
    sizes = {"K": 40, "N": 6, "bits": bits, "block_size": 16}
    microsoft("MatMulNBits", tokens(width=40), packed, scales, **sizes)
    microsoft("MatMulNBits", tokens(width=40), packed, scales, zeros, None, normal(6), **sizes)
    table = codes(np.uint8, 6, 4 * bits), Fed(i64([5, 0, 2])), normal(6, 2)
    microsoft("GatherBlockQuantized", *table, bits=bits, block_size=16)


@pytest.mark.parametrize("bits", [2, 4])
def test_weights_that_only_a_run_gives(bits):
    packed, scales = Fed(codes(np.uint8, 6, 2, 2 * bits)), Fed(normal(6, 2), ())
    microsoft(
        "MatMulNBits", X, packed, scales, Fed(normal(6, 2)), K=32, N=6, bits=bits, block_size=16
    )
    table, zeros = Fed(codes(np.uint8, 6, 4 * bits), ()), Fed(codes(np.uint8, 6, 1), ())
    microsoft("GatherBlockQuantized", table, i64(4), scales, zeros, bits=bits, block_size=16)


def test_rows_of_weights_may_take_any_block():
    packed, blocks = codes(np.uint8, 6, 2, 8), codes(np.int32, 32, low=0, high=2)
    microsoft("MatMulNBits", X, packed, normal(6, 2), None, blocks, K=32, N=6, block_size=16)


@pytest.mark.parametrize(("gather_axis", "quantize_axis"), [(0, 1), (2, 1), (-2, 1), (1, -1)])
def test_quantized_tables_give_zeros_out_of_range(gather_axis, quantize_axis):
    shape = (6, 2, 7) if quantize_axis == 1 else (6, 20, 1)
    table, zeros = (codes(np.int8, *each).astype(ml_dtypes.int4) for each in ((6, 20, 7), shape))
    settings = {"gather_axis": gather_axis, "quantize_axis": quantize_axis, "block_size": 16}
    indices = Fed(i64([5, -2], [20, -21]))
    microsoft("GatherBlockQuantized", table, indices, normal(*shape), zeros, **settings)


def test_a_table_of_floats_may_have_one_scale():
    table = normal(6, 32).astype(ml_dtypes.float8_e4m3fn)
    microsoft("GatherBlockQuantized", table, Fed(i32(3, 1)), normal(1, 1), block_size=0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_distances(metric, dtype):
    microsoft("CDist", Fed(normal(5, 3).astype(dtype)), normal(7, 3).astype(dtype), metric=metric)


def test_short_distances_between_far_points():
    points = [Fed(np.float32([[1000, 1000.25]])), np.float32([[1000, 1000.25], [1000, 1000]])]
    (y,) = run(*one_node("com.microsoft.CDist", points, metric="euclidean"))
    assert y.tolist() == [[0, 0.25]]


def test_scales_and_biases_that_broadcast():
    b, scales, zeros = weight_codes(32, 6), abs(normal(6)) / 99, np.zeros(6, np.int8)
    for shape in ((), (5, 1), (5, 6)):
        sums = codes(np.int32, *shape, low=-999, high=999)
        microsoft("QGemm", *quantized(5, 32), b, scales, zeros, sums)
    batched = weight_codes(2, 32, 6), abs(normal(2, 1, 6)) / 99, np.ones((2, 1, 6), np.int8)
    check("QLinearMatMul", *quantized(2, 5, 32), *batched, *OUTPUT, tolerance=1)
    weights = weight_codes(6, 4, 3, 3), np.float32(0.002), zeros
    check("QLinearConv", *quantized(2, 4, 5, 5), *weights, *OUTPUT, tolerance=1)


@pytest.mark.parametrize("name", ["QuantizeLinear", "com.microsoft.QuantizeLinear"])
def test_half_precision_was_divided_in_single(name):
    check(name, Fed(X.array.astype(np.float16)), np.float16(0.013), np.uint8(100), version=21)


@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
def test_quantized_lstm(direction):
    count = 1 + (direction == "bidirectional")
    weights = weight_codes(count, 3, 16), weight_codes(count, 4, 16), normal(count, 32)
    steps = abs(normal(count, 16)) / 60, np.zeros((count, 16), np.int8)
    inputs = Fed(normal(5, 2, 3)), *weights, None, None, None, None, *steps, *steps
    settings = {"hidden_size": 4, "direction": direction, "outputs": 3, "tolerance": 2e-3}
    microsoft("DynamicQuantizeLSTM", *inputs, **settings)


@pytest.mark.parametrize("quant_type", [0, 1])
def test_bitsandbytes_weights(quant_type):
    sizes = {"K": 32, "N": 6, "block_size": 64, "quant_type": quant_type}
    microsoft("MatMulBnb4", X, codes(np.uint8, 96), abs(normal(3)), **sizes)


def test_quantized_embeddings():
    words, segments = (Fed(codes(np.int32, 2, 5, low=0, high=n), (0, 1)) for n in (20, 2))
    tables = [codes(np.uint8, *shape) for shape in ((20, 32), (9, 32), (2, 32), (32,), (32,))]
    parameters = *np.float32([0.01, 0.02, 0.03, 0.04, 0.05]), *np.uint8([99, 110, 120, 130, 140])
    microsoft("QEmbedLayerNormalization", words, segments, *tables, None, *parameters, outputs=2)


def test_what_an_expansion_lacks_is_refused():
    with pytest.raises(UnsupportedError, match="do_rotary"):
        run(*one_node("com.microsoft.Attention", [X, normal(32, 96)], num_heads=4, do_rotary=1))
    with pytest.raises(UnsupportedError, match="metric='cosine'"):
        run(*one_node("com.microsoft.CDist", [X, X], metric="cosine"))
    with pytest.raises(UnsupportedError, match="sharpness"):
        run(*one_node("com.microsoft.Gelu", [X], sharpness=2))
    with pytest.raises(UnsupportedError, match="output 1"):
        run(*one_node("com.microsoft.Gelu", [X], outputs=2))
