"""The com.microsoft operators of attention."""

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
    run_onnxruntime,
    tokens,
    weight_codes,
)

X = tokens()
ANGLES = np.cos(normal(16, 8)), np.sin(normal(16, 8))
GROUPED = {"outputs": 3, "num_heads": 4, "kv_num_heads": 2}


@pytest.mark.parametrize(
    "mask",
    [
        None,
        Fed(i32(3, 5)),
        Fed(i32(4, 5, 1, 2)),
        Fed(i32(4, 5, 1, 2, 3, 0, 5, 10)),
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


def test_rotary_angles_of_a_width_that_only_a_run_tells():
    positions = Fed(codes(np.int64, 2, 5, low=0, high=16), (0, 1))
    angles = [Fed(each, (0, 1)) for each in ANGLES]
    check("RotaryEmbedding", X, *angles, positions, num_heads=2, interleaved=1, version=23)


@pytest.mark.parametrize("length", [1, 5, 9])
def test_the_last_query_sees_every_key(length):
    inputs = Fed(tokens(length).array, (0, 1, 2)), tokens(7, seed=1), tokens(7, seed=2), normal(96)
    microsoft("MultiHeadAttention", *inputs, num_heads=4, unidirectional=1)


def test_packed_projections():
    """ONNX Runtime takes these only on a GPU, so it is given them apart."""
    name, parts = "com.microsoft.MultiHeadAttention", [tokens(seed=seed) for seed in range(3)]
    (expected,) = run_onnxruntime(*one_node(name, parts, num_heads=4))
    packed = np.stack([part.array.reshape(2, 5, 4, 8) for part in parts], 3)
    for inputs in ([Fed(packed)], [parts[0], Fed(packed[:, :, :, 1:])]):
        np.testing.assert_allclose(
            run(*one_node(name, inputs, num_heads=4))[0], expected, atol=1e-5
        )


def step(length, capacity, ends, new=None):
    """GroupQueryAttention's first inputs. Past a sequence's end, its cache is full of NaN."""
    batch, new = len(ends), length if new is None else new
    inputs = [tokens(length, 64, 0, batch), tokens(new, 32, 1, batch), tokens(new, 32, 2, batch)]
    live = np.arange(capacity)[:, None] < np.reshape(ends, (-1, 1, 1, 1)) - new
    caches = [np.where(live, normal(batch, 2, capacity, 16, seed=seed), np.nan) for seed in (1, 2)]
    lengths = Fed(i32(*ends) - 1), Fed(np.array(max(ends), np.int32))
    return [*inputs, *(Fed(cache, (0, 2)) for cache in caches), *lengths]


@pytest.mark.parametrize(
    "sizes", [(5, 0, [3, 5]), (5, 9, [5, 2]), (1, 6, [4, 7]), (1, 9, [7, 4]), (3, 9, [7])]
)
@pytest.mark.parametrize("attributes", [{}, {"causal": 0}, {"softcap": -1.0}])
def test_ragged_batches_and_roomy_caches(sizes, attributes):
    inputs = *step(*sizes), *ANGLES
    microsoft("GroupQueryAttention", *inputs, do_rotary=1, **GROUPED, **attributes)


@pytest.mark.parametrize("sizes", [(5, 0, [5, 5]), (1, 0, [1, 1]), (1, 6, [7, 3]), (3, 4, [7])])
def test_given_positions_biases_and_sinks(sizes):
    length, _, ends = sizes
    positions = Fed(codes(np.int64, len(ends), length, low=0, high=11))
    inputs = *step(*sizes), *ANGLES, positions, normal(1, 4, length, max(ends)), normal(4)
    microsoft("GroupQueryAttention", *inputs, do_rotary=1, local_window_size=3, **GROUPED)


@pytest.mark.parametrize("length", [1, 5])
def test_a_layer_that_shares_a_cache(length):
    inputs = *step(length, 5, [5, 5], new=0), *ANGLES
    microsoft("GroupQueryAttention", *inputs, do_rotary=1, k_quant_type="NONE", **GROUPED)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "named"),
    [
        ("Attention", [X, normal(32, 96), None, codes(np.int32, 2, 1, 9, 9)], {}, "rank 4"),
        ("MultiHeadAttention", [X, X, X, *[None] * 5, i32(2)], {}, "past_sequence_length"),
        ("MultiHeadAttention", [X, X, X], {"unidirectional": 2}, "unidirectional=2"),
        ("GroupQueryAttention", [*step(1, 4, [5]), *[None] * 9, i32(1)], GROUPED, "query_seqlens"),
        ("GroupQueryAttention", [*step(1, 4, [5]), *[None] * 7, normal(16)], GROUPED, "q_norm"),
        ("GroupQueryAttention", step(1, 4, [5]), GROUPED | {"local_window_size": 0}, "window"),
        ("GroupQueryAttention", step(1, 4, [5]), GROUPED | {"sliding_window_cache": 1}, "sliding"),
    ],
)
def test_what_is_lacking_is_refused_by_name(op, inputs, attributes, named):
    with pytest.raises(UnsupportedError, match=named):
        run(*one_node(f"com.microsoft.{op}", inputs, **{"num_heads": 4} | attributes))
