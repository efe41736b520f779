"""Wraps an operator in the quantizers of an 8-bit model."""

import numpy as np


def between_quantizers(operator, dtype, scale=0.07, shift=9, clip=None):
    """`operator(sketch, x)` on dequantized values. The input has scale 0.1 and no shift."""
    zero = np.iinfo(dtype).min + 100

    def build(g, x):
        y = operator(g, g.DequantizeLinear(x, np.float32(0.1), dtype(zero)))
        y = g.Clip(y, *np.float32(clip)) if clip else y
        return g.QuantizeLinear(y, np.float32(scale), dtype(zero + shift))

    return build
