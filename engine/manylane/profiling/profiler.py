"""The profiler of one load."""

from __future__ import annotations

import itertools
import time

from manylane.errors import UsageError
from manylane.profiling.records import RunRecord
from manylane.profiling.summary import LayerSummary, LayerTotals


class Profiler:
    """Times a network's load and, while it is enabled, its runs. Any thread may use it.

    Its memory does not grow with the number of runs.
    """

    def __init__(self) -> None:
        self.enabled = False
        self.phases: dict[str, float] = {}
        self.logs_layers = True
        self._every = 1
        self._threshold_ns = 0.0
        self._requests = itertools.count()
        self._totals: LayerTotals | None = None

    def enable(self, *, every: int = 1, slower_than: float = 0, layers: bool = True) -> None:
        """Profiles one request in `every`, from the next one on.

        Of those, it keeps the ones that took at least `slower_than` seconds, waiting included.
        With `layers=False`, events leave the list of layers out.
        """
        if not isinstance(every, int) or every < 1:
            raise UsageError(f"every must be a whole number, 1 or more, not {every!r}")
        if not isinstance(slower_than, int | float) or not slower_than >= 0:
            raise UsageError(f"slower_than must be 0 or more seconds, not {slower_than!r}")
        self._every = every
        self._threshold_ns = slower_than * 1e9
        self._requests = itertools.count()
        self.logs_layers = layers
        self.enabled = True

    def disable(self) -> None:
        """Stops profiling new requests. The summary stays."""
        self.enabled = False

    def summary(self) -> tuple[LayerSummary, ...]:
        """Each layer's figures over the successful runs that were kept, in running order."""
        return totals.summarize() if (totals := self._totals) else ()

    def reset(self) -> None:
        """Forgets the runs so far."""
        self._totals = None

    def phase(self, name: str) -> _Phase:
        """Times one stage of a load, in microseconds. Repeats of a name add up."""
        return _Phase(self.phases, name)

    def samples_next(self) -> bool:
        """Whether to time the request that is being submitted. The runtime asks once for each."""
        return self.enabled and next(self._requests) % self._every == 0

    def record(self, run: RunRecord) -> bool:
        """Takes a sampled request that has ended, and says whether it is to be logged.

        One thread at a time may call this.
        """
        if run.total_ns < self._threshold_ns:
            return False
        if run.status == "ok" and run.layer_ns is not None:
            totals = self._totals
            # Another list of layers means that the network has been replaced.
            if totals is None or totals.layers is not run.layers:
                totals = self._totals = LayerTotals(run.layers)
            totals.add(run.layer_ns, run.layer_costs)
        return True


class _Phase:
    def __init__(self, phases: dict[str, float], name: str) -> None:
        self._phases, self._name = phases, name

    def __enter__(self) -> None:
        self._start = time.perf_counter_ns()

    def __exit__(self, *_: object) -> None:
        elapsed = (time.perf_counter_ns() - self._start) / 1e3
        self._phases[self._name] = self._phases.get(self._name, 0) + elapsed
