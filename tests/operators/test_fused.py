"""The com.microsoft operators."""

import numpy as np
import pytest

from manylane import UnsupportedError
from tests.operators.oracle import Fed, check, codes, i32, i64, normal, one_node, run


def tokens(length=5, width=32, seed=0, batch=2):
    return Fed(normal(batch, length, width, seed=seed), (0, 1))


def microsoft(op, *inputs, **options):
    check(f"com.microsoft.{op}", *inputs, **options)


def quantized(*shape, seed=0, scale=0.05):
    return Fed(codes(np.uint8, *shape, seed=seed)), np.float32(scale), np.uint8(120 + seed)


def weight_codes(*shape):
    """Seven bits, so that ONNX Runtime's 16-bit sums cannot saturate on older processors."""
    return codes(np.int8, *shape, low=-63, high=63)


X, BIAS, GAIN = tokens(), normal(32), normal(32, seed=1)
OUTPUT = np.float32(0.11), np.uint8(100)
ANGLES = np.cos(normal(16, 8)), np.sin(normal(16, 8))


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
    words, segments = (Fed(codes(np.int32, 2, 5, low=0, high=n), (0, 1)) for n in (20, 2))
    tables = normal(20, 32), normal(9, 32), normal(2, 32), GAIN, BIAS
    mask = Fed(i32([1, 1, 1, 0, 0], [1] * 5), (0, 1))
    microsoft("EmbedLayerNormalization", words, segments, *tables, mask, outputs=3)
    microsoft("EmbedLayerNormalization", words, segments, *tables, outputs=2)


@pytest.mark.parametrize(
    "mask",
    [
        None,
        Fed(i32(3, 5)),
        Fed(i32(4, 5, 1, 2)),
        Fed(i32([1, 1, 0, 1, 0], [1] * 5), (0, 1)),
        Fed(codes(np.int32, 2, 5, 5, low=0, high=2) | np.eye(5, dtype=np.int32)),
    ],
)
def test_attention_masks(mask):
    microsoft("Attention", X, normal(32, 96) / 5, normal(96), mask, num_heads=4)


def test_attention():
    weights, past = (normal(32, 96) / 5, normal(96)), Fed(normal(2, 2, 4, 3, 8), (1, 3))
    microsoft("Attention", X, *weights, None, past, outputs=2, num_heads=4, unidirectional=1)
    uneven = {"qkv_hidden_sizes": [24, 24, 48], "scale": 0.2}
    microsoft("Attention", X, *weights, None, None, normal(1, 4, 5, 5), num_heads=4, **uneven)
    x, scale, zero = quantized(2, 5, 32, scale=0.01)
    inputs = x, weight_codes(32, 96), normal(96), scale, np.float32(0.01), Fed(i32(3, 5)), zero
    microsoft("QAttention", *inputs, np.int8(0), num_heads=4)


def test_multi_head_attention():
    key, value, bias = tokens(7, seed=1), tokens(7, seed=2), normal(96)
    microsoft("MultiHeadAttention", X, key, value, bias, Fed(i32(4, 7)), num_heads=4)
    cache = [Fed(normal(2, 4, 3, 8, seed=seed), (0, 2)) for seed in (1, 2)]
    microsoft("MultiHeadAttention", X, *cache, bias, num_heads=4)
    inputs = X, tokens(seed=1), tokens(seed=2), None, None, normal(2, 1, 5, 8), *cache
    microsoft("MultiHeadAttention", *inputs, outputs=3, num_heads=4, unidirectional=1)


@pytest.mark.parametrize(("past", "length", "batch"), [(0, 5, 2), (6, 1, 2), (4, 3, 1)])
@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"do_rotary": 1, "local_window_size": 3},
        {"do_rotary": 1, "rotary_interleaved": 1, "softcap": 2.0, "scale": 0.5},
        {"smooth_softmax": 1},
    ],
)
@pytest.mark.parametrize("packed", [False, True])
def test_group_query_attention(past, length, batch, attributes, packed):
    apart = [tokens(length, width, seed, batch) for seed, width in enumerate((64, 32, 32))]
    inputs = [tokens(length, 128, batch=batch), None, None] if packed else apart
    inputs += [Fed(normal(batch, 2, past, 16, seed=seed), (0, 2)) for seed in (1, 2)]
    inputs += [Fed(i32(*[past + length - 1] * batch)), Fed(np.array(past + length, np.int32))]
    inputs += ANGLES if "do_rotary" in attributes else []
    microsoft("GroupQueryAttention", *inputs, outputs=3, num_heads=4, kv_num_heads=2, **attributes)


def test_rotary_embedding():
    positions = Fed(codes(np.int64, 2, 5, low=0, high=16), (0, 1))
    microsoft("RotaryEmbedding", X, positions, *ANGLES)
    microsoft("RotaryEmbedding", Fed(normal(2, 3, 5, 16)), Fed(i64(4), ()), *ANGLES, interleaved=1)
    microsoft("RotaryEmbedding", X, positions, *ANGLES, num_heads=1, rotary_embedding_dim=16)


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
    with pytest.raises(UnsupportedError, match="sharpness"):
        run(*one_node("com.microsoft.Gelu", [X], sharpness=2))
    with pytest.raises(UnsupportedError, match="output 1"):
        run(*one_node("com.microsoft.SkipSimplifiedLayerNormalization", [X, X, GAIN], outputs=2))
