"""Forest: decision trees as flat tables. All of ONNX's tree ensembles are expanded into it.

    roots                          [trees] a reference to where each tree starts
    children                       [branches, 2] references: where to go if false, and if true
    features, thresholds, modes    [branches] the test: x[feature] `MODES[mode]` threshold
    missing                        [branches] whether NaN passes the test, whatever its mode
    member_branches, member_values pairs: the sets of the branches whose mode is BRANCH_MEMBER
    leaf_starts                    [leaves + 1] each leaf's range in the two tables below
    leaf_targets, leaf_weights     a leaf gives each of its weights to one column of the output

A reference is the index of a branch, or `~index` of a leaf. Indices are int32, and thresholds and
weights float64. The rules check every index, and that no walk can go round in a circle.
"""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from manylane.errors import ModelError
from manylane.graph import Array, DType, Shape, Tensor
from manylane.operators.checks import expect_positive, expect_rank, float_type
from manylane.operators.definition import operator
from manylane.operators.traits import JUMPS, ROW_BY_ROW

MODES = tuple(f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER"))
_TESTS = (np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal)
_WALKS_AT_ONCE = 1 << 16
_TABLES: dict[str, DTypeLike] = {
    **dict.fromkeys(("roots", "children", "features", "member_branches"), np.int32),
    **dict.fromkeys(("leaf_starts", "leaf_targets"), np.int32),
    **dict.fromkeys(("thresholds", "member_values", "leaf_weights"), np.float64),
    "modes": np.uint8,
    "missing": bool,
}


def forest_shape(x: Tensor, *, features: Array, targets: int, **_: Any) -> Shape:
    rows, columns = expect_rank(x, "the input", 2)
    if isinstance(columns, int) and columns <= (last := features.max(initial=-1)):
        raise ModelError(f"the input has {columns} features, and the trees read feature {last}")
    return rows, targets


def forest_type(x: Tensor, *, targets: int, **tables: Any) -> DType:
    """Checks the tables too, since a type rule runs once and a shape rule for every new shape."""
    expect_positive(targets=targets)
    for name, dtype in _TABLES.items():
        table, rank = tables[name], 2 if name == "children" else 1
        if table.dtype != dtype or table.ndim != rank:
            raise ModelError(f"{name} must be an array of {np.dtype(dtype)} and of rank {rank}")
    branches, starts = len(tables["children"]), tables["leaf_starts"]
    weights, leaves = len(tables["leaf_weights"]), len(starts) - 1
    for name, length, low, end in (
        ("roots", None, -leaves, branches),
        ("children", 2 * branches, -leaves, branches),
        ("features", branches, 0, np.inf),
        ("thresholds", branches, None, None),
        ("modes", branches, 0, len(MODES)),
        ("missing", branches, 0, 2),
        ("member_branches", len(tables["member_values"]), 0, branches),
        ("leaf_starts", None, 0, weights + 1),
        ("leaf_targets", weights, 0, targets),
    ):
        table = tables[name]
        if length not in (None, table.size):
            raise ModelError(f"the trees have {table.size} {name}, and need {length}")
        if low is not None and ((table < low) | (table >= end)).any():
            raise ModelError(f"one of the trees' {name} is out of range")
    if (np.diff(starts) < 0).any() or _has_cycle(tables["children"]):
        raise ModelError("the nodes do not form trees")
    return float_type(x)


def _has_cycle(children: Array) -> bool:
    parents = np.bincount(children[children >= 0], minlength=len(children))
    ready = np.flatnonzero(parents == 0)
    while ready.size:
        reached = children[ready]
        reached = reached[reached >= 0]
        np.subtract.at(parents, reached, 1)
        ready = np.unique(reached[parents[reached] == 0])
    return bool(parents.any())


@operator("Forest", shape=forest_shape, dtype=forest_type, traits=(ROW_BY_ROW, JUMPS))
def forest(
    x: Array,
    *,
    roots: Array,
    children: Array,
    features: Array,
    thresholds: Array,
    modes: Array,
    missing: Array,
    member_branches: Array,
    member_values: Array,
    leaf_starts: Array,
    leaf_targets: Array,
    leaf_weights: Array,
    targets: int,
    aggregate: Literal["SUM", "MIN", "MAX"] = "SUM",
) -> Array:
    members = member_branches + 1j * member_values
    used_modes = np.flatnonzero(np.bincount(modes))

    def passes(values: Array, branches: Array) -> Array:
        result = np.isnan(values) & missing[branches]
        for mode in used_modes:
            if mode < len(_TESTS):
                holds = _TESTS[mode](values, thresholds[branches])
            else:
                holds = np.isin(branches + 1j * values, members)
            result |= holds & (modes[branches] == mode)
        return result

    def find_leaves(rows: Array) -> Array:
        """For each row, and within it for each tree, the leaf that it falls into."""
        at = np.tile(roots, len(rows))
        walking = np.flatnonzero(at >= 0)
        while walking.size:
            branches = at[walking]
            values = rows[walking // len(roots), features[branches]].astype(np.float64)
            at[walking] = children[branches, passes(values, branches).view(np.uint8)]
            walking = walking[at[walking] >= 0]
        return ~at

    combine = {"SUM": np.add, "MIN": np.fmin, "MAX": np.fmax}[aggregate]
    y = np.full(len(x) * targets, 0.0 if aggregate == "SUM" else np.nan)
    step = max(1, _WALKS_AT_ONCE // max(1, len(roots)))
    for first in range(0, len(x), step):
        leaves = find_leaves(x[first : first + step])
        counts = leaf_starts[leaves + 1] - leaf_starts[leaves]
        walks = np.repeat(np.arange(len(leaves)), counts)
        entries = np.arange(len(walks)) + (leaf_starts[leaves] - (counts.cumsum() - counts))[walks]
        cells = (first + walks // len(roots)) * targets + leaf_targets[entries]
        combine.at(y, cells, leaf_weights[entries])
    if aggregate != "SUM":
        y[np.isnan(y)] = 0
    return y.reshape(len(x), targets).astype(x.dtype)
