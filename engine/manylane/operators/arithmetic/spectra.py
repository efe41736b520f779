"""Fourier transforms, window functions and mel filters. Complex numbers are a last axis of 2."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from manylane.errors import ModelError
from manylane.graph import Array, Dim, DType, Shape, Tensor
from manylane.graph.dims import differ
from manylane.operators.arguments import constants, normalize_axis, scalar, widen, with_dim
from manylane.operators.checks import (
    expect_positive,
    expect_rank,
    expect_scalar,
    expect_shape,
    float_type,
)
from manylane.operators.definition import operator
from manylane.operators.elements import FLOAT32, FLOATS, INTEGERS, REALS


def _check_parts(x: Tensor, *allowed: int) -> None:
    if x.rank < 2 or all(differ(x.dims[-1], parts) for parts in allowed):
        parts = " or ".join(map(str, allowed))
        raise ModelError(f"the signal has shape {list(x.dims)}, and its last axis must be {parts}")


def _numbers(x: Array) -> Array:
    x = widen(x)
    return x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]


def _parts(y: Array, like: Array) -> Array:
    return np.stack([y.real, y.imag] if np.iscomplexobj(y) else [y], -1).astype(like.dtype)


def _dft_extent(
    x: Tensor, length: Tensor | None, axis: Tensor | None, to_real: int
) -> tuple[int, Dim]:
    """The axis that is transformed, and the length of the signal along it."""
    index = normalize_axis(-2 if axis is None else scalar(axis), x.rank)
    if index == x.rank - 1:
        raise ModelError("the last axis holds real and imaginary parts, and cannot be transformed")
    natural = 2 * (x.dims[index] - 1) if to_real else x.dims[index]
    return index, natural if length is None else scalar(length)


def dft_shape(
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: int,
    onesided: int,
) -> Shape:
    _check_parts(x, *((2 if inverse else 1,) if onesided else (1, 2)))
    index, count = _dft_extent(x, length, axis, inverse and onesided)
    expect_positive(dft_length=count)
    count = count // 2 + 1 if onesided and not inverse else count
    return (*with_dim(x.dims[:-1], index, count), 1 if onesided and inverse else 2)


@operator("DFT", shape=dft_shape, dtype=float_type, shaped_by=(1, 2), takes=(FLOATS, INTEGERS))
def dft(
    x: Array,
    length: Array | None = None,
    axis: Array | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Array:
    signal, given_length, given_axis = constants(x, length, axis)
    index, count = _dft_extent(signal, given_length, given_axis, inverse and onesided)
    pair: Any = (np.fft.rfft, np.fft.irfft) if onesided else (np.fft.fft, np.fft.ifft)
    return _parts(pair[bool(inverse)](_numbers(x), count, index), x)


def _frame_length(
    signal: Tensor, window: Tensor | None = None, length: Tensor | None = None
) -> Dim:
    if length is not None:
        return scalar(length)
    return signal.dims[1] if window is None else window.size


def stft_shape(
    signal: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: int,
) -> Shape:
    batch, samples = expect_rank(signal, "the signal", 2, 3)[:2]
    if signal.rank == 3:
        _check_parts(signal, *((1,) if onesided else (1, 2)))
    frame = _frame_length(signal, window, length)
    expect_positive(frame_step=scalar(step), frame_length=frame)
    expect_shape(window, "the window", frame)
    if isinstance(spare := samples - frame, int) and spare < 0:
        raise ModelError(f"a frame of {frame} does not fit a signal of {samples}")
    return batch, spare // scalar(step) + 1, frame // 2 + 1 if onesided else frame, 2


@operator(
    "STFT",
    shape=stft_shape,
    dtype=float_type,
    shaped_by=(1, 3),
    takes=(FLOATS, INTEGERS, FLOATS, INTEGERS),
)
def stft(
    signal: Array,
    step: Array,
    window: Array | None = None,
    length: Array | None = None,
    *,
    onesided: int = 1,
) -> Array:
    """PyTorch's exporter leaves out the last axis of a real signal."""
    samples = _numbers(signal if signal.ndim == 3 else signal[..., None])
    frame = int(_frame_length(*constants(signal, window, length)))
    frames = sliding_window_view(samples, frame, 1)[:, :: step.item()]
    if window is not None:
        frames = frames * widen(window)
    return _parts(np.fft.rfft(frames) if onesided else np.fft.fft(frames), signal)


def _cosine_sum(size: Array, coefficients: Sequence[float], periodic: int, dtype: DType) -> Array:
    count = size.item()
    angles = 2 * np.pi * np.arange(count) / (count if periodic else count - 1)
    return (np.cos(np.outer(angles, range(len(coefficients)))) @ coefficients).astype(dtype)


def _requested_type(*_: Tensor, output_datatype: DType, **__: Any) -> DType:
    return output_datatype


_WINDOW = {
    "shape": lambda size, **_: (scalar(size),),
    "dtype": _requested_type,
    "shaped_by": (0,),
    "takes": (INTEGERS,),
}


@operator("HannWindow", **_WINDOW)
def hann(size: Array, *, output_datatype: DType = FLOAT32, periodic: int = 1) -> Array:
    return _cosine_sum(size, (0.5, -0.5), periodic, output_datatype)


@operator("HammingWindow", **_WINDOW)
def hamming(
    size: Array,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: DType = FLOAT32,
    periodic: int = 1,
) -> Array:
    return _cosine_sum(size, (alpha, -beta), periodic, output_datatype)


@operator("BlackmanWindow", **_WINDOW)
def blackman(size: Array, *, output_datatype: DType = FLOAT32, periodic: int = 1) -> Array:
    return _cosine_sum(size, (0.42, -0.5, 0.08), periodic, output_datatype)


def mel_shape(bands: Tensor, dft_length: Tensor, *hertz: Tensor, **_: Any) -> Shape:
    for each in hertz:
        expect_scalar(each, "a frequency")
    return scalar(dft_length) // 2 + 1, scalar(bands)


@operator(
    "MelWeightMatrix",
    shape=mel_shape,
    dtype=_requested_type,
    shaped_by=(0, 1),
    takes=(INTEGERS, INTEGERS, REALS),
)
def mel_weight_matrix(
    bands: Array,
    dft_length: Array,
    sample_rate: Array,
    lowest: Array,
    highest: Array,
    *,
    output_datatype: DType = FLOAT32,
) -> Array:
    # Even steps in mels are even steps in log(1 + hertz / 700), whatever the constant factor.
    low, high = (np.log1p(float(edge.item()) / 700) for edge in (lowest, highest))
    hertz = 700 * np.expm1(np.linspace(low, high, bands.item() + 2, endpoint=False))
    edges = np.floor((dft_length.item() + 1) * hertz / sample_rate.item())
    left, peak, right = edges[:-2], edges[1:-1], edges[2:]
    bins = np.arange(dft_length.item() // 2 + 1)[:, None]
    slopes = np.minimum((bins - left) / (peak - left), (right - bins) / (right - peak))
    return np.where(bins == peak, 1, np.fmax(slopes, 0)).astype(output_datatype)
