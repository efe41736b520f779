"""What the workloads of all families have in common."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import numpy as np

from manylane.backends.cpu.isa import USUAL_CACHE_BYTES, Target
from manylane.backends.cpu.ops.inventory import listed_kernel
from manylane.backends.cpu.toolchain.kernel import Kernel, Option
from manylane.backends.native.workload import Fusion, NativeWorkload
from manylane.graph import Layer, Links

FLOAT = np.dtype(np.float32)


@dataclass(frozen=True)
class Settings:
    """What a load compiles for. `bfloat16` is set only where it is asked for and the CPU has it.

    `cache_bytes` is one core's second-level cache. With `by_rows`, no item spans rows of an image.
    """

    target: Target
    bfloat16: bool = False
    cache_bytes: int = USUAL_CACHE_BYTES
    by_rows: bool = False


class CpuWorkload(NativeWorkload):
    ops: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def accepts(cls, layer: Layer) -> bool:
        """Decided from types, attributes and constants: even ranks may still be open."""
        return all(tensor.dtype == FLOAT for tensor in (*layer.operands, *layer.outputs))

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer)
        self.target, self.by_rows = settings.target, settings.by_rows

    def use(self, name: str, **options: Option) -> Kernel:
        """One that is not in the cache starts to compile now, while the load goes on."""
        self.kernels.append(kernel := listed_kernel(self.target, name, **options))
        kernel.prepare()
        return kernel


Matcher: TypeAlias = Callable[[Layer, Links], Fusion | None]
"""Looks for a fusion around a layer. The links know only the layers that are still free."""
