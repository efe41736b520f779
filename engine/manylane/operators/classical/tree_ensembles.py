"""ONNX's three encodings of tree ensembles, each expanded into a Forest and its last steps."""

from __future__ import annotations

import typing
from typing import Any, Literal

import numpy as np

from manylane.derivations import as_array
from manylane.errors import ModelError, UnsupportedError
from manylane.graph import Array, Tensor
from manylane.operators.classical.forest import MODES
from manylane.operators.classical.predictors import (
    Integers,
    Strings,
    Transform,
    Weights,
    as_rows,
    best_label,
    labels_of,
    transformed,
    two_sided,
)
from manylane.operators.composite import Results, composite
from manylane.operators.elements import FLOATS, INTEGERS, family
from manylane.operators.emitter import Emitter, integers


@composite("ai.onnx.ml.TreeEnsemble")
def tree_ensemble(
    emit: Emitter,
    x: Tensor,
    *,
    leaf_targetids: Integers,
    leaf_weights: Array,
    n_targets: int,
    nodes_falseleafs: Integers,
    nodes_falsenodeids: Integers,
    nodes_featureids: Integers,
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_trueleafs: Integers,
    nodes_truenodeids: Integers,
    tree_roots: Integers,
    aggregate_function: Literal[0, 1, 2, 3] = 1,
    membership_values: Array | None = None,
    nodes_hitrates: Array | None = None,
    nodes_missing_value_tracks_true: Integers = (),
    post_transform: Literal[0, 1, 2, 3, 4] = 0,
) -> Tensor:
    lists = nodes_falsenodeids, nodes_truenodeids, nodes_falseleafs, nodes_trueleafs
    if len({*map(len, lists)}) > 1 or {nodes_modes.ndim, nodes_splits.ndim, leaf_weights.ndim} != {
        1
    }:
        raise ModelError("the lists that describe its nodes differ in length")
    children, is_leaf = integers(lists[:2], np.int32).T, np.array(lists[2:], bool).T
    members = _numbers((), membership_values)
    ends_set = np.isnan(members)
    modes = _numbers((), nodes_modes).clip(-1, len(MODES)).astype(np.int8)
    owners = np.flatnonzero(modes == MODES.index("BRANCH_MEMBER")).astype(np.int32)
    if (sets := ends_set.cumsum()[~ends_set]).max(initial=-1) >= len(owners):
        raise ModelError("membership_values has more sets than there are nodes to test them")
    tables = {
        "roots": integers(tree_roots, np.int32),
        "children": np.ascontiguousarray(np.where(is_leaf, ~children, children)),
        "features": integers(nodes_featureids, np.int32),
        "thresholds": _numbers((), nodes_splits),
        "modes": modes.astype(np.uint8),
        "missing": np.array(nodes_missing_value_tracks_true or [0] * len(children), bool),
        "member_branches": owners[sets],
        "member_values": members[~ends_set],
        "leaf_starts": np.arange(len(leaf_targetids) + 1, dtype=np.int32),
        "leaf_targets": integers(leaf_targetids, np.int32),
        "leaf_weights": _numbers((), leaf_weights),
    }
    aggregate = ("AVERAGE", "SUM", "MIN", "MAX")[aggregate_function]
    scores = _scores(emit, x, tables, n_targets, aggregate)
    return transformed(emit, scores, typing.get_args(Transform)[post_transform])


def _tables(
    leaf_trees: Integers,
    leaf_nodes: Integers,
    leaf_targets: Integers,
    leaf_weights: Array,
    *,
    nodes_treeids: Integers,
    nodes_nodeids: Integers,
    nodes_modes: Strings,
    nodes_featureids: Integers,
    nodes_falsenodeids: Integers,
    nodes_truenodeids: Integers,
    nodes_hitrates: Weights = (),
    nodes_hitrates_as_tensor: Array | None = None,
    nodes_missing_value_tracks_true: Integers = (),
    nodes_values: Weights = (),
    nodes_values_as_tensor: Array | None = None,
) -> dict[str, Array]:
    """A Forest's tables, from lists in which a node is known by its tree's id and its own."""
    codes = {mode: code for code, mode in enumerate((*MODES[:-1], "LEAF"))}
    if unknown := set(nodes_modes) - set(codes):
        raise UnsupportedError(f"tree nodes of mode {', '.join(sorted(unknown))}")
    thresholds = _numbers(nodes_values, nodes_values_as_tensor)
    missing = nodes_missing_value_tracks_true or [0] * len(nodes_modes)
    per_node = [nodes_treeids, nodes_nodeids, nodes_featureids, nodes_falsenodeids]
    per_node += [nodes_truenodeids, missing, [codes[mode] for mode in nodes_modes]]
    per_weight = (leaf_trees, leaf_nodes, leaf_targets)
    if {*map(len, per_node)} != {len(thresholds)} or {*map(len, per_weight)} != {len(leaf_weights)}:
        raise ModelError("the lists that describe its nodes differ in length")
    if not nodes_modes:
        raise ModelError("it has no nodes")
    trees, ids, features, if_false, if_true, tracks, modes = integers(per_node, np.int32)
    branches = modes != codes["LEAF"]
    references = np.where(branches, branches.cumsum() - 1, -(~branches).cumsum()).astype(np.int32)
    keys = (trees.astype(np.int64) << 32) + ids
    order = keys.argsort()

    def find(tree_ids: Array | Integers, node_ids: Array | Integers) -> Array:
        wanted = (np.array(tree_ids, np.int64) << 32) + np.array(node_ids, np.int64)
        found = order[np.searchsorted(keys[order], wanted).clip(max=len(keys) - 1)]
        if (keys[found] != wanted).any():
            raise ModelError("it refers to a node that does not exist")
        return references[found]

    owners = ~find(leaf_trees, leaf_nodes)
    by_leaf = owners.argsort(kind="stable")
    leaf_starts = np.searchsorted(owners[by_leaf], np.arange((~branches).sum() + 1))
    return {
        "roots": references[np.sort(np.unique(trees, return_index=True)[1])],
        "children": np.stack(
            [find(trees[branches], to[branches]) for to in (if_false, if_true)], 1
        ),
        "features": features[branches],
        "thresholds": thresholds[branches],
        "modes": modes[branches].astype(np.uint8),
        "missing": tracks[branches].astype(bool),
        "member_branches": np.zeros(0, np.int32),
        "member_values": np.zeros(0),
        "leaf_starts": leaf_starts.astype(np.int32),
        "leaf_targets": integers(leaf_targets, np.int32)[by_leaf],
        "leaf_weights": leaf_weights[by_leaf],
    }


