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
    every = dict.fromkeys(kernel for level in levels for kernel in inventory(LEVELS[level]))
    # A compiler's process serves one target.
    kernels = sorted(every, key=lambda kernel: kernel.target)
    entries = {kernel.entry_name: cache.read(kernel.entry_name) or b"" for kernel in kernels}

    def keep(name: str, body: bytes) -> None:
        entries[name] = body
        cache.write(name, body)

    compilers.allow(compile_levels, default_threads())
    try:
        missing = [kernel for kernel in kernels if not entries[kernel.entry_name]]
        jobs = [compilers.submit(each.job(partial(keep, each.entry_name))) for each in missing]
        for job in track(as_completed(jobs), f"Compiling {len(jobs)} kernels", len(jobs)):
            job.result()
    finally:
        compilers.withdraw(compile_levels)
    return entries
