"""The making and unmaking of versions. The slow parts run on the runtime's own threads."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, TypeVar

from manylane.profiling.records import NetworkLabel
from manylane.runtime.accounts import Occupant
from manylane.runtime.pages import trim_heap
from manylane.runtime.statistics import Tally
from manylane.runtime.version import Version

if TYPE_CHECKING:
    from manylane.runtime.core import Core
    from manylane.runtime.options import Properties
    from manylane.runtime.pages import Arena
    from manylane_workers import Chore

T = TypeVar("T")


def load_version(core: Core, source: Any, properties: Properties, old: Version | None) -> Version:
    """A version that is ready to serve. It carries on the identity of `old`, if there is one."""
    if properties.profiling and core.events.wants("info"):
        from manylane.backends.cpu.calibration import machine_limits

        core.events.machine_limits = machine_limits()
    model, weights, profiler = core.library.open(source, properties)
    if old is None:
        name = properties.name or _name_of(source) or model.program.executable.name or "network"
        label, tally = NetworkLabel(name, properties.tenant), Tally()
    else:
        label, tally = old.label, old.tally
    moved = partial(_report_move, core, label, tally, weights.nbytes)
    occupant = Occupant(label.name, weights, core.tenant(label.tenant).account, moved)
    try:
        core.memory.admit(occupant)
    except BaseException:
        core.library.close(model, weights)
        raise
    if old is not None:
        old.profiler.phases = profiler.phases
    version = Version(model, occupant, label, profiler if old is None else old.profiler, tally)
    core.versions.add(version)
    return version


def announce(core: Core, version: Version, properties: Properties, *, replaced: bool) -> None:
    events, label, program = core.events, version.label, version.model.program
    for each in version.model.fallbacks:
        events.backend_fallback(label, **each)
    (events.network_replaced if replaced else events.network_loaded)(
        label,
        version.profiler,
        layer_count=len(program.layers),
        weight_bytes=version.occupant.weights.nbytes,
    )
    if properties.network_details:
        events.network_details(label, program.details)


def retire(core: Core, version: Version, unloaded_handles: list[Arena] | None = None) -> None:
    """Has a version freed once it has drained. Any thread may call this one; it never waits.

    `unloaded_handles` is None if the version's network goes on without it.
    """
    free = partial(copy_context().run, _free, core, version, unloaded_handles)
    version.retire(partial(core.keeper.submit, free))


def _free(core: Core, version: Version, unloaded_handles: list[Arena] | None) -> None:
    if version.gone.is_open:
        return
    try:
        weights = version.occupant.weights
        core.memory.remove(version.occupant, unloaded_handles or [])
        core.library.close(version.model, weights)
        del version.model  # A network that its caller still refers to must not keep the pages.
        trim_heap(weights.nbytes)
        if unloaded_handles is not None:
            core.events.network_unloaded(version.label, weight_bytes=weights.nbytes)
    finally:
        version.drained = _nothing  # It referred back to the version.
        core.versions.discard(version)
        version.gone.open()


async def outcome(chore: Chore[T], undo: Callable[[T], object]) -> T:
    """Waits for a load. One that is cancelled cannot be stopped, so it is undone when it ends."""
    try:
        await chore.wait()
    except BaseException:
        chore.abandon(undo)
        raise
    return chore.result()


def outcome_blocking(chore: Chore[T], undo: Callable[[T], object]) -> T:
    try:
        chore.wait_blocking()
    except BaseException:
        chore.abandon(undo)
        raise
    return chore.result()


def _nothing() -> None:
    pass


def _name_of(source: object) -> str | None:
    return PurePath(os.fsdecode(source)).stem if isinstance(source, str | os.PathLike) else None


def _report_move(core: Core, label: NetworkLabel, tally: Tally, nbytes: int, back: bool) -> None:
    if back:
        core.events.network_restored(label, weight_bytes=nbytes)
    else:
        tally.evictions += 1
        core.events.network_evicted(label, weight_bytes=nbytes)
