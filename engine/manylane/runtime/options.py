"""The settings of runtimes, tenants, loads and requests, and the checks on them."""

from __future__ import annotations

import enum
import math
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict

from manylane.errors import UsageError

if TYPE_CHECKING:
    from manylane.backends.interface import Backend
    from manylane.graph import LayerInfo, Value

DebugCallback: TypeAlias = "Callable[[LayerInfo, dict[str, Value]], object]"
StatePairs: TypeAlias = Mapping[str, str] | Literal["auto"] | None
Profiling: TypeAlias = bool | Literal["summary"]

PRECISIONS = ("float32", "bfloat16")


class Priority(enum.IntEnum):
    """The order of work within a tenant. It buys no share from other tenants."""

    LOW = 0
    MEDIUM = 1
    HIGH = 2


class MemorySource(enum.Enum):
    """How a network treats the caller's arrays."""

    COPY = "copy"
    """Any layout is accepted, and `infer` takes a copy of its inputs when it begins."""
    IMPORT = "import"
    """Arrays are used in place, and one that cannot be is refused."""


class LoadKeywords(TypedDict, total=False):
    """The keywords of `Runtime.load`. `Properties` has their defaults."""

    name: str | None
    tenant: str
    async_enabled: bool
    profiling: Profiling
    network_details: bool
    backends: Sequence[str | Backend]
    precision: str
    input_source: MemorySource
    output_source: MemorySource
    input_shapes: Mapping[str, Sequence[int | str | None]] | None
    signature: str | None
    max_batch: int
    debug_callback: DebugCallback | None
    state: StatePairs


@dataclass(frozen=True, slots=True)
class Properties:
    """The settings that a network was loaded with."""

    name: str | None = None
    tenant: str = "default"
    async_enabled: bool = True
    profiling: Profiling = False
    network_details: bool = False
    backends: Sequence[str | Backend] = ("cpu", "reference")
    precision: str = "float32"
    input_source: MemorySource = MemorySource.COPY
    output_source: MemorySource = MemorySource.COPY
    input_shapes: Mapping[str, Sequence[int | str | None]] | None = None
    signature: str | None = None
    max_batch: int = 1
    debug_callback: DebugCallback | None = None
    state: StatePairs = None
    _last_position: bool = field(default=False, repr=False)
    """Whether the output `logits` is cut down to its last position."""


def read_properties(keywords: Mapping[str, Any]) -> Properties:
    """Checks a load's keywords, and copies those that the caller could change afterwards."""
    checked = {}
    for key, value in keywords.items():
        if key not in _CHECKS:
            raise UsageError(f"load has no keyword {key!r}; it has {', '.join(_CHECKS)}")
        checked[key] = _CHECKS[key](key, value)
    properties = Properties(**checked)
    if properties.state and not properties.async_enabled:
        raise UsageError("state needs async_enabled=True: working memory handles carry it")
    if properties.max_batch > 1:
        if not properties.async_enabled:
            raise UsageError("max_batch needs async_enabled=True: runs that take turns never merge")
        if properties.input_source is MemorySource.IMPORT:
            raise UsageError("max_batch needs input_source=MemorySource.COPY: a batch is a copy")
    return properties


def check_count(key: str, value: object, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise UsageError(f"{key} must be a whole number, 1 or more, not {value!r}")
    if int(value) > most:
        raise UsageError(f"{key} must be at most {most}, not {value}")
    return int(value)


def check_budget(value: object) -> int | None:
    if isinstance(value, float) and value.is_integer():  # Such as 2e9.
        value = int(value)
    return None if value is None else check_count("memory_budget, in bytes,", value)


def check_weight(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise UsageError(f"weight must be a number, not {value!r}")
    if not 1e-6 <= value <= 1e6:  # type: ignore[operator]
        raise UsageError(f"weight must be from 0.000001 to 1,000,000, not {value!r}")
    return float(value)


def check_timeout(value: Any) -> float:
    """A negative timeout is one that has passed, as when it is computed from a deadline."""
    if isinstance(value, bool) or not isinstance(value, float | numbers.Real) or value != value:
        raise UsageError(f"timeout must be a number of seconds or None, not {value!r}")
    return float(min(max(value, 0), 1e9))


def check_name(key: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise UsageError(f"{key} must be a string that is not empty, not {value!r}")
    return value


def check_folder(key: str, value: object) -> Path | None:
    if value is None:
        return None
    name = os.fsdecode(value) if isinstance(value, str | os.PathLike) else ""
    if not name or "\0" in name:
        raise UsageError(f"{key} must be a folder's path or None, not {value!r}")
    return Path(name).absolute()


def _optional_name(key: str, value: object) -> str | None:
    return None if value is None else check_name(key, value)


def _one_of(*choices: object) -> Callable[[str, object], object]:
    def check(key: str, value: object) -> object:
        if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
            names = (str(each) if isinstance(each, enum.Enum) else repr(each) for each in choices)
            raise UsageError(f"{key} must be {' or '.join(names)}, not {value!r}")
        return value

    return check


def _backends(key: str, value: object) -> tuple[Any, ...]:
    if isinstance(value, str) or not isinstance(value, Sequence) or not value:
        raise UsageError(f"{key} must be a list such as ['cpu', 'reference'], not {value!r}")
    return tuple(value)


def _shapes(key: str, value: object) -> Mapping[str, tuple[Any, ...]] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping) or not all(
        isinstance(shape, tuple | list) for shape in value.values()
    ):
        raise UsageError(f"{key} must map input names to shapes, as {{'x': (1, 3)}}, not {value!r}")
    return {name: tuple(shape) for name, shape in value.items()}


def _state(key: str, value: object) -> object:
    if isinstance(value, Mapping) and all(isinstance(x, str) for x in (*value, *value.values())):
        return dict(value)
    if value is not None and not (isinstance(value, str) and value == "auto"):
        raise UsageError(f"{key} must be 'auto', or map input names to output names, not {value!r}")
    return value


def _callback(key: str, value: object) -> object:
    if value is not None and not callable(value):
        raise UsageError(f"{key} must be a function of (layer, outputs), not {value!r}")
    return value


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "name": _optional_name,
    "tenant": check_name,
    "async_enabled": _one_of(True, False),
    "profiling": _one_of(True, False, "summary"),
    "network_details": _one_of(True, False),
    "backends": _backends,
    "precision": _one_of(*PRECISIONS),
    "input_source": _one_of(*MemorySource),
    "output_source": _one_of(*MemorySource),
    "input_shapes": _shapes,
    "signature": _optional_name,
    "max_batch": check_count,
    "debug_callback": _callback,
    "state": _state,
}
