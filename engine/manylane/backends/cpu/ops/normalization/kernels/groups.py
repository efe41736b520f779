"""Normalization of groups of channels, in three steps, and across neighbouring channels."""

import numpy as np

from manylane.backends.cpu.ops.images.kernels.regions import find_tile, room_from
from manylane.backends.cpu.ops.normalization.kernels.lines import LAYER, Line, summarize
from manylane.backends.cpu.ops.normalization.records import (
    ApplyStep,
    MergeStep,
    MomentsStep,
    ResponseStep,
)
from manylane.backends.cpu.vectors import (
    LANES,
    fma,
    item_range,
    kernel,
    load,
    reduce_max,
    splat,
    sqrt,
    store,
)
from manylane.backends.cpu.vectors.elementary import exp, log


@kernel
def moments(item: int, p: MomentsStep) -> None:
    """`found` is [images, pieces, 2, padded]: means, and sums of squares about them."""
    groups = p.groups
    for task in item_range(item, p.chunk, p.tasks):
        index, channel = divmod(task * LANES, groups.padded)
        image, piece = divmod(index, groups.pieces)
        start = piece * groups.piece
        count = min(groups.piece, groups.pixels - start)
        source = p.x + (image * groups.pixels + start) * groups.channels + channel
        line = Line(False, count, groups.channels, groups.channels - channel)
        mean, squares = summarize(LAYER, source, line, p.found)
        store(p.found + 2 * index * groups.padded + channel, mean)
        store(p.found + (2 * index + 1) * groups.padded + channel, squares)


@kernel
def merge(item: int, p: MergeStep) -> None:
    """`factors` is [images, 2, padded]: what to subtract from each channel, and to multiply by."""
    groups = p.groups
    padded = groups.padded
    for task in item_range(item, p.chunk, p.tasks):
        image, first = divmod(task * groups.size, groups.channels)
        means = p.found + 2 * image * groups.pieces * padded
        origin, total, squares = np.float64(means[first]), 0.0, 0.0
        for piece in range(groups.pieces):
            count = min(groups.piece, groups.pixels - piece * groups.piece)
            for at in range(2 * piece * padded + first, 2 * piece * padded + first + groups.size):
                total += (means[at] - origin) * count
                squares += (means[at] - origin) * (means[at] - origin) * count + means[at + padded]
        shift = total / (groups.pixels * groups.size)
        variance = squares / (groups.pixels * groups.size) - shift * shift
        deviation = reduce_max(sqrt(splat(variance + p.epsilon)))
        for channel in range(first, first + groups.size):
            p.factors[2 * image * padded + channel] = origin + shift
            p.factors[(2 * image + 1) * padded + channel] = p.scale[channel] / deviation


@kernel
def apply(item: int, p: ApplyStep) -> None:
    groups = p.groups
    tile = find_tile(item, p.tiles, groups.pixels)
    for image in range(tile.first_row, tile.end_row):
        means = p.factors + 2 * image * groups.padded
        start = (image * groups.pixels + tile.column) * groups.channels
        end = start + tile.channel + room_from(image, tile, p.tiles, groups.pixels)
        for pixel in range(tile.columns):
            for channel in range(tile.channel, tile.channel + tile.channels, LANES):
                at = start + pixel * groups.channels + channel
                centred = load(p.x + at, end - at) - load(means + channel)
                shift = load(p.bias + channel, groups.channels - channel)
                store(
                    p.y + at, fma(centred, load(means + groups.padded + channel), shift), end - at
                )


@kernel
def local_response(item: int, p: ResponseStep) -> None:
    """Channels come first here, so a row of `tiles` is one plane."""
    tile, pixels = find_tile(item, p.tiles, 1), p.tiles.channels
    for plane in range(tile.first_row, tile.end_row):
        channel = plane % p.channels
        first, end = -min((p.size - 1) // 2, channel), min(p.size // 2 + 1, p.channels - channel)
        for pixel in range(tile.channel, tile.channel + tile.channels, LANES):
            at, total = plane * pixels + pixel, splat(np.float32(0))
            for neighbour in range(first, end):
                value = load(p.x + at + neighbour * pixels, pixels - pixel)
                total = fma(value, value, total)
            base = fma(total, p.alpha / p.size, p.bias)
            power = sqrt(base) * sqrt(sqrt(base)) if p.beta == 0.75 else exp(log(base) * p.beta)
            store(p.y + at, load(p.x + at, pixels - pixel) / power, pixels - pixel)
