"""Choosing the next token. It takes a few passes over the vocabulary, and sorts nothing."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from manylane.errors import ModelError, UsageError
from manylane.graph import Array
from manylane.runtime.options import check_count

_BLOCK = 512
_LEAST_EXPONENT = -60.0
"""No draw can hit so small a weight, and the denormals that lie below it are slow."""


class Sampler:
    """It applies the temperature, then `top_k`, then `top_p`."""

    def __init__(self, temperature: Any, top_p: Any, top_k: Any, seed: Any) -> None:
        if not _is_a(numbers.Real, temperature) or not 0 <= temperature < math.inf:
            raise UsageError(f"temperature must be a finite number, 0 or more, not {temperature!r}")
        if top_p is not None and not (_is_a(numbers.Real, top_p) and 0 < top_p <= 1):
            raise UsageError(f"top_p must be a number above 0 and at most 1, not {top_p!r}")
        if seed is not None and not (_is_a(numbers.Integral, seed) and seed >= 0):
            raise UsageError(f"seed must be a whole number, 0 or more, not {seed!r}")
        self._top_k = None if top_k is None else check_count("top_k", top_k)
        self._top_p = 1.0 if top_p is None else float(top_p)
        self._temperature = float(min(max(temperature, 1e-10), 1e10))  # It must fit a float32.
        self._random = np.random.default_rng(seed) if temperature and top_k != 1 else None

    def choose(self, logits: Array) -> int:
        best = int(logits.argmax())  # The first NaN, if there is one.
        if not math.isfinite(highest := logits.item(best)):
            raise ModelError(f"the model's logits are not finite: the highest is {highest}")
        if self._random is None:
            return best
        logits, ids = logits.astype(np.float32, copy=False), None
        if self._top_k and self._top_k < len(logits):
            ids = _highest(logits, self._top_k)
            logits = logits[ids]
        weights = logits - highest
        weights.clip(_LEAST_EXPONENT * self._temperature, 0, out=weights)
        weights *= 1 / self._temperature
        chosen = _draw_from_nucleus(np.exp(weights, out=weights), self._top_p, self._random)
        return chosen if ids is None else int(ids[chosen])


def _is_a(kind: type, value: object) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _highest(logits: Array, count: int) -> Array:
    """The places of the `count` highest. Of equals, the first ones win."""
    # Those of a sample give a floor, which leaves few to partition.
    sample = logits[:: math.isqrt(len(logits) // count)]
    places = np.flatnonzero(logits >= np.partition(sample, -count)[-count])
    values = logits[places]
    least = np.partition(values, -count)[-count]
    above = places[values > least]
    return np.concatenate([above, places[values == least][: count - len(above)]])


def _draw_from_nucleus(weights: Array, share: float, random: np.random.Generator) -> int:
    """A token is in the nucleus if all heavier ones together have less than `share` of the weight.

    So draw one, and test it. If it fails, the whole nucleus is among the heavier ones, and the next
    draw is from those alone. Each draw is in proportion to the weights, so the one that passes is.
    """
    chosen, total = _draw(weights, random)
    places = None
    while share < 1:
        heavier = np.flatnonzero(weights > weights[chosen])
        weights = weights[heavier]
        if float(weights.sum()) / total < share:
            break
        places = heavier if places is None else places[heavier]
        chosen, _ = _draw(weights, random)
    return chosen if places is None else int(places[chosen])


def _draw(weights: Array, random: np.random.Generator) -> tuple[int, float]:
    """Also gives the total weight. A running sum is slow, so it first draws a block."""
    blocks = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)).cumsum(dtype=np.float64)
    start = _BLOCK * int(blocks.searchsorted((1 - random.random()) * blocks[-1]))
    sums = weights[start : start + _BLOCK].cumsum(dtype=np.float64)
    return start + int(sums.searchsorted((1 - random.random()) * sums[-1])), float(blocks[-1])
