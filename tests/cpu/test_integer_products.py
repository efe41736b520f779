import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from manylane.backends.cpu.isa import current_target
from tests.cpu.harness import check, noise, program
from tests.cpu.test_products import sizes, windows

F = np.float32


def quantized(g, op, x, weights, axis, zero=0, **options):
    dtype, filters = x.dtype.type, weights.shape[axis]
    scales = F(0.002) + np.abs(noise(filters)) / 1000
    real = g.DequantizeLinear(weights, scales, np.full(filters, zero, weights.dtype), axis=axis)
    bias = g.DequantizeLinear(noise(filters, dtype=np.int32) >> 20, scales / 20, axis=0)
    x = g.DequantizeLinear(x, F(0.05), dtype(9))
    y = g.Conv(x, real, bias, **options) if op == "Conv" else g.Add(g.MatMul(x, real), bias)
    step = F(np.sqrt(weights.size / filters) / 70)
    return g.QuantizeLinear(g.Clip(y, step * -20, step * 90), step, dtype(30))


@pytest.mark.parametrize(("dtype", "zero"), [(np.int8, 0), (np.uint8, 119)])
@given(window=windows(), channels=sizes, filters=st.sampled_from([3, 61, 64, 128]))
def test_quantized_convolution(dtype, zero, window, channels, filters):
    image, kernel, options = window
    weights = noise(filters, channels, *kernel, dtype=dtype)
    x = noise(2, *image, channels, dtype=dtype)
    check(
        lambda g, x: quantized(g, "Conv", x, weights, 0, zero, **options), x, steps=1, ops=["Conv"]
    )


@pytest.mark.parametrize(("dtype", "zero", "stride"), [(np.int8, 0, 1), (np.uint8, 119, 2)])
@given(height=sizes, width=sizes, channels=sizes)
def test_quantized_depthwise(dtype, zero, stride, height, width, channels):
    weights = noise(channels + 1, 1, 3, 3, dtype=dtype)
    options = {
        "group": channels + 1,
        "strides": (stride,) * 2,
        "pads": (1,) * 4,
        "channels_last": True,
    }
    x = noise(2, height, width, channels + 1, dtype=dtype)
    check(
        lambda g, x: quantized(g, "Conv", x, weights, 0, zero, **options), x, steps=1, ops=["Conv"]
    )


@pytest.mark.parametrize(("columns", "largest"), [(24, 127), (256, 127), (64, 64), (64, 65)])
def test_extreme_values_do_not_saturate(columns, largest):
    """255 * 65 twice over is past 16 bits, which is where `pmaddubsw` goes wrong."""
    weights = np.resize(np.array([largest, -largest, 3], np.int8), (1, columns)).repeat(300, 0)

    def build(g, x):
        return g.MatMul(g.DequantizeLinear(x, F(1)), g.DequantizeLinear(weights, F(1)))

    (y,) = check(build, np.full((7, 300), 255, np.uint8), ops=["MatMul"])
    np.testing.assert_array_equal(y[0], 255 * 300 * weights[0].astype(int))


@given(rows=sizes | st.just(0), depth=sizes)
def test_dynamic_quantization(rows, depth):
    def build(g, x, residual):
        q, scale, zero = g.DynamicQuantizeLinear(x, outputs=3)
        sums = g.MatMulInteger(q, noise(depth, 61, dtype=np.int8), zero)
        y = g.Mul(g.Cast(sums, to=np.dtype(F)), g.Mul(scale, noise(61) / 100))
        return g.Add(g.Add(y, noise(61)), residual), q, zero

    inputs = noise(2, rows, depth), noise(2, rows, 61)
    check(build, *inputs, ops=["DynamicQuantizeLinear", "MatMulInteger"])


@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize("kind", ["matrix", "dense", "pointwise", "depthwise"])
def test_rows_quantized_one_by_one(kind, asymmetric):
    shape = {"matrix": (20, 61), "dense": (61, 20, 3, 3), "pointwise": (61, 20, 1, 1)}
    weights = noise(*shape.get(kind, (20, 1, 3, 3)), dtype=np.int8)

    def build(g, x):
        quantize = getattr(g, "tflite.QuantizeRows")
        q, scale, zero = quantize(
            x, outputs=3, asymmetric=asymmetric, axis=-1 if kind == "matrix" else 1
        )
        zero = zero if asymmetric else None
        if kind == "matrix":
            sums = g.MatMulInteger(q, weights, zero)
        else:
            group = 20 // weights.shape[1]
            sums = g.ConvInteger(
                q, weights, zero, group=group, auto_pad="SAME_UPPER", channels_last=True
            )
        return g.Mul(g.Cast(sums, to=np.dtype(F)), g.Mul(scale, F(0.01))), q

    check(build, noise(3, 6, 7, 20) + noise(3, 1, 1, 1))


@pytest.mark.parametrize(("dtype", "zero", "channels"), [(np.int8, 0, 32), (np.uint8, 119, 144)])
def test_quantized_winograd(dtype, zero, channels):
    weights, x = noise(128, channels, 3, 3, dtype=dtype), noise(2, 9, 12, channels, dtype=dtype)

    def build(g, x):
        y = quantized(g, "Conv", x, weights, 0, zero, pads=(1, 0, 1, 2), channels_last=True)
        # Winograd's larger weights are paid for by the model's other weights.
        return y, quantized(g, "MatMul", x, noise(channels, 4096, dtype=np.int8), 1)

    parameters = [layer["parameters"] for layer in program(build, [x], "cpu").details]
    assert any("winograd" in each for each in parameters) != current_target().byte_dot
    check(build, x, steps=1)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize(
    ("kernel", "channels", "filters", "group"),
    [((7,), 22, 70, 1), ((3,), 12, 9, 3), ((3, 3), 5, 5, 5), ((1, 1), 900, 3, 1), ((), 33, 61, 1)],
)
def test_bare_sums_are_exact(kernel, channels, filters, group, dtype):
    shape = (filters, channels // group, *kernel) if kernel else (channels, filters)
    weights, weights_zero = noise(*shape, dtype=dtype), noise(filters, dtype=dtype)

    def build(g, x, zero):
        if not kernel:
            return g.MatMulInteger(x, weights, zero, weights_zero), g.MatMulInteger(x, weights)
        options = {"group": group, "pads": (1,) * 2 * len(kernel), "dilations": (2,) * len(kernel)}
        given = g.ConvInteger(x, weights, zero, weights_zero, **options)
        return given, g.ConvInteger(x, weights, **options)

    x = noise(2, channels, *[17] * len(kernel), dtype=dtype)
    check(build, x, np.array(77, dtype))


@pytest.mark.parametrize("group", [1, 2, 20])
def test_a_dynamic_convolution_is_moved_channels_last_and_fused(group):
    def build(g, x):
        q, scale, zero = g.DynamicQuantizeLinear(x, outputs=3)
        weights = noise(20, 20 // group, 3, dtype=np.uint8)
        sums = g.ConvInteger(q, weights, zero, np.uint8(120), group=group, pads=(1, 1))
        return g.Add(g.Mul(g.Cast(sums, to=np.dtype(F)), g.Mul(scale, F(0.01))), noise(1, 20, 1))

    ops = ["DynamicQuantizeLinear", "Transpose", "ConvInteger", "Transpose"]
    check(build, noise(2, 20, 31), ops=ops)
