"""Which networks and layers changed from one log to another, beyond their noise.

Only runs of one network and tenant, with equal shapes and company, are compared. Each time is taken
as a share of the earlier median for its kind of run, so that all kinds add to one sample. Something
has changed if its median moved by more than the tolerance, and the middle four fifths of its two
samples do not overlap.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from manylane.profiling.report.reader import Layer, LogEvent, Request
from manylane.profiling.report.totals import Row

TOLERANCE = 0.15
BRIEF_TOLERANCE, BRIEF_SECONDS = 0.9, 10
"""A shared core's speed can nearly halve for seconds, which a shorter log cannot show."""
FEWEST_RUNS = 5
_MOST_RUNS, _MOST_TIMES = 512, 10_000_000
_LEAST_SHARE, _LEAST_US = 0.02, 5
"""Of a run, by which a layer must change."""

_Times: TypeAlias = NDArray[np.float32]
_LayerKey: TypeAlias = tuple[str, str, int]


class _Runs:
    """An even sample of one kind of run. A row has the whole time, and then each layer's."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers, self.rows = layers, list[_Times]()
        self._seen, self._every = 0, 1

    def add(self, request: Request) -> int:
        """Gives how many more times it holds."""
        before = len(self.rows)
        if self._seen % self._every == 0:
            times = request.figures[:, 0] if self.layers else ()
            self.rows.append(np.array([request.run_us, *times], np.float32))
        self._seen += 1
        if len(self.rows) == _MOST_RUNS:
            self.rows, self._every = self.rows[::2], 2 * self._every
        return (len(self.rows) - before) * (len(self.layers) + 32)

    def columns(self) -> dict[_LayerKey | None, _Times]:
        """Layers are known by their names, since one that is added moves the others' ids."""
        counts, keys = Counter[tuple[str, str]](), list[_LayerKey | None]([None])
        for _, name, op, _ in self.layers:
            counts[name, op] += 1
            keys.append((name, op, counts[name, op]))
        return dict(zip(keys, np.array(self.rows).T, strict=True))


class Samples:
    """Of one log, in bounded memory."""

    def __init__(self) -> None:
        self.networks: dict[tuple[str, str], dict[Any, _Runs]] = {}
        self.spans: dict[tuple[str, str], tuple[float, float]] = {}
        self._held = 0

    def add(self, event: LogEvent) -> None:
        request, network = event.request, (event.network, event.tenant)
        if request is None or request.status != "ok" or self._held > _MOST_TIMES:
            return
        kinds = self.networks.setdefault(network, {})
        kind = request.input_shapes, request.batch, request.convoy
        if kind not in kinds or kinds[kind].layers != request.layers:  # The last version counts.
            self._held -= len(kinds[kind].rows) * len(kinds[kind].layers) if kind in kinds else 0
            kinds[kind] = _Runs(request.layers)
        self._held += kinds[kind].add(request)
        first, last = self.spans.get(network, (request.submitted_us, 0))
        self.spans[network] = min(first, request.submitted_us), max(last, request.submitted_us)


def compare(before: Samples, after: Samples, tolerance: float | None) -> Row:
    """As JSON types, with the worst first."""
    networks, left_out = list[Row](), []
    for key in before.networks | after.networks:
        earlier, later = before.networks.get(key, {}), after.networks.get(key, {})
        pairs = [
            (earlier[kind].columns(), later[kind].columns())
            for kind in earlier.keys() & later.keys()
            if min(len(earlier[kind].rows), len(later[kind].rows)) >= FEWEST_RUNS
        ]
        about = {"network": key[0], "tenant": key[1]}
        if not pairs:
            left_out.append(about)
            continue
        seconds = min(last - first for first, last in (before.spans[key], after.spans[key])) / 1e6
        is_brief = tolerance is None and seconds < BRIEF_SECONDS
        least = BRIEF_TOLERANCE if is_brief else TOLERANCE if tolerance is None else tolerance
        networks.append(about | {"is_brief": is_brief} | _network(pairs, least))
    networks.sort(key=lambda row: (not row["is_regression"], not row["layers"], -row["ratio"]))
    return {"networks": networks, "not_compared": left_out}


def _network(pairs: Sequence[Sequence[dict[_LayerKey | None, _Times]]], tolerance: float) -> Row:
    samples: defaultdict[_LayerKey | None, list[Any]] = defaultdict(list)
    for earlier, later in pairs:
        # Without layers on both sides, as with profiling="summary", none has come or gone.
        for key in earlier | later if min(len(earlier), len(later)) > 1 else [None]:
            samples[key].append((earlier.get(key), later.get(key)))
    whole = _change(samples.pop(None), tolerance)
    least_us = max(_LEAST_SHARE * whole["before_us"], _LEAST_US)
    rows = [
        {"name": key[0], "op": key[1]} | _change(x, tolerance) for key, x in samples.items() if key
    ]
    layers = [row for row in rows if row["change"] != "same" and abs(_growth(row)) >= least_us]
    layers.sort(key=lambda row: -abs(_growth(row)))
    # Work that has only moved from one layer to another is no regression.
    has_grown = any(x["change"] == "slower" for x in layers) and sum(map(_growth, layers)) > 0
    return whole | {"layers": layers, "is_regression": whole["change"] == "slower" or has_grown}


def _change(kinds: Sequence[Sequence[_Times | None]], tolerance: float) -> Row:
    """Of the times before and after in each kind of run."""
    both = [(a, b) for a, b in kinds if a is not None and b is not None]
    if not both:
        before_us, after_us = (None if x is None else float(np.median(x)) for x in kinds[0])
        change = "added" if before_us is None else "removed"
        return {"before_us": before_us, "after_us": after_us, "ratio": None, "change": change}
    usual = [max(float(np.median(earlier)), 0.01) for earlier, _ in both]
    (low, _, high), (new_low, ratio, new_high) = (
        np.percentile(np.concatenate([*map(np.divide, side, usual)]), [10, 50, 90]).tolist()
        for side in zip(*both, strict=True)
    )
    is_slower = ratio > 1 + tolerance and new_low > high
    is_faster = ratio * (1 + tolerance) < 1 and new_high < low
    before_us = float(np.average(usual, weights=[len(earlier) for earlier, _ in both]))
    change = "slower" if is_slower else "faster" if is_faster else "same"
    return {"before_us": before_us, "after_us": before_us * ratio, "ratio": ratio, "change": change}


def _growth(row: Row) -> float:
    return (row["after_us"] or 0) - (row["before_us"] or 0)
