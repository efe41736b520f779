"""Normalization of groups of channels, in three steps, and across neighbouring channels."""

import numpy as np

from manylane.backends.cpu.ops.images.kernels.regions import find_tile, room_from
from manylane.backends.cpu.ops.images.records import Tiles
from manylane.backends.cpu.ops.normalization.kernels.lines import LAYER, Line, summarize
from manylane.backends.cpu.ops.normalization.records import Groups
from manylane.backends.cpu.vectors import (
    LANES,
    Floats,
    fma,
    kernel,
    load,
    reduce_max,
    splat,
    sqrt,
    store,
)
from manylane.backends.cpu.vectors.elementary import exp, log


@kernel
def moments(item: int, x: Floats, found: Floats, groups: Groups, tasks: int, chunk: int) -> None:
    """`found` is [images, pieces, 2, padded]: means, and sums of squares about them."""
    for task in range(item * chunk, min(tasks, (item + 1) * chunk)):
        index, channel = divmod(task * LANES, groups.padded)
        image, piece = divmod(index, groups.pieces)
        start = piece * groups.piece
        count = min(groups.piece, groups.pixels - start)
        source = x + (image * groups.pixels + start) * groups.channels + channel
        line = Line(False, count, groups.channels, groups.channels - channel)
        mean, squares = summarize(LAYER, source, line, found)
        store(found + 2 * index * groups.padded + channel, mean)
        store(found + (2 * index + 1) * groups.padded + channel, squares)


@kernel
def merge(
    item: int,
    found: Floats,
    scale: Floats,
    factors: Floats,
    epsilon: float,
    groups: Groups,
    tasks: int,
    chunk: int,
) -> None:
    """`factors` is [images, 2, padded]: what to subtract from each channel, and to multiply by."""
    padded = groups.padded
    for task in range(item * chunk, min(tasks, (item + 1) * chunk)):
        image, first = divmod(task * groups.size, groups.channels)
        means = found + 2 * image * groups.pieces * padded
        origin, total, squares = np.float64(means[first]), 0.0, 0.0
        for piece in range(groups.pieces):
            count = min(groups.piece, groups.pixels - piece * groups.piece)
            for at in range(2 * piece * padded + first, 2 * piece * padded + first + groups.size):
                total += (means[at] - origin) * count
                squares += (means[at] - origin) * (means[at] - origin) * count + means[at + padded]
        shift = total / (groups.pixels * groups.size)
        variance = squares / (groups.pixels * groups.size) - shift * shift
        deviation = reduce_max(sqrt(splat(variance + epsilon)))
        for channel in range(first, first + groups.size):
            factors[2 * image * padded + channel] = origin + shift
            factors[(2 * image + 1) * padded + channel] = scale[channel] / deviation


@kernel
def apply(
    item: int, x: Floats, factors: Floats, bias: Floats, y: Floats, groups: Groups, tiles: Tiles
) -> None:
    tile = find_tile(item, tiles, groups.pixels)
    for image in range(tile.first_row, tile.end_row):
        means = factors + 2 * image * groups.padded
        start = (image * groups.pixels + tile.column) * groups.channels
        end = start + tile.channel + room_from(image, tile, tiles, groups.pixels)
        for pixel in range(tile.columns):
            for channel in range(tile.channel, tile.channel + tile.channels, LANES):
                at = start + pixel * groups.channels + channel
                centred = load(x + at, end - at) - load(means + channel)
                shift = load(bias + channel, groups.channels - channel)
                store(y + at, fma(centred, load(means + groups.padded + channel), shift), end - at)


@kernel
def local_response(
    item: int,
    x: Floats,
    y: Floats,
    channels: int,
    size: int,
    alpha: float,
    beta: float,
    bias: float,
    tiles: Tiles,
) -> None:
    """Channels come first here, so a row of `tiles` is one plane."""
    tile, pixels = find_tile(item, tiles, 1), tiles.channels
    for plane in range(tile.first_row, tile.end_row):
        channel = plane % channels
        first, end = -min((size - 1) // 2, channel), min(size // 2 + 1, channels - channel)
        for pixel in range(tile.channel, tile.channel + tile.channels, LANES):
            at, total = plane * pixels + pixel, splat(np.float32(0))
            for neighbour in range(first, end):
                value = load(x + at + neighbour * pixels, pixels - pixel)
                total = fma(value, value, total)
            base = fma(total, alpha / size, bias)
            power = sqrt(base) * sqrt(sqrt(base)) if beta == 0.75 else exp(log(base) * beta)
            store(y + at, load(x + at, pixels - pixel) / power, pixels - pixel)
