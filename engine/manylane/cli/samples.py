"""Small graphs that between them use the kernels of most models, for `manylane warm`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from manylane.builder import GraphBuilder
from manylane.graph import Graph

_WIDTHS = (8, 24, 64, 256)
"""Each gets a different tile on some CPU, and the last has weights that count as large."""


def common_graphs() -> Iterator[Graph]:
    yield _convolutional(quantized=None)
    yield _convolutional(quantized=np.int8)
    yield _convolutional(quantized=np.uint8)
    yield _transformer()


def _convolutional(quantized: type[np.integer[Any]] | None) -> Graph:
    builder, random = GraphBuilder(), np.random.default_rng(0)

    def rounded(x: Any) -> Any:
        if quantized is None:
            return x
        x = builder.add("QuantizeLinear", x, 0.1, quantized(0))
        return builder.add("DequantizeLinear", x, 0.1, quantized(0))

    def convolve(x: Any, filters: int, size: int, stride: int = 1, group: int = 1) -> Any:
        shape = (filters, x.shape[1] // group, size, size)
        weights: Any = random.standard_normal(shape, np.float32)
        if quantized:
            weights = builder.add(
                "DequantizeLinear", random.integers(-127, 127, shape, np.int8), 0.1
            )
        sliding = {"strides": (stride, stride), "pads": (size // 2,) * 4}
        return rounded(builder.add("Conv", x, weights, group=group, **sliding))

    x = rounded(builder.input("x", np.float32, ("batch", 3, "height", "width")))
    for width in _WIDTHS:
        x = convolve(convolve(x, width, 3, stride=2), width, 1)
        x = rounded(builder.add("Add", x, convolve(x, width, 3)))
        x = convolve(convolve(x, width, 3, group=width), width, 3, stride=2, group=width)
    x = convolve(convolve(x, 8192, 1), 64, 1)  # pays for the others' Winograd weights
    x = rounded(builder.add("MaxPool", builder.add("Concat", x, x, axis=1), kernel_shape=(2, 2)))
    x = rounded(builder.add("GlobalAveragePool", x))
    return builder.build({"y": builder.add("Softmax", builder.add("Flatten", x))})


def _transformer() -> Graph:
    builder, weights = GraphBuilder(), np.ones((64, 64), np.float32)
    x = builder.add("Gather", weights, builder.input("ids", np.int64, ("batch", "length")))
    q, k, v = (builder.add("MatMul", x, weights * scale) for scale in (1, 2, 3))
    scores = builder.add("MatMul", q, builder.add("Transpose", k, perm=(0, 2, 1)))
    x = builder.add("Add", x, builder.add("MatMul", builder.add("Softmax", scores), v))
    x = builder.add("LayerNormalization", x, weights[0], weights[1])
    exact = builder.add("Gelu", builder.add("MatMul", x, weights))
    rough = builder.add("Gelu", builder.add("MatMul", exact, weights), approximate="tanh")
    return builder.build({"y": builder.add("ReduceMean", rough, [1])})
