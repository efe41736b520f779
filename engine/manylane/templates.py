"""Templates: compilations that serve every model of one structure, whatever its weights.

A structure is all of a model's file but its weights and its own name and metadata. So a template
has in it nothing of one model that is not in each of the others too. It is the script that
`derivations` records of a compilation, and it gives the very executable that compiling would.

Recording costs more than compiling, and most structures come only once. So it is done at the
second model that no template fits, and again at the fourth, the eighth and so on.
"""

from __future__ import annotations

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

from manylane.derivations import Keep, Script, Unrecordable, record
from manylane.errors import ManylaneError
from manylane.graph import Array
from manylane.limits import MAX_TEMPLATE_BYTES
from manylane.profiling.profiler import Profiler
from manylane.sources import Fetched, digest

if TYPE_CHECKING:
    from manylane.assembly import Assembly
    from manylane.formats.structure import Structure

Compiled: TypeAlias = tuple["Assembly", list[dict[str, Any]], bool]
"""With its fallbacks, and whether all its operators are ours: others' can be redefined."""
Compile: TypeAlias = Callable[..., Compiled]

_MOST_VARIANTS = 4
_FAMILY_BYTES = 16 << 10
"""What a structure counts as without any template, which bounds their number."""


@dataclass(frozen=True, slots=True)
class _Family:
    """The templates of one structure, which differ in their guards."""

    scripts: tuple[Script, ...] = ()
    misses: int = 0

    @property
    def nbytes(self) -> int:
        return _FAMILY_BYTES + sum(each.nbytes for each in self.scripts)


class Templates:
    """Any thread may call it. Loads that race may both compile, and neither waits for the other."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._families: OrderedDict[bytes, _Family] = OrderedDict()
        self._nbytes = 0

    def compile(
        self,
        compile_: Compile,
        source: Fetched,
        options: str | None,
        keep: Keep,
        profiler: Profiler,
    ) -> Compiled:
        """What `compile_(source, keep=, profiler=)` gives.

        `options` tells all else that this depends on, and is None if nothing can tell it.
        """
        from manylane.formats import structure_of

        if read := source.read_external:
            source = replace(source, read_external=functools.cache(read))
        with profiler.phase("parse"):
            structure = options and structure_of(source)
        if options and structure:
            key = digest(options.encode() + structure.key)
            if compiled := self._from_template(key, compile_, structure, keep, profiler):
                return compiled
        return compile_(source, keep=keep, profiler=profiler)

    def _from_template(
        self, key: bytes, compile_: Compile, structure: Structure, keep: Keep, profiler: Profiler
    ) -> Compiled | None:
        for script in self._update(key).scripts:
            if compiled := _instance(script, structure, keep, profiler):
                return compiled
        misses = self._update(key, missed=True).misses
        if misses == 1 or misses.bit_count() > 1:
            return None
        recorded = _recorded(compile_, structure, profiler)
        if compiled := recorded and _instance(recorded, structure, keep, profiler):
            self._update(key, recorded)
        return compiled or None

    def _update(self, key: bytes, new: Script | None = None, *, missed: bool = False) -> _Family:
        """Also makes the family the last to be forgotten."""
        with self._lock:
            if family := self._families.pop(key, None):
                self._nbytes -= family.nbytes
            family = family or _Family()
            scripts = family.scripts
            if new and _MOST_VARIANTS * new.nbytes + _FAMILY_BYTES <= MAX_TEMPLATE_BYTES:
                scripts = (new, *scripts[: _MOST_VARIANTS - 1])
            family = self._families[key] = _Family(scripts, family.misses + missed)
            self._nbytes += family.nbytes
            while self._nbytes > MAX_TEMPLATE_BYTES:
                self._nbytes -= self._families.popitem(last=False)[1].nbytes
            return family


def _recorded(compile_: Compile, structure: Structure, profiler: Profiler) -> Script | None:
    def build(weights: list[Array], keep: Keep) -> object:
        assembly, fallbacks, is_ours = compile_(structure.of(weights), keep=keep, profiler=profiler)
        if assembly.tracers or not is_ours:
            raise Unrecordable("the network is more than data")
        return assembly.executable, fallbacks

    with suppress(Exception):  # If the model is at fault, compiling it plainly will say so.
        return record(build, structure.weights())
    return None


def _instance(
    script: Script, structure: Structure, keep: Keep, profiler: Profiler
) -> Compiled | None:
    from manylane.assembly import Assembly
    from manylane.backends.reference import workloads_of

    with profiler.phase("template"):
        try:
            weights = structure.weights()
        except ManylaneError:
            return None
        if not (replayed := script.replay(weights, keep)):
            return None
    executable, fallbacks = replayed
    name = executable.name if structure.name is None else structure.name
    executable = replace(executable, name=name, metadata=structure.metadata)
    return Assembly(executable, workloads_of(executable.body), {}), fallbacks, True
