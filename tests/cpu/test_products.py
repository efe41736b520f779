import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from manylane.vm import run_once
from tests.cpu.harness import check, noise, program

sizes = st.sampled_from([1, 2, 3, 5, 8, 13, 16, 24, 33, 64, 70, 80])


@given(rows=sizes | st.just(0), depth=sizes, columns=sizes, residual=st.booleans())
def test_matmul_with_bias_residual_and_relu(rows, depth, columns, residual):
    def build(g, x, r):
        y = g.Add(g.MatMul(x, noise(depth, columns)), noise(columns))
        return g.Relu(g.Add(r, y) if residual else y)

    check(build, noise(2, rows, depth), noise(2, rows, columns), ops=["MatMul"])


@pytest.mark.parametrize("shape", [(130, 700, 300), (1, 2000, 333), (5000, 9, 20)])
def test_matmul_in_many_items(shape):
    rows, depth, columns = shape
    check(lambda g, x: g.MatMul(x, noise(depth, columns)), noise(rows, depth))


@pytest.mark.parametrize(
    "activation",
    [
        lambda g, y: g.Gelu(y),
        lambda g, y: g.Gelu(y, approximate="tanh"),
        lambda g, y: g.Swish(y),
        lambda g, y: g.HardSwish(y),
        lambda g, y: g.Sigmoid(y),
        lambda g, y: g.Tanh(y),
        lambda g, y: g.PRelu(y, noise(125)),
        lambda g, y: g.Clip(y, np.float32(-1), np.float32(6)),
    ],
)
def test_activations_are_fused_and_keep_nan_and_infinity(activation):
    x = noise(9, 7)
    x[1, 2], x[3, 0] = np.nan, np.inf
    check(lambda g, x: activation(g, g.MatMul(x, noise(7, 125))), x, ops=["MatMul"])


def test_a_residual_that_turns_out_smaller_is_broadcast():
    def build(g, x, r):
        return g.Add(g.MatMul(g.Add(x, r), noise(16, 16)), r)

    check(build, noise(5, 16), noise(1, 16), open_axes=(0,), ops=["Add", "MatMul"])


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((7,), (7,)),
        ((7,), (3, 7, 5)),
        ((2, 3, 7), (7,)),
        ((2, 1, 9, 33), (3, 33, 41)),
        ((4, 9, 33), (1, 1, 33, 41)),
        ((2, 13, 5), (2, 5, 113)),
        ((3, 0), (0, 4)),
        ((9, 0), (0, 70)),
        ((0, 3, 2), (0, 2, 4)),
    ],
)
def test_matmul_of_two_inputs(a, b):
    check(lambda g, a, b: g.MatMul(a, b), noise(*a), noise(*b, seed=1))


