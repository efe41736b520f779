"""What a request gives back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from manylane.graph import Value


@dataclass(frozen=True, slots=True)
class Timing:
    """A request's times, in microseconds."""

    queue_us: float
    """Waiting to start."""
    run_us: float
    """Running, without planning for a new shape and without time spent preempted."""
    cpu_us: float
    """CPU time on all threads: what its tenant was charged."""


class Outputs(Mapping[str, Value]):
    """A run's values by name, in the model's order, or by position. The caller owns them."""

    __slots__ = ("_positions", "_times_ns", "_values")

    def __init__(
        self, positions: Mapping[str, int], values: list[Value], times_ns: tuple[int, int, int]
    ) -> None:
        self._positions = positions
        self._values = values
        self._times_ns = times_ns

    @property
    def timing(self) -> Timing:
        return Timing(*(time_ns / 1e3 for time_ns in self._times_ns))

    def __getitem__(self, key: str | int) -> Value:
        if isinstance(key, str):
            return self._values[self._positions[key]]
        return self._values[key]

    def __contains__(self, key: object) -> bool:
        return key in self._positions

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)

    def __repr__(self) -> str:
        return f"Outputs({', '.join(f'{name!r}: {_describe(self[name])}' for name in self)})"


def _describe(value: Value) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    return type(value).__name__
