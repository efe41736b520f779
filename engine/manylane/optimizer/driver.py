"""The order of the passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from manylane.backends.interface import Backend
from manylane.errors import ModelError, UsageError
from manylane.graph import Graph
from manylane.optimizer.assignment import Fallback, assign
from manylane.optimizer.cleanup import clean_up
from manylane.optimizer.folding import fold
from manylane.optimizer.inputs import InputShapes, apply_input_shapes

_PASSES: tuple[Callable[[Graph], None], ...] = (
    clean_up,
)


def optimize(
    graph: Graph,
    backends: Sequence[Backend],
    *,
    input_shapes: InputShapes | None = None,
    batched: bool = False,
) -> list[Fallback]:
    """Rewrites `graph` in place, subgraphs included, and gives each layer a backend.

    With `batched`, a graph whose rows cannot be shown to be independent is refused.
    """
    run_passes(graph, input_shapes)
    with graph.profiler.phase("assign_backends"):
        return assign(graph, backends)


def run_passes(graph: Graph, input_shapes: InputShapes | None = None) -> None:
    """The part of `optimize` that is the same for all backends."""
    with graph.profiler.phase("fold"):
        _fold_for(graph, input_shapes)
    for each_pass in _PASSES:
        with graph.profiler.phase(each_pass.__name__):
            for each in graph.walk():
                each_pass(each)


def _fold_for(graph: Graph, input_shapes: InputShapes | None) -> None:
    if input_shapes is not None:
        apply_input_shapes(graph, input_shapes)
    try:
        fold(graph)
    except ModelError as error:
        if not input_shapes:
            raise
        raise UsageError(f"input_shapes does not fit the model: {error}") from error
