"""Blocks: a graph's segments and host steps in order, run as a generator that can be paused.

A block yields a `Launch` for each plan to walk, and None wherever it could pause.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from manylane.backends.interface import Workload
from manylane.errors import InputError, ModelError
from manylane.execution.segment import Segment
from manylane.graph import Array, LayerInfo, Value
from manylane.operators import blame
from manylane.operators.definition import Steps

Observer: TypeAlias = Callable[[LayerInfo, dict[str, Value]], object]
Action: TypeAlias = Callable[..., Steps]
"""Called with the array of layer times (or None), then the input values."""


@dataclass(slots=True)
class Launch:
    """Asks the run to walk a segment. The run fills in `outputs` before it resumes the block."""

    segment: Segment
    inputs: list[Array]
    outputs: list[Array] = field(default_factory=list)


class Stage(NamedTuple):
    """An action, with its values as positions in a list. `spent` are not needed afterwards."""

    action: Action
    inputs: list[int]
    outputs: list[int]
    spent: list[int]


class Block(NamedTuple):
    """`values` starts with room for the inputs, and holds the constants.

    `parallel` is a guess, for want of a plan, at whether idle lanes could help.
    """

    stages: list[Stage]
    values: list[Value]
    outputs: list[int]
    parallel: bool

    def steps(self, times: Array | None, *inputs: Value) -> Steps:
        values = [*inputs, *self.values[len(inputs) :]]
        yield None
        for stage in self.stages:
            results = yield from stage.action(times, *[values[slot] for slot in stage.inputs])
            for slot, result in zip(stage.outputs, results, strict=False):
                values[slot] = result
            for slot in stage.spent:
                values[slot] = None
        return [values[slot] for slot in self.outputs]


def launch(segment: Segment, _: Array | None, *inputs: Value) -> Steps:
    for info, value in zip(segment.inputs, inputs, strict=True):
        if getattr(value, "dtype", None) != info.dtype or not isinstance(value, np.ndarray):
            came = getattr(value, "dtype", type(value).__name__)
            raise ModelError(f"tensor {info.name!r} should be an array of {info.dtype}, not {came}")
    request = Launch(segment, [np.asarray(value, order="C") for value in inputs])
    yield request
    return request.outputs


def host(
    layer: LayerInfo, workload: Workload, count: int, times: Array | None, *inputs: Value
) -> Steps:
    yield None
    start = time.monotonic_ns()
    with blame(label(layer), InputError):
        results = workload(*inputs)
    if not isinstance(results, list | tuple) or len(results) < count:
        raise ModelError(f"{label(layer)} on {layer.backend!r} must give a list of {count} values")
    if times is not None:
        times[layer.id] += time.monotonic_ns() - start
    return results


def control(
    layer: LayerInfo,
    meaning: Callable[..., Steps],
    blocks: Mapping[str, Block],
    times: Array | None,
    *inputs: Value,
) -> Steps:
    bodies = {name: partial(block.steps, times) for name, block in blocks.items()}
    with blame(label(layer), InputError):
        return (yield from meaning(*inputs, **bodies))


def observed(
    action: Action, observer: Observer, layer: LayerInfo, names: Sequence[str], *arguments: Any
) -> Steps:
    results = yield from action(*arguments)
    copies = [value.copy() if isinstance(value, np.ndarray) else value for value in results]
    observer(layer, dict(zip(names, copies, strict=False)))
    return results


def label(layer: LayerInfo) -> str:
    return f"{layer.op} {layer.name!r}"
