"""Ensembles of decision trees.

Every test has become `low <= x <= high`, or for a NaN the branch's flag. Several trees are walked
in step and without jumps, since each step of a walk waits for memory and cannot be predicted.
"""

from typing import Any

import numpy as np

from manylane.backends.cpu.ops.forest.records import ForestStep
from manylane.backends.cpu.vectors import Floats, Ints, Pointer, inline, kernel, local, typed

WALKS = 8
SUM, MIN, MAX = range(3)


@kernel
def walk(item: int, p: ForestStep) -> None:
    """Adds trees `first` to `end` to the float64 `totals`. `roots` is padded to whole walks."""
    targets = p.targets
    trees = p.trees
    start, stop = item * p.chunk, min(p.rows, (item + 1) * p.chunk)
    cells, weights = typed(p.totals, np.float64), typed(trees.leaf_weights, np.float64)
    if p.first == 0:
        for cell in range(start * targets, stop * targets):
            cells[cell] = 0.0 if trees.aggregate == SUM else np.nan
    places = local(np.int64(0), WALKS)
    for tree in range(p.first, p.end, WALKS):
        for row in range(start, stop):
            _find_leaves(places, trees.roots + tree, trees.branches, p.x + row * p.features)
            for index in range(min(WALKS, p.end - tree)):
                leaf = ~places[index]
                for entry in range(trees.leaf_starts[leaf], trees.leaf_starts[leaf + 1]):
                    cell = row * targets + trees.leaf_targets[entry]
                    cells[cell] = _combine(trees.aggregate, cells[cell], weights[entry])
    if p.end == trees.total:
        for cell in range(start * targets, stop * targets):
            p.y[cell] = (
                0.0 if trees.aggregate != SUM and cells[cell] != cells[cell] else cells[cell]
            )


@inline
def _find_leaves(places: Any, roots: Ints, branches: Pointer, row: Floats) -> None:
    all_leaves = -1
    for index in range(WALKS):
        places[index] = roots[index]
        all_leaves &= roots[index]
    while all_leaves >= 0:
        all_leaves = -1
        for index in range(WALKS):
            place = places[index]
            arrived = place >> 63  # all ones at a leaf, which repeats the test of branch zero
            place = (place & arrived) | (_child(branches, place & ~arrived, row) & ~arrived)
            places[index] = place
            all_leaves &= place


@inline
def _child(branches: Pointer, index: int, row: Floats) -> int:
    bounds = typed(branches, np.float32) + 6 * index
    fields = typed(bounds + 2, np.int32)  # the two children, the feature, and the flag for NaN
    value = row[fields[2]]
    return fields[((bounds[0] <= value) & (value <= bounds[1])) | ((value != value) & fields[3])]


@inline
def _combine(aggregate: int, total: float, weight: float) -> float:
    if aggregate == SUM:
        return total + weight
    better = weight < total if aggregate == MIN else weight > total
    return weight if better or total != total else total
