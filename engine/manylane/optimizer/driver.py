"""The order of the passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from manylane.backends.interface import Backend
from manylane.errors import ModelError, UnsupportedError, UsageError
from manylane.faults import locating
from manylane.graph import Graph, Layer
from manylane.optimizer.activations import recognise_activations
from manylane.optimizer.affine import fold_scales_and_shifts
from manylane.optimizer.assignment import Fallback, assign, supports
from manylane.optimizer.cleanup import clean_up
from manylane.optimizer.folding import fold
from manylane.optimizer.inputs import InputShapes, apply_input_shapes
from manylane.optimizer.jumps import has_jumps, mark_exact
from manylane.optimizer.layout import move_channels_last
from manylane.optimizer.lowering import lower
from manylane.optimizer.normalizations import recognise_normalizations
from manylane.optimizer.one_hot import gather_one_hot_rows
from manylane.optimizer.padding import fold_padding
from manylane.optimizer.positions import keep_gathered_positions, keep_last_position
from manylane.optimizer.precision import widen_half_precision
from manylane.optimizer.rows import prove_rows_independent
from manylane.optimizer.shuffles import recognise_channel_shuffles
from manylane.optimizer.splits import divide_products
from manylane.optimizer.state import WantedState, choose_pairs, make_slots
from manylane.optimizer.strings import intern_strings

_PASSES: tuple[Callable[[Graph], bool], ...] = (
    widen_half_precision,
    clean_up,
    lower,
    recognise_normalizations,
    recognise_activations,
    recognise_channel_shuffles,
    divide_products,
    fold_padding,
    move_channels_last,
    # Padding that a model does channels-last has only now come next to its convolution.
    fold_padding,
    fold_scales_and_shifts,
    gather_one_hot_rows,
    keep_gathered_positions,
    clean_up,
)
_APPROXIMATE = (
    widen_half_precision,
    lower,
    recognise_normalizations,
    recognise_activations,
    fold_scales_and_shifts,
)
"""These change how results are rounded, and must know where they may not."""


def optimize(
    graph: Graph,
    backends: Sequence[Backend],
    *,
    input_shapes: InputShapes | None = None,
    state: WantedState | None = None,
    last_position: bool = False,
    batched: bool = False,
) -> list[Fallback]:
    """Rewrites `graph` in place, subgraphs included, and gives each layer a backend.

    With `batched`, it tries to show that the graph's rows are independent.
    """
    with locating("optimizing the model"):
        if state:
            choose_pairs(graph, state)
        run_passes(graph, input_shapes, backends)
        if last_position:
            keep_last_position(graph)
        if state:
            with graph.profiler.phase("state"):
                make_slots(graph)
        elif batched:
            with graph.profiler.phase("prove_rows_independent"), suppress(UnsupportedError):
                prove_rows_independent(graph)
                graph.has_independent_rows = True
        with graph.profiler.phase("intern_strings"):
            intern_strings(graph)
        with graph.profiler.phase("assign_backends"):
            return assign(graph, backends, _optimized_expansion)


def run_passes(
    graph: Graph, input_shapes: InputShapes | None = None, backends: Sequence[Backend] = ()
) -> None:
    """The part of `optimize` in which backends have no say but which composites stay whole."""
    with graph.profiler.phase("fold"):
        _fold_for(graph, input_shapes, backends)
    graphs, jumps, is_marked = list(graph.walk()), has_jumps(graph), False
    with np.errstate(all="ignore"):
        for each_pass in _PASSES:
            with graph.profiler.phase(each_pass.__name__):
                if jumps and not is_marked and each_pass in _APPROXIMATE:
                    mark_exact(graph)
                    is_marked = True
                for each in graphs:
                    is_marked &= not each_pass(each)
        if jumps and not is_marked:
            mark_exact(graph)


def _optimized_expansion(composite: Layer) -> list[Layer]:
    """For one that stayed whole for a backend which then did not keep it."""
    inputs = [tensor for tensor in dict.fromkeys(composite.operands) if tensor.value is None]
    graph = Graph(inputs, list(composite.outputs), list(composite.expansion))
    run_passes(graph)
    originals = dict(zip(graph.outputs, composite.outputs, strict=True))
    for layer in graph.layers:
        layer.substitute(originals)
        layer.outputs = [originals.get(tensor, tensor) for tensor in layer.outputs]
    return graph.layers


def _fold_for(graph: Graph, input_shapes: InputShapes | None, backends: Sequence[Backend]) -> None:
    if input_shapes is not None:
        apply_input_shapes(graph, input_shapes)
    try:
        fold(graph, lambda layer: any(supports(backend, layer) for backend in backends))
    except ModelError as error:
        if not input_shapes:
            raise
        raise UsageError(f"input_shapes does not fit the model: {error}") from error
