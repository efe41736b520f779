"""Makes state of some of a graph's inputs and outputs."""

from manylane.optimizer.state.pairs import WantedState, choose_pairs
from manylane.optimizer.state.slots import make_slots

__all__ = ["WantedState", "choose_pairs", "make_slots"]
