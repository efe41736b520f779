"""Ensembles of decision trees, whose rules have checked the tables for strays and cycles."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from manylane.backends.cpu.ops.forest.records import ForestStep, Trees
from manylane.backends.cpu.workload import CpuWorkload, Settings
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape, split
from manylane.derivations import derivation
from manylane.graph import Array, Layer
from manylane.operators.classical.forest import MODES

_WALKS = 8
_TREES_PER_STEP = 256 * _WALKS
_BRANCH = np.dtype([("bounds", "f4", 2), ("children", "i4", 2), ("feature", "i4"), ("nan", "i4")])


class Forest(CpuWorkload):
    ops = ("Forest",)

    @classmethod
    def accepts(cls, layer: Layer) -> bool:
        return super().accepts(layer) and not _has_mode(layer.attributes, "MEMBER").any()

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        tables = layer.attributes
        self.kernel, count = self.use("forest.walk"), len(tables["roots"])
        self.depth = 2 + math.log2(1 + len(tables["children"]) / max(count, 1))
        roots = np.pad(tables["roots"].astype(np.int64), (0, _WALKS), constant_values=-1)
        self.trees = Trees(
            roots=self.keep(roots),
            branches=self.keep(_branches(tables).view(np.uint8)),
            leaf_starts=self.keep(tables["leaf_starts"].astype(np.int64)),
            leaf_targets=self.keep(tables["leaf_targets"].astype(np.int64)),
            leaf_weights=self.keep(tables["leaf_weights"].astype(np.float64)),
            aggregate=("SUM", "MIN", "MAX").index(tables["aggregate"]),
            total=count,
        )
        # This is all that the shape rule needs, so the tables can be freed.
        last_feature = np.array([tables["features"].max(initial=-1)])
        self.attributes = {"features": last_feature, "targets": tables["targets"]}

    def arrange(self, tape: Tape, x: Operand) -> Operand:
        y = self.output(tape, x)
        (rows, targets), count = y.shape, self.trees.total
        totals = tape.allocate(y.shape, np.dtype(np.float64))
        items, chunk = split(rows, 10 + targets + 2 * self.depth * min(count, _TREES_PER_STEP))
        for first in range(0, max(count, 1), _TREES_PER_STEP):
            end = min(first + _TREES_PER_STEP, count)
            step = ForestStep(
                x, y, totals, self.trees, rows, chunk, x.shape[1], targets, first, end
            )
            tape.emit(self.kernel, items, step)
        tape.count(rows * int(count * self.depth))
        return y


def _has_mode(tables: dict[str, Any], *names: str) -> Array:
    return np.isin(tables["modes"], [MODES.index(f"BRANCH_{name}") for name in names])


@derivation
def _branches(tables: dict[str, Any]) -> Array:
    """Each test as a closed interval. A test for inequality becomes its opposite."""
    edge, inverted = tables["thresholds"], _has_mode(tables, "NEQ")
    low = np.where(_has_mode(tables, "GT"), _above(edge), edge)
    high = np.where(_has_mode(tables, "LT"), -_above(-edge), edge)
    branches = np.zeros(len(edge), _BRANCH)
    branches["bounds"][:, 0] = np.where(_has_mode(tables, "LT", "LEQ"), -np.inf, _rounded_up(low))
    branches["bounds"][:, 1] = np.where(_has_mode(tables, "GT", "GTE"), np.inf, -_rounded_up(-high))
    branches["feature"], branches["nan"] = tables["features"], tables["missing"] & ~inverted
    children = tables["children"]
    branches["children"] = np.where(inverted[:, None], children[:, ::-1], children)
    return branches


def _above(edge: Array) -> Array:
    """The next number. Nothing is above infinity, and no comparison with NaN holds."""
    with np.errstate(all="ignore"):
        return np.where(edge == np.inf, np.nan, np.nextafter(edge, np.inf))


def _rounded_up(edge: Array) -> Array:
    """The least float32 that is not below it."""
    with np.errstate(all="ignore"):
        nearest = edge.astype(np.float32)
        return np.where(nearest < edge, np.nextafter(nearest, np.float32(np.inf)), nearest)
