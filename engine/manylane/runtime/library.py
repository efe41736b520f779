"""Turns sources into programs, and shares a program between loads that would build the same one."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from manylane.faults import foreign
from manylane.profiling.profiler import Profiler
from manylane.runtime.options import Properties
from manylane.runtime.pages import trim_heap
from manylane.runtime.ports import Ports
from manylane.runtime.weights import Weights, WeightStore

if TYPE_CHECKING:
    from manylane.formats import Fetched
    from manylane.optimizer import Fallback
    from manylane.vm import Program


@dataclass(frozen=True, eq=False, slots=True)
class Model:
    """What a load builds. It never changes, so any number of networks may run it."""

    program: Program
    ports: Ports
    graph_name: str
    fallbacks: Sequence[Fallback]
    is_native: bool
    """Whether kernels do all the work. Only they can pause at any moment."""
    key: Hashable
    """Equal for loads that can share it, or None."""


class Library:
    """Its methods are slow, and are called on the runtime's own threads."""

    def __init__(self, store: WeightStore) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._shared: dict[Hashable, dict[Weights, Model]] = {}

    def open(self, source: Any, properties: Properties) -> tuple[Model, Weights, Profiler]:
        """Whoever calls this must later `close` the model and the weights."""
        from manylane.formats import fetch

        fetched = fetch(source)
        key = _sharing_key(fetched, properties)
        with self._lock:
            if loads := self._shared.get(key):
                original, model = next(reversed(loads.items()))
                weights = self._store.share(original)
                loads[weights] = model
                return model, weights, _switch(Profiler(), properties)
        weights = Weights()
        try:
            model, profiler = self._build(fetched, properties, weights, key)
        except BaseException:
            self._store.release(weights)
            raise
        if model.key is not None:
            with self._lock:
                self._shared.setdefault(key, {})[weights] = model
        del fetched
        trim_heap(weights.nbytes)
        return model, weights, profiler

    def close(self, model: Model, weights: Weights) -> None:
        with self._lock:
            loads = self._shared.get(model.key, {})
            if loads.pop(weights, None) and not loads:
                del self._shared[model.key]
        self._store.release(weights)

    def _build(
        self, source: Fetched, properties: Properties, weights: Weights, key: Hashable
    ) -> tuple[Model, Profiler]:
        # Imported here, on a thread of the runtime's, since they take most of a second.
        from manylane.assembly import assemble
        from manylane.backends.registry import create_backends
        from manylane.formats import read_model
        from manylane.operators.custom import is_custom
        from manylane.optimizer import optimize
        from manylane.vm import Program

        backends = create_backends(properties.backends, properties.precision)
        graph = read_model(source, signature=properties.signature)
        if any(is_custom(layer.op) for each in graph.walk() for layer in each.layers):
            key = None  # The application may redefine its operator before the next load.
        profiler = _switch(graph.profiler, properties)
        fallbacks = optimize(
            graph, backends, input_shapes=properties.input_shapes, batched=properties.max_batch > 1
        )
        keep = partial(self._store.keep, weights)
        callback = properties.debug_callback
        assembly = assemble(graph, backends, keep, layer_by_layer=callback is not None)
        program = Program(*assembly, None if callback is None else foreign()(callback))
        ports = Ports(program.inputs, program.outputs, graph.aliases)
        is_native = callback is None and assembly.executable.is_native
        return Model(program, ports, graph.name, fallbacks, is_native, key), profiler


def _switch(profiler: Profiler, properties: Properties) -> Profiler:
    if properties.profiling:
        profiler.enable(layers=properties.profiling != "summary")
    return profiler


def _sharing_key(source: Fetched, properties: Properties) -> Hashable:
    """None where the work must really be done: to time it, or since others' code takes part."""
    built_in = all(backend in ("cpu", "reference") for backend in properties.backends)
    if properties.profiling or properties.debug_callback is not None or not built_in:
        return None
    if source.digest is None:
        return None
    return (
        source.digest,
        properties.backends,
        properties.precision,
        repr(properties.input_shapes),
        properties.signature,
        properties.max_batch > 1,
    )