@composite("ai.onnx.ml.TreeEnsembleRegressor", like=_tables)
def tree_regressor(
    emit: Emitter,
    x: Tensor,
    *,
    n_targets: int,
    target_ids: Integers,
    target_nodeids: Integers,
    target_treeids: Integers,
    aggregate_function: Literal["AVERAGE", "SUM", "MIN", "MAX"] = "SUM",
    base_values: Weights = (),
    base_values_as_tensor: Array | None = None,
    post_transform: Transform = "NONE",
    target_weights: Weights = (),
    target_weights_as_tensor: Array | None = None,
    **attributes: Any,
) -> Tensor:
    weights = _numbers(target_weights, target_weights_as_tensor)
    tables = _tables(target_treeids, target_nodeids, target_ids, weights, **attributes)
    scores = _scores(emit, _as_floats(emit, x), tables, n_targets, aggregate_function)
    scores = _rebased(emit, scores, _numbers(base_values, base_values_as_tensor))
    return transformed(emit, scores, post_transform)


@composite("ai.onnx.ml.TreeEnsembleClassifier", like=_tables)
def tree_classifier(
    emit: Emitter,
    x: Tensor,
    *,
    class_ids: Integers,
    class_nodeids: Integers,
    class_treeids: Integers,
    base_values: Weights = (),
    base_values_as_tensor: Array | None = None,
    class_weights: Weights = (),
    class_weights_as_tensor: Array | None = None,
    classlabels_int64s: Integers = (),
    classlabels_strings: Strings = (),
    post_transform: Transform = "NONE",
    **attributes: Any,
) -> Results:
    labels = labels_of(classlabels_int64s, classlabels_strings)
    weights = _numbers(class_weights, class_weights_as_tensor)
    base = _numbers(base_values, base_values_as_tensor)
    # Exporters give a binary model one score: a probability, or a margin if it can be negative.
    binary = len(labels) == 2 and len(set(class_ids)) == 1
    columns = [0] * len(class_ids) if binary else class_ids
    tables = _tables(class_treeids, class_nodeids, columns, weights, **attributes)
    scores = _scores(emit, _as_floats(emit, x), tables, 1 if binary else len(labels), "SUM")
    scores = _rebased(emit, scores, base[-1:] if binary else base)
    if binary:
        is_probability = post_transform == "NONE" and (weights >= 0).all()
        scores = two_sided(emit, scores, float(is_probability))
    return best_label(emit, scores, labels), transformed(emit, scores, post_transform)


def _numbers(listed: Weights, tensor: Array | None) -> Array:
    if tensor is not None and family(tensor.dtype) not in (FLOATS, INTEGERS):
        raise ModelError(f"one of its tables holds {tensor.dtype}, and must hold numbers")
    return as_array(listed if tensor is None else tensor, np.float64).ravel()


def _as_floats(emit: Emitter, x: Tensor) -> Tensor:
    return as_rows(emit, x, np.float64 if x.dtype == np.float64 else np.float32)


def _scores(emit: Emitter, x: Tensor, tables: dict[str, Array], count: int, how: str) -> Tensor:
    y = emit("Forest", x, targets=count, aggregate="SUM" if how == "AVERAGE" else how, **tables)
    return emit("Div", y, float(len(tables["roots"]))) if how == "AVERAGE" else y


def _rebased(emit: Emitter, scores: Tensor, base: Array) -> Tensor:
    if base.any():
        scores = emit("Add", scores, base.astype(scores.dtype))
    return emit.cast(scores, np.float32)
