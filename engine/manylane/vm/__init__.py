"""Runs executables: plans their segments and walks them. It knows no tenants and no backends."""

from manylane.vm.crew import Crew, Lane
from manylane.vm.program import Program
from manylane.vm.run import Run
from manylane.vm.standalone import keep_aligned, run_once

__all__ = ["Crew", "Lane", "Program", "Run", "keep_aligned", "run_once"]
