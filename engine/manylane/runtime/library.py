"""Turns sources into programs: one that is loaded already, one from the cache, or a new one."""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from manylane.errors import ModelError
from manylane.executable import Segment
from manylane.executable.tables import table_bytes
from manylane.faults import foreign
from manylane.graph import Graph
from manylane.profiling.profiler import Profiler
from manylane.runtime.network_cache import Entry, NetworkCache
from manylane.runtime.options import Properties
from manylane.runtime.ports import Ports
from manylane.runtime.weights import Weights, WeightStore
from manylane.sources import Fetched, Located, digest, fetch, locate
from manylane.templates import Templates
from manylane.vm import Program

if TYPE_CHECKING:
    from manylane.assembly import Assembly


@dataclass(frozen=True, eq=False, slots=True)
class Model:
    """What a load builds. It never changes, so any number of networks may run it."""

    program: Program
    ports: Ports
    fallbacks: list[dict[str, Any]]
    is_native: bool
    """Whether kernels do all the work. Only they can pause at any moment."""
    key: str | None
    """Equal for loads that can share it. It is also its name in the cache."""
    table_bytes: int


Opened: TypeAlias = tuple[Model, Weights]


@dataclass(frozen=True)
class Twin:
    """A source that is the very model of another load, which must outlast the loading."""

    model: Model
    weights: Weights


class Library:
    """Its methods are slow, and are called on the runtime's own threads."""

    def __init__(self, store: WeightStore, cache_folder: Path | None) -> None:
        self._store = store
        self._cache = None if cache_folder is None else NetworkCache(cache_folder)
        self._templates = Templates()
        self._lock = threading.RLock()
        self._shared: dict[str | None, dict[Weights, Model]] = {}

    def open(self, source: Any, properties: Properties) -> tuple[Model, Weights, Profiler]:
        """Whoever calls this must later `close` the model and the weights."""
        profiler = Profiler()
        if properties.profiling:
            profiler.enable(layers=properties.profiling != "summary")
        if isinstance(source, Twin):
            return *self._offer(source.model, self._store.share(source.weights)), profiler
        located = locate(source)
        if self._cache and _is_repeatable(located, properties):
            with profiler.phase("network_cache"):
                if opened := self._recall(self._cache, located, properties):
                    return *opened, profiler
        return *self._open_anew(located, properties, profiler), profiler

    def close(self, model: Model, weights: Weights) -> None:
        with self._lock:
            loads = self._shared.get(model.key, {})
            if loads.pop(weights, None) and not loads:
                del self._shared[model.key]
        self._store.release(weights)

    def _recall(self, cache: NetworkCache, model: Located, properties: Properties) -> Opened | None:
        """The model's files are only hashed, and are never in memory whole."""
        assert not isinstance(model.content, Graph)
        with ThreadPoolExecutor(1, "manylane hashing") as beside:
            hashing = beside.submit(digest, model.content)
            engine = cache.engine
        key = _key(hashing.result(), properties, engine)
        if opened := self._share(key):
            return opened
        entry = cache.read(key)
        if entry and isinstance(entry.value, list):
            if model.beside is None:
                return None
            try:
                key = _with_files(key, {name: digest(model.beside(name)) for name in entry.value})
            except ModelError:  # The importer says best what is missing.
                return None
            if opened := self._share(key):
                return opened
            entry = cache.read(key)
        return entry and self._map(key, entry)

    def _open_anew(self, located: Located, properties: Properties, profiler: Profiler) -> Opened:
        # Keys are made again, of the very bytes that are compiled, since files can change.
        cache, key, files = self._cache, None, dict[str, bytes]()
        with _importing_meanwhile(properties):
            fetched = fetch(located)
            if isinstance(fetched.content, bytes) and _is_repeatable(located, properties):
                key = _key(digest(fetched.content), properties, cache and cache.engine)
        if key:
            if not properties.profiling and (opened := self._share(key)):
                return opened
            if read := fetched.read_external:
                fetched = replace(fetched, read_external=partial(_read_and_note, read, files))
        with self._released_on_error(Weights()) as weights:
            keep = partial(self._store.keep, weights)
            compile_ = partial(compile_model, properties=properties)
            options = key and _key(b"", properties, None)
            compiled = self._templates.compile(compile_, fetched, options, keep, profiler)
            assembly, fallbacks, is_ours = compiled
            del fetched
            listing, key = key, _with_files(key, files) if key and is_ours else None
            if cache and key and listing and not assembly.tracers:
                with profiler.phase("network_cache"):
                    cache.write(key, (assembly.executable, fallbacks, weights.nbytes))
                    if files:
                        cache.write(listing, [*files])
                    if entry := cache.read(key):
                        opened = self._map(key, entry)
                        self._store.release(weights)
                        return opened
            observer = properties.debug_callback
            program = Program(*assembly, None if observer is None else foreign()(observer))
        return self._offer(_model(program, fallbacks, key, observer is not None), weights)

    def _map(self, key: str, entry: Entry) -> Opened:
        executable, fallbacks, weight_bytes = entry.value
        workloads = {}
        if not isinstance(executable.body, Segment):
            from manylane.backends.reference import workloads_of  # which imports every operator

            workloads = workloads_of(executable.body)
        model = _model(Program(executable, workloads, {}), fallbacks, key, observed=False)
        with self._lock:  # Of two loads that map an entry at once, the second takes the first's.
            return self._share(key) or self._offer(model, self._store.map(entry.file, weight_bytes))

    def _share(self, key: str) -> Opened | None:
        with self._lock:
            if loads := self._shared.get(key):
                original, model = next(reversed(loads.items()))
                return self._offer(model, self._store.share(original))
        return None

    def _offer(self, model: Model, weights: Weights) -> Opened:
        if model.key is not None:
            with self._lock:
                self._shared.setdefault(model.key, {})[weights] = model
        return model, weights

    @contextmanager
    def _released_on_error(self, weights: Weights) -> Iterator[Weights]:
        try:
            yield weights
        except BaseException:
            self._store.release(weights)
            raise


