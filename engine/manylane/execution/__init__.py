"""From an optimized graph to runs: segments, plans, arenas and lanes. It knows no tenants."""

from manylane.execution.crew import Crew, Lane
from manylane.execution.program import Program
from manylane.execution.run import Run
from manylane.execution.standalone import keep_aligned, run_once

__all__ = ["Crew", "Lane", "Program", "Run", "keep_aligned", "run_once"]
