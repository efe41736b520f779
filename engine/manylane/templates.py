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
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from manylane.derivations import Keep, Script, Unrecordable, Values, record
from manylane.errors import ManylaneError
from manylane.executable import Executable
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
Found: TypeAlias = tuple[Script, Values]

_MOST_VARIANTS = 4
_FAMILY_BYTES = 16 << 10
"""What a structure counts as without any template, which bounds their number."""


class _Family(NamedTuple):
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
        if not options or not structure:
            return compile_(source, keep=keep, profiler=profiler)
        key = digest(options.encode() + structure.key)
        scripts, misses = self._update(key)
        found = _replayed(scripts, structure, profiler) if scripts else None
        is_due = misses > 0 and (misses + 1).bit_count() == 1
        if not found and is_due and (found := _recorded(compile_, structure, profiler)):
            self._update(key, found[0], missed=True)
        if found:
            with profiler.phase("template"):
                executable, fallbacks = found[0].finish(found[1], keep)
            return _instance(executable, fallbacks, structure)
        compiled = compile_(source, keep=keep, profiler=profiler)
        self._update(key, missed=_is_data(compiled))
        return compiled

    def _update(self, key: bytes, new: Script | None = None, *, missed: bool = False) -> _Family:
        """Also makes the family the last to be forgotten."""
        with self._lock:
            family = self._families.pop(key, None)
            self._nbytes -= family.nbytes if family else 0
            family = family or _Family()
            scripts = family.scripts
            if new and _MOST_VARIANTS * new.nbytes + _FAMILY_BYTES <= MAX_TEMPLATE_BYTES:
                scripts = (new, *scripts[: _MOST_VARIANTS - 1])
            family = self._families[key] = _Family(scripts, family.misses + missed)
            self._nbytes += family.nbytes
            while self._nbytes > MAX_TEMPLATE_BYTES:
                self._nbytes -= self._families.popitem(last=False)[1].nbytes
            return family


def _is_data(compiled: Compiled) -> bool:
    assembly, _, is_ours = compiled
    return is_ours and not assembly.tracers


def _recorded(compile_: Compile, structure: Structure, profiler: Profiler) -> Found | None:
    def build(weights: list[Array], keep: Keep) -> object:
        compiled = compile_(structure.of(weights), keep=keep, profiler=profiler)
        if not _is_data(compiled):
            raise Unrecordable("the network is more than data")
        return compiled[0].executable, compiled[1]

    with suppress(Exception):  # If the model is at fault, compiling it plainly will say so.
        return record(build, structure.weights())
    return None


def _replayed(scripts: Sequence[Script], structure: Structure, profiler: Profiler) -> Found | None:
    with profiler.phase("template"), suppress(ManylaneError):
        weights = structure.weights()
        for script in scripts:
            if values := script.replay(weights):
                return script, values
    return None


def _instance(executable: Executable, fallbacks: Any, structure: Structure) -> Compiled:
    from manylane.assembly import Assembly
    from manylane.backends.reference import workloads_of

    name = executable.name if structure.name is None else structure.name
    executable = replace(executable, name=name, metadata=structure.metadata)
    return Assembly(executable, workloads_of(executable.body), {}), fallbacks, True
