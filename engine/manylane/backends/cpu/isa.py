"""The levels of instruction set that kernels are compiled for. All CPUs of a level share them."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from manylane.errors import UsageError
from manylane.executable.layout import KEPT_BYTES

USUAL_CACHE_BYTES = 1 << 20


class Target(NamedTuple):
    """
    cpu, features: what LLVM may use, in its words.
    lanes: float32 values in a vector.
    registers: vector registers that a tile may count on.
    byte_dot: integer products take four bytes a lane, and not two 16-bit words.
    bfloat_dot: there is a dot product of bfloat16 pairs.
    """

    machine: str
    cpu: str
    features: str
    lanes: int
    registers: int
    byte_dot: bool = False
    bfloat_dot: bool = False

    def has(self, feature: str) -> bool:
        return feature in self.features.split()

    @property
    def is_x86(self) -> bool:
        return self.machine == "x86_64"

    @property
    def is_neon(self) -> bool:
        """Arm at its own width, where one lane of a register can multiply a whole vector."""
        return not self.is_x86 and self.lanes == 4

    def basic(self) -> Target:
        """The lowest level with these vectors. Those above it add dot products and atomics."""
        for level in LEVELS.values():
            vectors = level.machine, level.lanes, level.registers
            is_below = all(map(self.has, level.features.split()))
            if is_below and vectors == (self.machine, self.lanes, self.registers):
                return level
        return self


_AVX2 = "sse4.2 avx2 fma bmi2"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512cd avx512dq avx512vl"
LEVELS = {
    "sse4": Target("x86_64", "x86-64-v2", "sse4.2", 4, 16),
    "avx2": Target("x86_64", "x86-64-v3", _AVX2, 8, 16),
    "avx2_vnni": Target("x86_64", "x86-64-v3", f"{_AVX2} avxvnni", 8, 16, True),
    "avx512": Target("x86_64", "x86-64-v4", _AVX512, 16, 32),
    "avx512_vnni": Target("x86_64", "x86-64-v4", f"{_AVX512} avx512vnni", 16, 32, True),
    "avx512_bf16": Target(
        "x86_64", "x86-64-v4", f"{_AVX512} avx512vnni avx512bf16", 16, 32, True, True
    ),
    "neon": Target("aarch64", "generic", "", 4, 32, True),
    "neon_dot": Target("aarch64", "generic", "lse dotprod", 4, 32, True),
    "neon_i8mm": Target("aarch64", "generic", "lse dotprod i8mm bf16", 4, 32, True, True),
}
"""A CPU gets the last of its machine's levels of which it has all the features."""
_HWCAP, _HWCAP2 = 16, 26
_ARM_BITS = {"lse": (_HWCAP, 8), "dotprod": (_HWCAP, 20)}
_ARM_BITS |= {"i8mm": (_HWCAP2, 13), "bf16": (_HWCAP2, 14)}
"""Where Linux's auxiliary vector says that every core has a feature."""


def current_target() -> Target:
    """This CPU's level, at the width that `MANYLANE_VECTOR_BITS` asks for, or at its widest."""
    return _target(os.environ.get("MANYLANE_VECTOR_BITS", ""))


@functools.cache
def _target(requested: str) -> Target:
    if requested not in ("", "128", "256", "512"):
        raise UsageError(f"MANYLANE_VECTOR_BITS is {requested!r}, and can be 128, 256 or 512")
    machine = os.uname().machine.replace("arm64", "aarch64")
    flags = _host_flags(machine)
    levels = [
        level
        for level in LEVELS.values()
        if level.machine == machine and set(_plain(level.features).split()) <= flags
    ]
    if not levels:
        raise UsageError(f"the cpu backend needs x86-64 with SSE 4.2 or 64-bit Arm, not {machine}")
    lanes = int(requested or 0) // 32 or levels[-1].lanes
    if native := [level for level in levels if level.lanes == lanes]:
        return native[-1]
    # LLVM splits wide vectors and the dot products have portable forms, so any CPU can check the
    # tiles and the weight layouts of a wider one.
    dots = lanes == 16
    return levels[-1]._replace(lanes=lanes, registers=32, byte_dot=dots, bfloat_dot=dots)


@functools.cache
def cache_bytes() -> int:
    """One core's second-level cache, as Linux reports it, up to what a lane can keep."""
    try:
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
    except OSError:
        return USUAL_CACHE_BYTES
    return min(int(size.strip("K\n")) << 10, KEPT_BYTES)


def _host_flags(machine: str) -> set[str]:
    if sys.platform == "linux" and machine == "aarch64":
        read = ctypes.CDLL(None).getauxval
        read.argtypes, read.restype = [ctypes.c_ulong], ctypes.c_ulong
        return {name for name, (word, bit) in _ARM_BITS.items() if read(word) >> bit & 1}
    if sys.platform == "linux":
        with Path("/proc/cpuinfo").open() as lines:
            flags = next((each for each in lines if each.startswith("flags")), "")
    else:
        from llvmlite import binding  # which takes longer than all the rest of a warm start

        flags = " ".join(name for name, has in binding.get_host_cpu_features().items() if has)
    return set(_plain(flags).split())


def _plain(features: str) -> str:
    """Linux writes sse4_2 and avx_vnni, where LLVM writes sse4.2 and avxvnni."""
    return re.sub("[._]", "", features)
