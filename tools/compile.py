"""Compiles every kernel of some levels into the kernel cache, on a CPU of any kind."""

from collections.abc import Iterable
from concurrent.futures import as_completed
from functools import partial

from rich.progress import track

from manylane.backends.cpu.isa import LEVELS
from manylane.backends.cpu.ops.inventory import inventory
from manylane.backends.cpu.toolchain import cache
from manylane.backends.native import compilers
from manylane.runtime.cpu_quota import default_threads


def compile_levels(levels: Iterable[str]) -> dict[str, bytes]:
    """Gives their entries, by name."""
    kernels = {each.entry_name: each for level in levels for each in inventory(LEVELS[level])}
    entries = {name: cache.read(name) or b"" for name in kernels}

    def keep(name: str, body: bytes) -> None:
        entries[name] = body
        cache.write(name, body)

    compilers.allow(compile_levels, default_threads())
    try:
        missing = [kernel for name, kernel in kernels.items() if not entries[name]]
        missing.sort(key=lambda kernel: kernel.target)  # A compiler's process serves one target.
        jobs = [compilers.submit(each.job(partial(keep, each.entry_name))) for each in missing]
        for job in track(as_completed(jobs), f"Compiling {len(jobs)} kernels", len(jobs)):
            job.result()
    finally:
        compilers.withdraw(compile_levels)
    return entries
