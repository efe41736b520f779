"""What the runtime tells the profiler and the log. Plain data, cheap to make on a worker."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextvars import Context
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from numpy.typing import NDArray

from manylane.profiling.summary import NamedLayer

Status: TypeAlias = Literal["ok", "failed", "cancelled", "timeout", "refused"]
Ending: TypeAlias = Literal[
    "eos", "stop", "max_tokens", "context", "abandoned", "timeout", "refused", "failed"
]


def new_id() -> str:
    """An id that no other process has, even one that was forked from this one."""
    return os.urandom(8).hex()


@dataclass(frozen=True, slots=True)
class NetworkLabel:
    """How events name one load. Make one per `Network` and keep it across replacements."""

    name: str
    tenant: str
    id: str = field(default_factory=new_id)


@dataclass(slots=True)
class RunRecord:
    """One request, once it has ended. Nothing in it may change after it has been handed over.

    Instants are `time.monotonic_ns()` and durations are nanoseconds. The four parts of the wall
    time do not overlap: `queue_ns` until a worker first took the request, `planning_ns`, `run_ns`
    on a worker (planning aside), and `preempted_ns` paused between two slices. `cpu_ns` includes
    what other workers gave.
    """

    status: Status
    tenant: str
    priority: str
    """The name of the `Priority`, such as "MEDIUM"."""
    submitted_ns: int
    context: Context | None = None
    """`contextvars.copy_context()` of the caller, taken at submission."""
    input_shapes: Mapping[str, Sequence[int] | None] = field(default_factory=dict)
    """None for a value that is no tensor."""
    queue_ns: int = 0
    planning_ns: int = 0
    run_ns: int = 0
    preempted_ns: int = 0
    cpu_ns: int = 0
    slices: Sequence[tuple[int, int, int]] = ()
    """(worker, start, end) of each stretch that the run spent on a worker."""
    delays: Sequence[tuple[str, int]] = ()
    """The tenants that had the cores while it waited, each with its part of the wait."""
    batch: int = 1
    """How many requests were merged into the run."""
    convoy: int = 1
    """The most runs that it shared a slice with, itself included."""
    layers: Sequence[NamedLayer] = ()
    """`Program.layers`: the same object for every run of one program."""
    layer_ns: NDArray[Any] | None = None
    """By layer id, if the run was timed."""
    layer_costs: NDArray[Any] | None = None
    """`Run.layer_costs()`: a row of (operations, bytes) per layer."""

    @property
    def total_ns(self) -> int:
        return self.queue_ns + self.planning_ns + self.run_ns + self.preempted_ns


@dataclass(frozen=True, slots=True)
class GenerationRecord:
    """One stream of tokens, once it has ended. It has none of the text, not even in an error."""

    reason: Ending
    tenant: str
    priority: str
    context: Context
    prompt_tokens: int
    reused_tokens: int
    generated_tokens: int
    first_token_ns: int | None
    later_tokens_ns: int
    """From the first token to the last."""
    total_ns: int
    error_type: str | None
