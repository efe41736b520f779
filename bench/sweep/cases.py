"""The kinds of layer and block, each with the shapes that it is timed at.

A kind is a function from one row of its grid to a graph and that graph's result.
"""

import math

from bench.sweep.graphs import Graph

CASES = {}


def over(*grid):
    def register(kind):
        for row in grid:
            CASES[f"{kind.__name__}{row}".replace(" ", "")] = kind, row
        return kind

    return register


_CONVOLUTIONS = [
    # size, channels, filters, taps, and perhaps stride, groups and dilation
    *[
        ((n, n), a, b, 1)
        for n, a, b in [(112, 16, 96), (56, 144, 24), (28, 58, 58), (14, 1024, 256)]
    ],
    *[
        ((n, n), a, b, 1)
        for n, a, b in [(7, 512, 2048), (7, 2048, 512), (80, 64, 255), (160, 24, 1)]
    ],
    *[((n, n), a, b, 3) for n, a, b in [(256, 1, 16), (256, 16, 1), (128, 32, 3), (112, 8, 8)]],
    *[((n, n), a, b, 3) for n, a, b in [(56, 64, 64), (56, 128, 32), (28, 37, 53), (14, 256, 256)]],
    ((7, 7), 512, 512, 3),
    ((224, 224), 3, 32, 3, 2),
    ((224, 224), 3, 64, 7, 2),
    ((224, 224), 3, 96, 4, 4),
    ((224, 224), 3, 384, 16, 16),
    ((56, 56), 128, 128, 3, 2),
    ((28, 28), 512, 1024, 1, 2),
    ((35, 35), 48, 64, 5),
    ((17, 17), 128, 128, (1, 7)),
    ((17, 17), 128, 128, (7, 1)),
    *[((33, 33), 128, 128, 3, 1, 1, gap) for gap in (2, 12)],
    *[
        ((n, n), c, c, 3, 1, c // each)
        for n, c, each in [(56, 128, 4), (28, 256, 8), (14, 320, 16)]
    ],
    ((14, 14), 432, 432, 3, 2, 18),
    ((28, 28), 240, 240, 1, 1, 3),
    *[((n, n), c, c, k, s, c) for n, c, k, s in [(112, 32, 3, 1), (112, 96, 3, 2), (28, 58, 3, 1)]],
    *[((n, n), c, c, k, s, c) for n, c, k, s in [(14, 672, 5, 1), (56, 72, 5, 2), (56, 96, 7, 1)]],
    *[
        ((n, n), c, c, k, 1, c)
        for n, c, k in [(7, 2048, 3), (128, 8, 3), (32, 256, 9), (14, 256, 31)]
    ],
    ((56, 56), 32, 64, 3, 1, 32),
]
_OTHER_RANKS = [
    ((32000,), 1, 512, 10, 5),
    ((1600,), 512, 512, 3, 2),
    ((3000,), 80, 384, 3),
    ((8192,), 32, 32, 11, 1, 1, 5),
    ((2048,), 128, 128, 7, 1, 1, 3),
    ((16384,), 32, 1, 7),
    ((100,), 768, 768, 127, 1, 16),
    ((500,), 256, 256, 31, 1, 256),
    ((8, 28, 28), 64, 64, 3),
    ((8, 56, 56), 3, 45, (1, 7, 7)),
    ((8, 28, 28), 144, 64, (3, 1, 1)),
    ((8, 28, 28), 64, 144, (1, 3, 3)),
    ((32, 32, 32), 1, 16, 3),
    ((8, 28, 28), 54, 54, 3, 1, 54),
]


@over(*_CONVOLUTIONS, *_OTHER_RANKS)
def conv(size, channels, *rest):
    g = Graph(1, channels, *size)
    return g, g("Relu", g.conv(g.x, size, channels, *rest))


@over(*_CONVOLUTIONS[::2])
def integer_conv(size, channels, *rest):
    g = Graph(1, channels, *size)
    return g, g.conv(g.rounded(g.x), size, channels, *rest, integers=True)


@over(
    ((128, 128), 16, 1, 2, 2),
    ((120, 160), 24, 24, 2, 2),
    ((32, 32), 256, 128, 2, 2),
    ((16, 16), 256, 128, 4, 2),
    ((64, 64), 64, 3, 4, 2),
    ((64, 64), 32, 32, 3, 2),
    ((32, 32), 64, 64, 4, 2, 64),
    ((256,), 256, 128, 16, 8),
    ((4096,), 64, 32, 4, 2),
    ((16, 16, 16), 64, 32, 2, 2),
)
def transposed(size, channels, filters, taps, stride, groups=1):
    g, rank = Graph(1, channels, *size), len(size)
    g.operations = 2 * math.prod(size) * channels * filters // groups * taps**rank
    weights = g.weights(channels, filters // groups, *[taps] * rank, fan_in=channels // groups)
    sliding = {"strides": [stride] * rank, "pads": [(taps - stride) // 2] * 2 * rank}
    return g, g("ConvTranspose", g.x, weights, g.weights(filters), group=groups, **sliding)


_PRODUCTS = [
    *[(rows, 768, 3072) for rows in (1, 8, 32, 128, 512)],
    *[(128, 3072, 768), (197, 384, 384), (3136, 96, 288), (49, 768, 2304), (1500, 384, 1536)],
    *[(1, 2048, 1000), (256, 100, 257), (4096, 64, 1), (1024, 13, 64), (64, 2048, 2048)],
]


@over(*_PRODUCTS)
def dense(rows, depth, columns):
    g = Graph(rows, depth)
    return g, g.dense(g.x, rows, depth, columns)


@over(*_PRODUCTS[::2])
def integer_dense(rows, depth, columns):
    g = Graph(rows, depth)
    return g, g.dense(g.rounded(g.x), rows, depth, columns, integers=True)


@over(
    (1, 512, 512, 512), (12, 128, 64, 512), (64, 49, 32, 49), (1, 1, 1024, 1024), (8, 300, 300, 3)
)
def computed_product(batch, rows, depth, columns):
    g = Graph(batch, rows, depth)
    g.operations = 2 * batch * rows * depth * columns
    return g, g("MatMul", g.x, g.input(batch, depth, columns))


@over(
    *[(12, n, n, 64) for n in (32, 128, 512)],
    *[(6, 1500, 1500, 64), (2, 4096, 4096, 40), (192, 49, 49, 32), (8, 1024, 77, 80)],
    (12, 1, 2048, 64),
)
def attention(heads, queries, keys, depth):
    g = Graph(1, heads, queries, depth)
    g.operations = 4 * heads * queries * keys * depth
    across = g("Transpose", g.input(1, heads, keys, depth), perm=[0, 1, 3, 2])
    weights = g("Softmax", g("Mul", g("MatMul", g.x, across), depth**-0.5), axis=-1)
    return g, g("MatMul", weights, g.input(1, heads, keys, depth))


@over((112, 16, 6, 3, 2), (56, 24, 6, 3, 1), (28, 40, 6, 5, 1), (14, 112, 6, 5, 1))
def inverted_residual(n, channels, expansion, taps, stride):
    g, wide = Graph(1, channels, n, n), channels * expansion
    x = g("Clip", g.conv(g.x, (n, n), channels, wide, 1), 0.0, 6.0)
    x = g("Clip", g.conv(x, (n, n), wide, wide, taps, stride, wide), 0.0, 6.0)
    x = g.conv(x, (n // stride,) * 2, wide, channels, 1)
    return g, g("Add", x, g.x) if stride == 1 else x


@over((112, 32), (28, 240), (7, 1152))
def squeeze_excite(n, channels):
    g = Graph(1, channels, n, n)
    x = g.conv(g.x, (n, n), channels, channels, 3, 1, channels)
    small = g("Relu", g.conv(g("GlobalAveragePool", x), (1, 1), channels, channels // 4, 1))
    gate = g("Sigmoid", g.conv(small, (1, 1), channels // 4, channels, 1))
    return g, g.conv(g("Mul", x, gate), (n, n), channels, channels // 2, 1)


@over((56, 64), (14, 512))
def dense_block(n, channels):
    g = Graph(1, channels, n, n)
    parts = [g.x]
    for width in range(channels, channels + 128, 32):
        x = g("Mul", g("Concat", *parts, axis=1), g.weights(width, 1, 1))
        x = g("Relu", g("Add", x, g.weights(width, 1, 1)))
        parts.append(g.conv(g("Relu", g.conv(x, (n, n), width, 128, 1)), (n, n), 128, 32, 3))
    return g, g("Concat", *parts, axis=1)


@over(((64, 64), 128, 32), ((16, 16), 640, 32), ((128, 128), 32, 32), ((6400,), 512, 512))
def group_norm(size, channels, groups):
    """Between two convolutions, as PyTorch exports it."""
    g, shape = Graph(1, 8, *size), [1, channels, *size]
    x = g("Reshape", g.conv(g.x, size, 8, channels, 1), [1, groups, -1])
    x = g("Reshape", g("InstanceNormalization", x, g.weights(groups), g.weights(groups)), shape)
    gains, biases = (g.weights(channels, *[1] * len(size)) for _ in range(2))
    return g, g.conv(g("Relu", g("Add", g("Mul", x, gains), biases)), size, channels, 8, 1)


@over((128, 768), (3136, 96), (16384, 24), (1500, 1023))
def layer_norm(rows, width):
    g = Graph(rows, width)
    return g, g("LayerNormalization", g.x, g.weights(width), g.weights(width))


@over((1, 4096, 1000), (1, 8732, 21), (1, 50000, 2), (21, 16384, 1), (16, 8400, 1))
def softmax(channels, rows, width):
    """Over the last axis, or over the channels if that has one element."""
    g = Graph(1, channels, rows, width)
    return g, g("Softmax", g.x, axis=-1 if width > 1 else 1)


@over(*[(op,) for op in ("Gelu", "Sigmoid", "Tanh", "Erf", "Softplus", "Mish", "Sin", "Elu")])
def activation(op):
    g = Graph(256, 1024)
    return g, g(op, g.x)


@over(
    ("MaxPool", 112, 64, 3, 2),
    ("MaxPool", 20, 256, 13, 1),
    ("MaxPool", 256, 3, 2, 2),
    ("AveragePool", 35, 288, 3, 1),
    ("AveragePool", 56, 128, 2, 2),
)
def pool(op, n, channels, taps, stride):
    g, pads = Graph(1, channels, n, n), [(taps - 1) // 2] * 4
    return g, g(op, g.x, kernel_shape=[taps] * 2, strides=[stride] * 2, pads=pads)


@over(("nearest", 40, 256, 2), ("linear", 40, 21, 8), ("linear", 64, 64, 2), ("cubic", 128, 3, 2))
def resize(mode, n, channels, factor):
    g = Graph(1, channels, n, n)
    return g, g("Resize", g.x, "", "", [1, channels, n * factor, n * factor], mode=mode)


@over(
    ((1024, 1024), (1, 0)),
    ((1, 3, 512, 512), (0, 2, 3, 1)),
    ((1, 512, 512, 3), (0, 3, 1, 2)),
    ((1, 197, 12, 64), (0, 2, 1, 3)),
    ((1, 2, 58, 56, 56), (0, 2, 1, 3, 4)),
    ((1, 8, 4, 4, 64, 64), (0, 1, 4, 2, 5, 3)),
)
def transpose(shape, order):
    g = Graph(*shape)
    return g, g("Transpose", g.x, perm=order)


@over(
    ("ReduceMean", (1, 512, 56, 56), (2, 3)),
    ("ReduceMax", (1, 256, 56, 56), (1,)),
    ("ReduceSum", (100000, 4), (1,)),
    ("ReduceL2", (1024, 768), (1,)),
)
def reduction(op, shape, axes):
    g = Graph(*shape)
    return g, g(op, g.x, list(axes))


@over((12, 128, 512, 128, 2), (1, 8400, 84, 300, 1))
def gather_elements(batch, rows, width, count, axis):
    g = Graph(batch, rows, width)
    shape = (batch, rows, count) if axis == 2 else (batch, count, width)
    return g, g("GatherElements", g.x, g.indices((batch, rows, width)[axis], *shape), axis=axis)


@over((100, 1, 256, 256), (32, 16, 128, 128), (500, 1, 40, 64))
def lstm(steps, batch, depth, width):
    g = Graph(steps, batch, depth)
    g.operations = 8 * steps * batch * (depth + width) * width
    weights = [g.weights(1, 4 * width, n, fan_in=n) for n in (depth, width)]
    return g, g("LSTM", g.x, *weights, g.weights(1, 8 * width), hidden_size=width)
