"""Finds backends by name: the two built in, and those that other packages declare."""

from __future__ import annotations

from collections.abc import Sequence

from manylane.backends.interface import Backend
from manylane.backends.reference import ReferenceBackend
from manylane.errors import UsageError

ENTRY_POINT_GROUP = "manylane.backends"


def create_backends(names: Sequence[str | Backend], precision: str = "float32") -> list[Backend]:
    """The backends of one load, in order of preference."""
    if isinstance(names, str) or not isinstance(names, Sequence) or not names:
        raise UsageError(f"backends must be a list such as ['cpu', 'reference'], not {names!r}")
    backends = [each if isinstance(each, Backend) else _create(each, precision) for each in names]
    taken: set[str] = set()
    for backend in backends:
        if not isinstance(getattr(backend, "name", None), str):
            raise UsageError(f"backend {type(backend).__name__} has no `name`")
        if backend.name in taken:
            raise UsageError(f"backends lists {backend.name!r} twice")
        taken.add(backend.name)
    return backends


def _create(name: object, precision: str) -> Backend:
    if not isinstance(name, str):
        raise UsageError(f"a backend is a name or an instance of Backend, not {name!r}")
    if name == "reference":
        return ReferenceBackend()
    if name == "cpu":
        from manylane.backends.cpu.backend import CpuBackend

        return CpuBackend(precision)
    return _from_entry_point(name)


def _from_entry_point(name: str) -> Backend:
    from importlib.metadata import entry_points

    declared = entry_points(group=ENTRY_POINT_GROUP)
    if name not in declared.names:
        known = ", ".join(["cpu", "reference", *sorted(declared.names)])
        raise UsageError(f"there is no backend {name!r}; the installed ones are {known}")
    try:
        backend = declared[name].load()()
    except Exception as error:
        raise UsageError(f"backend {name!r} could not be created: {error!r}") from error
    if not isinstance(backend, Backend):
        raise UsageError(f"the entry point of backend {name!r} gave {backend!r}, not a Backend")
    return backend
