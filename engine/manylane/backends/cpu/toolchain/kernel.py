"""Kernels as this process sees them: a name, then an address and a list of parameters."""

from __future__ import annotations

import ctypes
import json
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any

from manylane.backends.cpu.isa import Target
from manylane.backends.cpu.toolchain import cache
from manylane.backends.cpu.toolchain.child import Compiler
from manylane.backends.cpu.toolchain.image import Image


class Kernel:
    """A function in `kernels` or `routines`, or what a factory there makes from `options`."""

    def __init__(self, target: Target, name: str, options: dict[str, Any]) -> None:
        self.target, self.name, self.options = target, name, options
        self.address = 0
        self.symbol = json.dumps([name, options], sort_keys=True)
        self.parameters: dict[str, str] = {}
        self._engine: Any = None  # owns the machine code

    def load(self) -> None:
        """Brings the code in from the cache, or through the compiler. Blocks."""
        if self.address:
            return
        module = self.name.partition(".")[0]
        name = cache.entry_name(module, f"{self.symbol}{self.target}")
        entry = cache.read(name)
        if entry is None:
            entry = _compilers.setdefault(self.target, Compiler(self.target)).compile(self.symbol)
            cache.check_unchanged(module)
            cache.write(name, entry)
        with _linking:
            if not self.address:
                self._link(entry)

    def as_routine(self) -> Callable[[int, int, int], int]:
        """Loads a `@routine`, to be called from Python. Calls release the GIL."""
        self.load()
        return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 3)(self.address)

    def _link(self, entry: bytes) -> None:
        image = Image.from_bytes(entry)
        self.parameters = image.parameters
        self._engine, self.address = image.map()

    def __repr__(self) -> str:
        options = ", ".join(f"{key}={value}" for key, value in self.options.items())
        return f"{self.name}({options})" if options else self.name


_kernels: dict[tuple[Any, ...], Kernel] = {}
_compilers: dict[Target, Compiler] = {}
_linking = threading.Lock()
# A fork waits for any linking to end, or the child would inherit LLVM's state half changed.
os.register_at_fork(
    before=_linking.acquire, after_in_parent=_linking.release, after_in_child=_linking.release
)
os.register_at_fork(after_in_child=_compilers.clear)


def find_kernel(target: Target, name: str, **options: Any) -> Kernel:
    """The process's one `Kernel` of this description. `name` is "module.function"."""
    key = (target, name, *sorted(options.items()))
    return _kernels.get(key) or _kernels.setdefault(key, Kernel(target, name, options))


def load_kernels(kernels: Iterable[Kernel]) -> None:
    for kernel in kernels:
        kernel.load()