@contextmanager
def _importing_meanwhile(properties: Properties) -> Iterator[None]:
    """Reading and hashing a model release the GIL, which is time for this slow import."""
    backend = "manylane.backends.cpu.backend"
    with ThreadPoolExecutor(1, "manylane importing") as beside:
        if backend not in sys.modules and "cpu" in properties.backends:
            with suppress(RuntimeError):  # Without a thread, the load imports it later.
                beside.submit(importlib.import_module, backend)
        yield


def compile_model(
    source: Fetched, properties: Properties, keep: Callable[[Any], Any], profiler: Profiler
) -> tuple[Assembly, list[dict[str, Any]], bool]:
    """Also gives the fallbacks, and whether all operators are ours: others' can be redefined."""
    # Imported here, since they take most of a second and a cached network needs none of them.
    from manylane.assembly import assemble
    from manylane.backends.registry import create_backends
    from manylane.formats import read_model
    from manylane.operators.custom import is_custom
    from manylane.optimizer import optimize

    backends = create_backends(properties.backends, properties.precision)
    graph = read_model(
        source, signature=properties.signature, with_variables=properties.state == "auto"
    )
    is_ours = not any(is_custom(layer.op) for each in graph.walk() for layer in each.layers)
    fallbacks = optimize(
        graph,
        backends,
        input_shapes=properties.input_shapes,
        state=properties.state,
        last_position=properties._last_position,
        batched=properties.max_batch > 1,
    )
    assembly = assemble(graph, backends, keep, layer_by_layer=properties.debug_callback is not None)
    profiler.phases |= graph.profiler.phases
    return assembly, [*map(asdict, fallbacks)], is_ours


def _model(
    program: Program, fallbacks: list[dict[str, Any]], key: str | None, observed: bool
) -> Model:
    ports = Ports(program.inputs, program.outputs, program.executable.aliases)
    is_native = program.executable.is_native and not observed
    return Model(program, ports, fallbacks, is_native, key, table_bytes(program.executable))


def _is_repeatable(source: Located, properties: Properties) -> bool:
    """Whether a key can say all that the load depends on. It cannot speak for others' code."""
    built_in = all(backend in ("cpu", "reference") for backend in properties.backends)
    return built_in and properties.debug_callback is None and not isinstance(source.content, Graph)


def _key(content: bytes, properties: Properties, engine: object) -> str:
    options = (
        properties.backends,
        properties.precision,
        properties.input_shapes,
        properties.signature,
        properties.max_batch > 1,
        properties.state,
        properties._last_position,
    )
    return digest(ascii((content, options, engine)).encode()).hex()


def _with_files(key: str, digests: Mapping[str, bytes]) -> str:
    return digest(ascii((key, digests)).encode()).hex() if digests else key


def _read_and_note(read: Callable[[str], bytes], digests: dict[str, bytes], name: str) -> bytes:
    content = read(name)
    digests[name] = digest(content)
    return content
