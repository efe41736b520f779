"""Rewrites a graph for running: named passes, then each layer's backend and its substitutions."""

from manylane.optimizer.assignment import Fallback
from manylane.optimizer.driver import optimize, run_passes

__all__ = ["Fallback", "optimize", "run_passes"]
