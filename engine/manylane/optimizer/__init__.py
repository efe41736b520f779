"""Rewrites a graph for running: named passes, then each layer's backend and its substitutions."""

from manylane.optimizer.assignment import Fallback
from manylane.optimizer.driver import optimize, run_passes
from manylane.optimizer.rows import prove_rows_independent

__all__ = ["Fallback", "optimize", "prove_rows_independent", "run_passes"]
