"""Whether two sets of results agree, and the layer at which two backends first do not."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from manylane.cli.tensors import plain_arrays
from manylane.graph import Array, LayerInfo, Value
from manylane.profiling.report.totals import Row

if TYPE_CHECKING:
    from manylane import Runtime

_MAX_NAMESAKES = 4


def compare(actual: Array | None, expected: Array | None, tolerance: float) -> Row:
    """`error` is the greatest difference, as a fraction of the largest expected value."""
    if actual is None or expected is None:
        return _mismatch("missing" if actual is None else "nothing to compare with")
    if actual.shape != expected.shape:
        return _mismatch(f"shape {list(actual.shape)}, expected {list(expected.shape)}")
    if not {actual.dtype.kind, expected.dtype.kind} <= set("biufc"):
        is_equal = actual.tolist() == expected.tolist()
        return _verdict(0, tolerance) if is_equal else _mismatch("other text")
    wide = np.result_type(actual, expected, np.float64)
    ours, theirs = actual.astype(wide), expected.astype(wide)
    finite = np.isfinite(ours) & np.isfinite(theirs)
    if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        return _mismatch("NaN or infinity in other places")
    if {actual.dtype.kind, expected.dtype.kind} <= set("biu") and expected.itemsize > 2:
        tolerance = 0  # Labels and indices are right or wrong.
    largest = np.abs(theirs[finite]).max(initial=0) or 1
    return _verdict(np.abs(ours[finite] - theirs[finite]).max(initial=0) / largest, tolerance)


def _verdict(error: float, tolerance: float) -> Row:
    return {"agrees": bool(error <= tolerance), "error": float(error), "problem": None}


def _mismatch(problem: str) -> Row:
    return {"agrees": False, "error": None, "problem": problem}


def compare_outputs(
    actual: Mapping[str, Array], expected: Mapping[str, Array], tolerance: float
) -> Row:
    rows = [
        {"name": name} | compare(actual.get(name), expected.get(name), tolerance)
        for name in {**actual, **expected}
    ]
    return {"agrees": all(row["agrees"] for row in rows), "outputs": rows}


class FirstDifference:
    """Two debug callbacks: `record` for the trusted backend, then `check` for the other.

    Tensors are matched by name. One that only a single side computes, as inside a fused kernel,
    is passed over, so the layer that is found is the first whose result can be seen to differ.
    """

    def __init__(self, tolerance: float) -> None:
        self.found: Row | None = None
        self.compared = 0
        self._tolerance = tolerance
        self._expected: defaultdict[str, deque[Array]] = defaultdict(deque)

    def record(self, layer: LayerInfo, outputs: Mapping[str, Value]) -> None:
        for name, array in plain_arrays(outputs).items():
            self._expected[name].append(array)

    def check(self, layer: LayerInfo, outputs: Mapping[str, Value]) -> None:
        for name, actual in plain_arrays(outputs).items():
            if self.found is None and self._expected[name]:
                self.compared += 1
                if difference := self._take_match(actual, self._expected[name]):
                    self.found = {"layer": dataclasses.asdict(layer), "tensor": name} | difference

    def _take_match(self, actual: Array, namesakes: deque[Array]) -> Row | None:
        """Removes the value that agrees, or else gives the verdict of the nearest.

        A name recurs in each turn of a loop, and on both sides of a change of layout.
        """
        verdicts = []
        for index, expected in enumerate(itertools.islice(namesakes, _MAX_NAMESAKES)):
            verdicts.append(compare(actual, expected, self._tolerance))
            if verdicts[-1]["agrees"]:
                del namesakes[index]
                return None
        return min(verdicts, key=lambda verdict: verdict["error"] or math.inf)


async def compare_backends(
    runtime: Runtime,
    model: str,
    inputs: Mapping[str, Array],
    ours: Mapping[str, Any],
    theirs: Mapping[str, Any],
    tolerance: float,
) -> tuple[dict[str, Array], Row]:
    """The outputs under `theirs`, and what the layers showed. Both are keywords of `load`."""
    difference = FirstDifference(tolerance)
    results = []
    for keywords, callback in ((theirs, difference.record), (ours, difference.check)):
        network = await runtime.load(model, debug_callback=callback, **keywords)
        results.append(plain_arrays(await network.infer(inputs)))
        await network.unload()
    layers = {"first_difference": difference.found, "tensors_compared": difference.compared}
    return results[0], layers
