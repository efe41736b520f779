"""The instruction set that kernels are compiled for."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass

from manylane.errors import UsageError


@dataclass(frozen=True)
class Target:
    """
    lanes: float32 values in a vector.
    registers: vector registers that a tile may count on.
    byte_dot: integer products take four bytes a lane (VNNI) and not two 16-bit words.
    bfloat_dot: there is a dot product of bfloat16 pairs.
    """

    triple: str
    cpu: str
    features: str
    lanes: int
    registers: int
    byte_dot: bool
    bfloat_dot: bool

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")


def current_target() -> Target:
    """This CPU, at the width that `MANYLANE_VECTOR_BITS` asks for, or else at its widest."""
    return _target(os.environ.get("MANYLANE_VECTOR_BITS", ""))


@functools.cache
def _target(requested: str) -> Target:
    from llvmlite import binding

    if requested not in ("", "128", "256", "512"):
        raise UsageError(f"MANYLANE_VECTOR_BITS is {requested!r}, and can be 128, 256 or 512")
    triple, cpu = binding.get_process_triple(), binding.get_host_cpu_name()
    host = binding.get_host_cpu_features()
    features = host.flatten()
    avx512 = all(host.get(f"avx512{part}") for part in ("f", "bw", "dq", "vl"))
    widest = 512 if avx512 else 256 if host.get("avx2") and host.get("fma") else 128
    bits, is_x86 = int(requested or widest), triple.startswith("x86_64")
    if bits > widest:
        # LLVM splits wide vectors and the dot products have portable forms, so any CPU can check
        # the tiles and the weight layouts of a wider one.
        return Target(triple, cpu, features, bits // 32, 32, bits == 512, bits == 512)
    if bits == 512:
        features += ",-prefer-256-bit"
        dots = bool(host.get("avx512vnni")), bool(host.get("avx512bf16"))
        return Target(triple, cpu, features, 16, 32, *dots)
    if bits == 256:
        return Target(triple, cpu, features, 8, 16, bool(host.get("avxvnni")), False)
    if bits < widest:
        cpu, features = "x86-64-v2", "+sse4.2"
    return Target(triple, cpu, features, 4, 16 if is_x86 else 32, False, False)
