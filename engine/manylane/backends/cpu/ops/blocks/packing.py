"""Laying the codes, scales and zero points of `MatMulNBits` out in panels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from manylane.backends.cpu.ops.blocks.records import HALF_GROUP, Groups
from manylane.derivations import derivation
from manylane.graph import Array, Layer
from manylane.operators.quantized.packed_weights import unpacked_codes


class Matrix(NamedTuple):
    """The sizes of a `MatMulNBits`."""

    depth: int
    columns: int
    block: int
    bits: int

    @staticmethod
    def of(layer: Layer) -> Matrix:
        return Matrix(*[layer.attributes[key] for key in ("K", "N", "block_size", "bits")])


def pack(products: Sequence[Layer], lanes: int, rounded: bool) -> tuple[Groups, Array]:
    """Of one product, or of two alike, whose vectors of columns then take turns."""
    matrix = Matrix.of(products[0])
    length = min(matrix.block, 2 * HALF_GROUP)
    count = -(-matrix.depth // length)
    stored: list[Any] = [
        [x.value if (x := each.input(at)) else None for at in (1, 2, 3, 5)] for each in products
    ]
    columns = [_by_column(matrix, count, length, *each) for each in stored]
    codes, scales, zeros, biases = map(list, zip(*columns, strict=True))
    has_zeros = not _are_ones(zeros)
    reals = [scales, zeros][: 1 + has_zeros]
    is_narrow = _fit_bfloat16(reals)
    words = length * matrix.bits // 16 + len(reals) * (1 if is_narrow else 2)
    staged_bytes = length * (1 if rounded else 4) + 8
    groups = Groups(count, length, staged_bytes, 4 * lanes * words, is_narrow, has_zeros)
    return groups, _panels(biases, codes, reals, lanes, is_narrow)


@derivation
def _by_column(
    matrix: Matrix,
    count: int,
    length: int,
    codes: Array,
    scales: Array,
    zeros: Array | None,
    bias: Array | None,
) -> tuple[Array, ...]:
    """Words of codes, scales, zero points and biases, each as [columns, groups, ...]."""
    columns, bits = matrix.columns, matrix.bits
    words = np.ascontiguousarray(codes).reshape(columns, -1).view(np.uint32)
    words = words.reshape(columns, -1, length * bits // 32)[:, :count]
    block = np.arange(count) * length // matrix.block
    if zeros is None:
        shares: Array = np.broadcast_to(np.float32(1), (columns, count))
    else:
        zeros = zeros.reshape(columns, -1)
        zeros = unpacked_codes(zeros, bits) if zeros.dtype == np.uint8 else zeros
        shares = zeros[:, block].astype(np.float32) / (1 << bits - 1)
    scales = scales.reshape(columns, -1)[:, block].astype(np.float32, order="C")
    biases = np.zeros(columns, np.float32) if bias is None else bias.astype(np.float32)
    return words, scales[..., None], shares[..., None], biases[:, None, None]


@derivation
def _are_ones(arrays: list[Array]) -> bool:
    return all((each == 1).all() for each in arrays)


@derivation
def _fit_bfloat16(reals: list[list[Array]]) -> bool:
    """Scales often do, since they are the weights of a bfloat16 model over a power of two."""
    return not any((each.view(np.uint32) << 16).any() for arrays in reals for each in arrays)


@derivation
def _panels(
    biases: list[Array], codes: list[Array], reals: list[list[Array]], lanes: int, is_narrow: bool
) -> Array:
    rows = [_in_vectors(each, lanes) for each in (codes, *reals)]
    if is_narrow:
        rows[1:] = [each[..., :lanes] >> 16 | each[..., lanes:] for each in rows[1:]]
    body = np.concatenate([each.reshape(*each.shape[:2], -1) for each in rows], axis=-1)
    parts = _in_vectors(biases, lanes), body
    return np.concatenate([each.reshape(len(body), -1) for each in parts], axis=-1)


def _in_vectors(matrices: list[Array], lanes: int) -> Array:
    """One or two of [columns, groups, words] as [panels, groups, words, two vectors' columns]."""
    (columns, *rest), width = matrices[0].shape, 2 * lanes // len(matrices)
    padded = [np.pad(x.view(np.uint32), [(0, -columns % width), (0, 0), (0, 0)]) for x in matrices]
    joined = np.concatenate([each.reshape(-1, width, *rest) for each in padded], axis=1)
    return joined.transpose(0, 2, 3, 1)
