"""Blocks: a graph's segments and host steps in order, run as a generator that can be paused.

A block yields a `Launch` for each plan to walk, and None wherever it could pause.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from manylane.errors import InputError, ModelError
from manylane.executable import Block, Call, Segment, Stage
from manylane.faults import blame
from manylane.graph import Array, LayerInfo, Value
from manylane.vm.segment import LinkedSegment, Tracer

Steps: TypeAlias = Generator[Any, None, Sequence[Value]]
Observer: TypeAlias = Callable[[LayerInfo, dict[str, Value]], object]
Action: TypeAlias = Callable[..., Steps]
"""Called with the array of layer times (or None), then the input values."""


@dataclass(slots=True)
class Launch:
    """Asks the run to walk a segment. The run fills in `outputs` before it resumes the block."""

    segment: LinkedSegment
    inputs: list[Array]
    outputs: list[Array] = field(default_factory=list)


class LinkedBlock(NamedTuple):
    block: Block
    actions: list[Action]

    def steps(self, times: Array | None, *inputs: Value) -> Steps:
        values = [*inputs, *self.block.values[len(inputs) :]]
        yield None
        for stage, action in zip(self.block.stages, self.actions, strict=True):
            results = yield from action(times, *[values[slot] for slot in stage.inputs])
            for slot, result in zip(stage.outputs, results, strict=False):
                values[slot] = result
            for slot in stage.spent:
                values[slot] = None
        return [values[slot] for slot in self.block.outputs]


class Linker:
    """Lives for the making of one program."""

    def __init__(
        self,
        workloads: Mapping[Call, Callable[..., Any]],
        tracers: Mapping[Segment, Tracer],
        observer: Observer | None,
    ) -> None:
        self._workloads, self._tracers, self._observer = workloads, tracers, observer

    def segment(self, segment: Segment) -> LinkedSegment:
        return LinkedSegment(segment, self._tracers.get(segment))

    def block(self, block: Block) -> LinkedBlock:
        return LinkedBlock(block, [*map(self._action, block.stages)])

    def wrapper(self, call: Call) -> Callable[..., Any]:
        """A call's bare meaning."""
        from manylane.operators import OPERATORS  # which a network of kernels alone never needs

        definition = OPERATORS[call.layer.op]
        if definition.bind:
            return definition.bind(**call.attributes)
        return partial(definition.compute, **call.attributes)

    def _action(self, stage: Stage) -> Action:
        action: Action
        match stage.instruction:
            case Segment() as segment:
                action = partial(_launch, self.segment(segment))
            case call if call.blocks:
                blocks = {name: self.block(block) for name, block in call.blocks.items()}
                action = partial(_control, call.layer, self.wrapper(call), blocks)
            case call:
                action = partial(_host, call.layer, self._workloads[call], len(stage.outputs))
        if self._observer:
            return partial(_observed, action, self._observer, stage.layer, stage.names)
        return action


def _launch(segment: LinkedSegment, _: Array | None, *inputs: Value) -> Steps:
    for info, value in zip(segment.inputs, inputs, strict=True):
        if getattr(value, "dtype", None) != info.dtype or not isinstance(value, np.ndarray):
            came = getattr(value, "dtype", type(value).__name__)
            raise ModelError(f"tensor {info.name!r} should be an array of {info.dtype}, not {came}")
    request = Launch(segment, [np.asarray(value, order="C") for value in inputs])
    yield request
    return request.outputs


def _host(
    layer: LayerInfo, workload: Callable[..., Any], count: int, times: Array | None, *inputs: Value
) -> Steps:
    yield None
    start = time.monotonic_ns()
    try:
        results = workload(*inputs)
    except Exception:
        with blame(label(layer), InputError):
            raise
    if not isinstance(results, list | tuple) or len(results) < count:
        raise ModelError(f"{label(layer)} on {layer.backend!r} must give a list of {count} values")
    if times is not None:
        times[layer.id] += time.monotonic_ns() - start
    return results


def _control(
    layer: LayerInfo,
    meaning: Callable[..., Steps],
    blocks: Mapping[str, LinkedBlock],
    times: Array | None,
    *inputs: Value,
) -> Steps:
    bodies = {name: partial(block.steps, times) for name, block in blocks.items()}
    with blame(label(layer), InputError):
        return (yield from meaning(*inputs, **bodies))


def _observed(
    action: Action, observer: Observer, layer: LayerInfo, names: Sequence[str], *arguments: Any
) -> Steps:
    results = yield from action(*arguments)
    copies = [value.copy() if isinstance(value, np.ndarray) else value for value in results]
    copies = [[*value] if isinstance(value, Sequence) else value for value in copies]
    observer(layer, dict(zip(names, copies, strict=False)))
    return results


def label(layer: LayerInfo) -> str:
    return f"{layer.op} {layer.name!r}"
