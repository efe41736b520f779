"""The addresses of machine code, by the symbols that an executable knows it by."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Sequence

from manylane.backends.cpu.isa import Target, current_target
from manylane.backends.cpu.toolchain.kernel import Kernel, find_kernel, load_kernels
from manylane.executable.layout import ADVANCE, ALLOCATOR, ASSIST, PLAN, SERVE

ROUTINES = {PLAN: "plan.plan", ADVANCE: "walk.advance", ASSIST: "walk.assist"}
ROUTINES |= {SERVE: "serve.serve"} | {name: f"meter.{name}" for name in ALLOCATOR}
"""The functions of `routines` that the machine running an executable needs, by their symbols."""


def link(symbols: Sequence[str]) -> list[int]:
    """Blocks, and compiles what is not in the cache."""
    target = current_target()
    kernels = [_find(target, symbol) for symbol in symbols]
    load_kernels(kernels)
    return [kernel.address for kernel in kernels]


def routines(symbols: Iterable[str] = ROUTINES) -> dict[str, Kernel]:
    return {symbol: _find(current_target(), symbol) for symbol in symbols}


@functools.cache
def _find(target: Target, symbol: str) -> Kernel:
    name, options = (ROUTINES[symbol], {}) if symbol in ROUTINES else json.loads(symbol)
    return find_kernel(target, name, **options)
