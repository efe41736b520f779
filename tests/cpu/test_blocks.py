import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from manylane.vm import run_once
from tests.cpu.harness import check, noise, program

PRODUCT, TABLE = "com.microsoft.MatMulNBits", "com.microsoft.GatherBlockQuantized"


def product(g, x, columns, bits=4, block=32, zeros=None, narrow=False, level=0, seed=0):
    depth = x.shape[-1]
    blocks = -(-depth // block)
    codes = noise(columns, blocks, block * bits // 8, seed=seed, dtype=np.uint8)
    scales = noise(columns, blocks, seed=seed) / (1 << bits)
    scales = scales.astype(ml_dtypes.bfloat16).astype(np.float32) if narrow else scales
    points = {
        "bytes": noise(columns, -(-blocks * bits // 8), dtype=np.uint8),
        "floats": noise(columns, blocks) + 8,
    }
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block, "accuracy_level": level}
    bias = noise(columns) if zeros else None
    return getattr(g, PRODUCT)(x, codes, scales, points.get(zeros), None, bias, **sizes)


def in_steps(*shape):
    """Rows that rounding to bytes leaves as they are: every 16 have a peak of 127 steps."""
    x = np.clip(np.rint(noise(*shape) * 40), -127, 127)
    x[..., ::16] = np.copysign(127, x[..., ::16])
    return x / 64


@given(
    rows=st.sampled_from([1, 2, 3, 5, 11, 50]),
    depth=st.sampled_from([7, 32, 72, 300]),
    columns=st.sampled_from([1, 9, 32, 70]),
    bits=st.sampled_from([4, 8]),
    block=st.sampled_from([16, 32, 128]),
    zeros=st.sampled_from([None, "bytes", "floats"]),
    narrow=st.booleans(),
    level=st.sampled_from([0, 4]),
)
def test_any_block_weights(rows, depth, **settings):
    x = (in_steps if settings["level"] else noise)(2, rows, depth)
    check(lambda g, x: product(g, x, **settings), x, ops=[PRODUCT])


@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_codes_and_inputs_do_not_overflow(bits):
    codes, sizes = np.full((8, 2, 4 * bits), 255, np.uint8), {"K": 64, "N": 8, "block_size": 32}

    def build(g, x):
        return getattr(g, PRODUCT)(x, codes, noise(8, 2), bits=bits, accuracy_level=4, **sizes)

    check(build, np.float32([[3] * 64, [-3] * 64]), ops=[PRODUCT])


@pytest.mark.parametrize("level", range(5))
def test_only_the_last_accuracy_level_rounds_the_input(level):
    x, build = noise(3, 256), lambda g, x: product(g, x, 40, level=level)
    exact, ours = (run_once(program(build, [x], name), [x])[0] for name in ("reference", "cpu"))
    error = np.abs(ours - exact).max() / np.abs(exact).max()
    assert 1e-4 < error < 1e-2 if level == 4 else error < 1e-5


@pytest.mark.parametrize("level", [0, 4])
def test_a_nan_spoils_its_own_row_and_zeros_stay_zeros(level):
    x = in_steps(3, 64)
    x[0, 5], x[1] = np.nan, 0
    check(lambda g, x: product(g, x, 8, level=level), x)


@given(rows=st.sampled_from([1, 7]), width=st.sampled_from([40, 64]), gelu=st.booleans())
def test_a_norm_a_gate_and_a_residual_are_fused(rows, width, gelu):
    def build(g, x):
        normal = g.RMSNormalization(x, noise(width), epsilon=0.5)
        up, gate = (product(g, normal, 100, seed=seed, narrow=seed) for seed in range(2))
        opened = g.Gelu(gate) if gelu else g.Mul(gate, g.Sigmoid(gate))
        return g.Add(x, product(g, g.Mul(opened, up), width))

    check(build, noise(1, rows, width), ops=[PRODUCT] * 2)


def test_a_norm_is_repeated_for_each_product_that_reads_it():
    def build(g, x):
        normal = g.RMSNormalization(x, noise(48))
        return [product(g, normal, columns) for columns in (8, 24, 5)]

    check(build, noise(3, 48), ops=[PRODUCT] * 3)


@given(
    kind=st.sampled_from([2, 4, 8, ml_dtypes.int4, ml_dtypes.uint4]),
    has_zeros=st.booleans(),
    index_type=st.sampled_from([np.int32, np.int64]),
)
def test_rows_of_a_table(kind, has_zeros, index_type):
    bits = kind if isinstance(kind, int) else 4
    widths = (40 * bits // 8, -(-3 * bits // 8)) if bits is kind else (40, 3)
    table, zeros = (noise(6, width, dtype=np.uint8) for width in widths)
    if bits is not kind:
        table, zeros = table.astype(kind), zeros.astype(kind)

    def build(g, indices):
        inputs = table, indices, noise(6, 3), zeros if has_zeros else None
        return getattr(g, TABLE)(*inputs, bits=bits, block_size=16)

    check(build, np.array([[5, 0, -6], [6, -7, 2]], index_type), ops=[TABLE])
