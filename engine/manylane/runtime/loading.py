"""The making of versions, on the runtime's own threads."""

from __future__ import annotations

import os
from functools import partial
from pathlib import PurePath
from typing import Any

from manylane.faults import reported
from manylane.profiling.records import NetworkLabel
from manylane.runtime.accounts import Occupant
from manylane.runtime.core import Core
from manylane.runtime.footprint import Footprint, fixed_bytes
from manylane.runtime.meter import prepare_meters
from manylane.runtime.options import Properties
from manylane.runtime.pages import trim_heap
from manylane.runtime.version import Identity, Version
from manylane.vm.segment import LinkedSegment
from manylane_workers import Errand


def load_version(
    core: Core, source: Any, properties: Properties, identity: Identity | None, errand: Errand[Any]
) -> Version:
    """A version that is ready to serve. Without an `identity`, it is that of a new network."""
    return reported("loading the model", partial(_load, core, source, properties, identity, errand))


def announce(core: Core, version: Version, properties: Properties, *, replaced: bool) -> None:
    events, identity, program = core.events, version.identity, version.model.program
    identity.profiler.phases = version.phases
    for each in version.model.fallbacks:
        events.backend_fallback(identity.label, **each)
    (events.network_replaced if replaced else events.network_loaded)(
        identity.label,
        identity.profiler,
        layer_count=len(program.layers),
        weight_bytes=version.occupant.weights.nbytes,
    )
    if properties.network_details:
        events.network_details(identity.label, program.details)


def _load(
    core: Core, source: Any, properties: Properties, identity: Identity | None, errand: Errand[Any]
) -> Version:
    if properties.profiling and core.events.wants("info"):
        from manylane.backends.cpu.calibration import machine_limits

        core.events.machine_limits = machine_limits()
    owner = core.tenants[properties.tenant]
    footprint = Footprint(core.memory, core.pool, owner.account, errand.checkpoint)
    model, weights, profiler = footprint.watch(partial(core.library.open, source, properties))
    try:
        if not profiler.phases.keys() <= {"network_cache"}:  # Something was read and compiled.
            trim_heap(weights.nbytes)
        core.power()
        if not isinstance(model.program.body, LinkedSegment):
            prepare_meters()  # A budget may come at any time, and a worker must not compile.
        errand.checkpoint()
        if identity is None:
            name = properties.name or _name_of(source) or model.program.executable.name or "network"
            identity = Identity(NetworkLabel(name, owner.name), owner, profiler)
        moved = partial(_report_move, core, identity, weights.nbytes)
        occupant = Occupant(identity.label.name, weights, owner.account, moved)
        if owner.account.strict:
            occupant.fixed_bytes = fixed_bytes(model)
        core.memory.admit(occupant)
    except BaseException:
        core.library.close(model, weights)
        raise
    version = Version(identity, model, occupant, profiler.phases)
    with core.pool.lock:
        owner.versions += 1
        identity.versions[version] = None
        core.versions.add(version)
    return version


def _name_of(source: object) -> str | None:
    return PurePath(os.fsdecode(source)).stem if isinstance(source, str | os.PathLike) else None


def _report_move(core: Core, identity: Identity, nbytes: int, back: bool) -> None:
    if back:
        core.events.network_restored(identity.label, weight_bytes=nbytes)
    else:
        identity.tally.evictions += 1
        core.events.network_evicted(identity.label, weight_bytes=nbytes)