@st.composite
def windows(draw, widths=(1, 2, 3, 5), strides=(1, 2, 3), dilations=(1, 1, 2)):
    rank = draw(st.sampled_from([1, 2, 2, 2, 3]))

    def each(values, count=rank):
        return tuple(draw(st.sampled_from(values)) for _ in range(count))

    kernel = each(widths)
    options = {"strides": each(strides), "dilations": each(dilations)}
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, options["dilations"], strict=True)]
    image = [span + extra for span, extra in zip(spans, each([0, 1, 4, 17 // rank]), strict=True)]
    return image, kernel, options | {"pads": each([0, 1, 2], 2 * rank), "channels_last": True}


@given(window=windows(), channels=sizes, filters=sizes, groups=st.sampled_from([1, 1, 3]))
def test_convolution(window, channels, filters, groups):
    image, kernel, options = window
    weights, bias = noise(groups * filters, channels + 1, *kernel), noise(groups * filters)
    x = noise(2, *image, groups * (channels + 1))
    check(lambda g, x: g.Conv(x, weights, bias, group=groups, **options), x, ops=["Conv"])


@given(
    window=windows(),
    channels=sizes,
    filters=st.sampled_from([1, 5, 16]),
    groups=st.sampled_from([1, 2, 19]),
)
def test_transposed_convolution(window, channels, filters, groups):
    image, kernel, options = window
    weights, bias = noise(groups * channels, filters, *kernel), noise(groups * filters)
    options["pads"] = tuple(min(pad, 1) for pad in options["pads"])
    x = noise(2, *[size + 2 for size in image], groups * channels)
    check(lambda g, x: g.Relu(g.ConvTranspose(x, weights, bias, group=groups, **options)), x)


@pytest.mark.parametrize(("taps", "filters"), [((2, 2), 4), ((3, 2), 21), ((1, 4), 20)])
def test_transposed_taps_that_tile_the_output(taps, filters):
    weights, bias, slopes = noise(7, filters, *taps), noise(filters), noise(filters, seed=1)

    def build(g, x):
        return g.PRelu(g.ConvTranspose(x, weights, bias, strides=taps, channels_last=True), slopes)

    check(build, noise(2, 5, 37, 7), ops=["ConvTranspose"])


@pytest.mark.parametrize(("channels", "filters"), [(1, 1), (8, 1), (9, 3)])
@pytest.mark.parametrize(("taps", "stride"), [(2, 2), (4, 2), (1, 3), (16, 8)])
def test_transposed_rows_in_many_strips(channels, filters, taps, stride):
    groups = 20 if channels == 1 else 1
    weights, bias = noise(groups * channels, filters, taps), noise(groups * filters)
    options = {"strides": (stride,), "pads": (taps // 2, 0), "output_padding": (1,)}

    def build(g, x):
        return g.Tanh(
            g.ConvTranspose(x, weights, bias, group=groups, channels_last=True, **options)
        )

    check(build, noise(2, 3001, groups * channels), ops=["ConvTranspose"])


@pytest.mark.parametrize(
    ("groups", "channels", "filters"),
    [(1, 9, 1), (1, 16, 2), (19, 1, 1), (9, 1, 3), (9, 2, 2), (5, 4, 4), (3, 8, 8)],
)
@given(window=windows(widths=(1, 3, 3, 9), strides=(1, 1, 1, 2)))
def test_filters_too_few_for_a_vector_keep_a_nan_to_themselves(groups, channels, filters, window):
    image, kernel, options = window
    weights, bias = noise(groups * filters, channels, *kernel), noise(groups * filters)
    x = noise(2, *image, groups * channels)
    x.flat[x.size // 3] = np.nan
    check(lambda g, x: g.Relu(g.Conv(x, weights, bias, group=groups, **options)), x, ops=["Conv"])


@pytest.mark.parametrize(("taps", "stride", "dilation"), [(3, 1, 1), (3, 2, 1), (2, 1, 6)])
@given(height=sizes, width=sizes, channels=sizes, pad=st.integers(1, 2), tall=st.integers(1, 3))
def test_depthwise(taps, stride, dilation, height, width, channels, pad, tall):
    weights, bias = noise(channels + 1, 1, tall, taps), noise(channels + 1)
    options = {"strides": (stride,) * 2, "dilations": (min(dilation, 3), dilation)}
    options |= {
        "pads": (3, pad * dilation, 4, dilation),
        "group": channels + 1,
        "channels_last": True,
    }
    check(
        lambda g, x: g.Relu(g.Conv(x, weights, bias, **options)),
        noise(2, height, width, channels + 1),
    )


@pytest.mark.parametrize(
    ("shape", "filters", "size"),
    [
        ((2, 13, 18, 16), 64, 4),
        ((1, 7, 9, 32), 64, 2),
        ((1, 14, 11, 144), 128, 4),
        ((2, 7, 7, 144), 128, 2),
        ((1, 13, 12, 37), 21, 4),
        ((1, 12, 12, 150), 131, 4),
    ],
)
@pytest.mark.parametrize("pads", [(1, 1, 1, 1), (0, 2, 1, 0)])
def test_winograd(shape, filters, size, pads):
    def build(g, x, residual):
        weights = noise(filters, shape[3], 3, 3)
        y = g.Conv(x, weights, noise(filters), pads=pads, channels_last=True)
        # Winograd's larger weights are paid for by the model's other weights.
        return g.MatMul(g.Relu(g.Add(y, residual)), noise(filters, 40 * shape[3]))

    image = shape[1] + pads[0] + pads[2] - 2, shape[2] + pads[1] + pads[3] - 2
    inputs = noise(*shape), noise(shape[0], *image, filters)
    assert program(build, inputs, "cpu").details[0]["parameters"]["winograd"] == size
    check(build, *inputs)


@pytest.mark.parametrize(("frames", "gap"), [((), 2), ((), 3), ((3,), 1), ((2,), 2)])
def test_winograd_with_gaps_and_over_the_frames_of_a_video(frames, gap):
    single = [1] * len(frames)
    options = {"dilations": (*single, gap, gap), "pads": (*[0] * len(frames), gap, 1) * 2}

    def build(g, x):
        y = g.Conv(x, noise(24, 20, *single, 3, 3), noise(24), channels_last=True, **options)
        return g.MatMul(g.LeakyRelu(y), noise(24, 900))

    x = noise(2, *frames, 21, 26, 20)
    assert program(build, [x], "cpu").details[0]["parameters"]["winograd"] == 4
    check(build, x)


@given(
    taps=st.sampled_from([3, 5, 7, 11]),
    gap=st.sampled_from([1, 1, 3]),
    length=st.sampled_from([100, 131, 900]),
    channels=st.sampled_from([(16, 16), (21, 37), (40, 16)]),
    lines=st.sampled_from([(), (3,)]),
)
def test_winograd_along_a_line(taps, gap, length, channels, lines):
    single, none, reach = [1] * len(lines), [0] * len(lines), (taps - 1) * gap
    options = {"dilations": (*single, gap), "pads": (*none, reach - 1, *none, 1)}

    def build(g, x, residual):
        weights = noise(channels[1], channels[0], *single, taps) / 4
        y = g.Conv(x, weights, noise(channels[1]), channels_last=True, **options)
        return g.MatMul(g.LeakyRelu(g.Add(y, residual)), noise(channels[1], 500))

    inputs = [noise(2, *lines, length, count) for count in channels]
    assert program(build, inputs, "cpu").details[0]["parameters"]["winograd"] == 4
    check(build, *inputs)


def test_winograd_is_not_used_where_weights_would_more_than_double():
    def build(g, x):
        return g.Conv(x, noise(32, 32, 3, 3), channels_last=True)

    (layer,) = program(build, [noise(1, 20, 20, 32)], "cpu").details
    assert layer["packed_bytes"] < 2 * 32 * 32 * 9 * 4


@given(window=windows(), channels=sizes, filters=sizes)
def test_bfloat16_windows_take_in_no_neighbour(window, channels, filters):
    """Small whole numbers lose nothing to the rounding. The infinity must reach only its own."""
    image, kernel, options = window
    x = np.rint(4 * noise(2, *image, channels))
    x.flat[x.size // 3] = np.inf
    weights = np.abs(np.rint(4 * noise(filters, channels, *kernel))) + 1
    options["strides"] = (2,) * len(kernel)  # which Winograd's algorithm does not take
    check(lambda g, x: g.Conv(x, weights, **options), x, precision="bfloat16")


def test_bfloat16_rounds_the_operands_only_where_the_cpu_has_the_product(vector_bits):
    import ml_dtypes

    from manylane.backends.cpu.isa import current_target

    x, weights = noise(1, 9, 9, 6), noise(64, 6, 3, 3)

    def convolve(x, weights, backend, precision):
        def build(g, x):
            return g.Conv(x, weights, pads=(1,) * 4, channels_last=True)

        return run_once(program(build, [x], backend, precision=precision), [x])[0]

    actual = convolve(x, weights, "cpu", "bfloat16")
    if current_target().bfloat_dot:
        x, weights = (each.astype(ml_dtypes.bfloat16).astype(np.float32) for each in (x, weights))
    np.testing.assert_allclose(actual, convolve(x, weights, "reference", "float32"), atol=2e-5)


@given(
    rows=sizes,
    columns=sizes,
    activation=st.sampled_from(["Swish", "Gelu", "Relu"]),
    gate_first=st.booleans(),
)
def test_a_gated_activation_is_two_products(rows, columns, activation, gate_first):
    def build(g, x):
        weights = noise(13, columns), noise(13, columns, seed=1)
        gate, up = [g.MatMul(x, each) for each in weights][:: 1 if gate_first else -1]
        return g.Mul(getattr(g, activation)(gate), g.Add(up, noise(columns)))

    check(build, noise(2, rows, 13), ops=["MatMul", "MatMul"])


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_gate_that_is_split_off_one_product_is_fused_too(has_bias):
    x, weights, bias = noise(2, 7, 13), noise(13, 140), noise(140) * has_bias

    def build(g, x):
        y = g.Add(g.MatMul(x, weights), bias) if has_bias else g.MatMul(x, weights)
        gate, up = g.Split(y, axis=-1, num_outputs=2, outputs=2)
        return g.Mul(g.Tanh(gate), up)

    (y,) = check(build, x, ops=["MatMul", "MatMul"])
    gate, up = np.split(x @ weights + bias, 2, axis=-1)
    np.testing.assert_allclose(y, np.tanh(gate) * up, atol=1e-4)


@pytest.mark.parametrize("size", [(1, 9, 9), (2, 30, 5)])
@pytest.mark.parametrize("taps", [(3, 1, 1), (1, 3, 3), (3, 3, 2)])
def test_taps_that_lie_in_the_padding_for_whole_rows(size, taps):
    options = {"dilations": (1, 12, 12), "pads": (2, 26, 12) * 2, "channels_last": True}
    weights, bias = noise(70, 40, *taps), noise(70)
    check(lambda g, x: g.Conv(x, weights, bias, **options), noise(1, *size, 40))


def test_a_factor_comes_before_the_activation_and_may_turn_out_smaller():
    def build(g, x, r):
        return g.Tanh(g.Mul(g.MatMul(g.Add(x, r), noise(16, 16) / 8), r))

    check(build, noise(5, 16), noise(1, 16), open_axes=(0,), ops=["Add", "MatMul"])


def test_denormals_are_kept():
    """No kernel changes the mode of its thread, on any CPU."""
    x, weights = np.full((9, 20), 1e-41, np.float32), np.ones((20, 7), np.float32)
    (y,) = check(lambda g, x: g.Relu(g.MatMul(x, weights)), x)
    assert (y == 20 * x[0, 0]).all()
