"""The machine's limits, against which profiles show each layer."""

from __future__ import annotations

import functools
import time

import numpy as np

from manylane.backends.cpu.isa import current_target
from manylane.backends.cpu.toolchain.kernel import find_kernel

_BEYOND_CACHES = 96 << 20


@functools.cache
def machine_limits() -> tuple[float, float]:
    """One core's float32 GFLOP/s and its GB/s from memory, measured once. Blocks for a moment."""
    memory = np.ones(_BEYOND_CACHES // 4, np.float32)

    def best_rate(name: str, amount: int, tries: int) -> float:
        routine = find_kernel(current_target(), f"calibration.{name}").as_routine()
        rates = []
        for _ in range(tries):
            start = time.thread_time_ns()
            done = routine(memory.ctypes.data, amount, 0)
            rates.append(done / max(time.thread_time_ns() - start, 1))
        return max(rates)

    return best_rate("multiply", 200_000, 10), best_rate("read", _BEYOND_CACHES, 2)
