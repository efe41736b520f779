"""Kernels as this process sees them: a name, and then an address."""

from __future__ import annotations

import ctypes
import json
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any, TypeAlias

from manylane.backends.cpu.isa import Target
from manylane.backends.cpu.toolchain import cache
from manylane.backends.cpu.toolchain.image import Image
from manylane.backends.native import compilers

Option: TypeAlias = str | int


class Kernel:
    """A function in `kernels` or `routines`, or what a factory there makes from `options`."""

    def __init__(self, target: Target, name: str, options: dict[str, Option]) -> None:
        self.target, self.name, self.options = target, name, options
        self.symbol = json.dumps([name, options], sort_keys=True)
        self.record, self.address = "", 0
        self._module = name.partition(".")[0]

    def prepare(self) -> Future[None] | None:
        """Maps the code if the cache has it. Otherwise it gives the compilation, under way."""
        if not self.address and (entry := cache.read(self.entry_name)):
            self._map(entry)
        return None if self.address else compilers.submit(self.job(self._keep))

    def job(self, finish: Callable[[bytes], None]) -> compilers.Job:
        return compilers.Job(command_for(self.target), self.symbol, finish)

    def load(self) -> None:
        """Blocks until the kernel has an address."""
        while compilation := self.prepare():
            with suppress(CancelledError):  # by the close of a runtime, which this caller outlives
                compilation.result()

    def as_routine(self) -> Callable[..., int]:
        """Loads a `@routine` of three words, to be called from Python. Calls release the GIL."""
        self.load()
        return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 3)(self.address)

    @property
    def entry_name(self) -> str:
        level = cache.level_for(self.target, self._module)
        return cache.entry_name(self._module, f"{self.symbol}{level}")

    def _keep(self, entry: bytes) -> None:
        cache.check_unchanged(self._module)
        cache.write(self.entry_name, entry)
        self._map(entry)

    def _map(self, entry: bytes) -> None:
        image = Image.from_bytes(entry)
        self.record, self.address = image.record, image.map()

    def __repr__(self) -> str:
        options = ", ".join(f"{key}={value}" for key, value in self.options.items())
        return f"{self.name}({options})" if options else self.name


_kernels: dict[tuple[Any, ...], Kernel] = {}


def find_kernel(target: Target, name: str, **options: Option) -> Kernel:
    """The process's one `Kernel` of this description. `name` is "module.function"."""
    key = (target, name, *sorted(options.items()))
    return _kernels.get(key) or _kernels.setdefault(key, Kernel(target, name, options))


def load_kernels(kernels: Iterable[Kernel]) -> None:
    """All that are missing are asked for before any is waited for, so that they share the cores."""
    for kernel in [each for each in dict.fromkeys(kernels) if each.prepare()]:
        kernel.load()


def command_for(target: Target) -> compilers.Command:
    environment = {
        "MANYLANE_TARGET": json.dumps(target),
        "NUMBA_OPT": "0",  # the compiler optimizes once, after everything is inlined
        "OPENBLAS_NUM_THREADS": "1",
    }
    return compilers.Command(f"{__package__}.codegen", tuple(environment.items()))
