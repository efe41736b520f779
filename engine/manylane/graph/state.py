"""State: outputs that become the next run's inputs."""

from __future__ import annotations

from dataclasses import dataclass

from manylane.graph.tensor import Array, TensorInfo


@dataclass(frozen=True, slots=True, eq=False)
class StatePair:
    """An input and an output, by name. Without `initial`, it starts as zeros."""

    input: str
    output: str
    initial: Array | None = None


@dataclass(frozen=True, slots=True, eq=False)
class StateSlot:
    """How one tensor of state starts, and how it is kept.

    info: the input as users see it.
    start: its first shape. A pair stands for the length of that other input along that axis.
    grows_along: the axis along which it starts empty, if there is one.
    is_turned: whether it is kept with that axis first, so that to grow is to append.
    may_be_omitted: whether an empty output stands for no change.
    """

    info: TensorInfo
    start: tuple[int | tuple[int, int], ...]
    initial: Array | None = None
    grows_along: int | None = None
    is_turned: bool = False
    may_be_omitted: bool = False
