"""The `cpu` backend: Numba kernels with explicit vectors, recorded on a tape."""

from manylane.backends.cpu.backend import SUPPORTED_OPERATORS, CpuBackend
from manylane.backends.cpu.calibration import machine_limits

__all__ = ["SUPPORTED_OPERATORS", "CpuBackend", "machine_limits"]
