"""What the fuzzer damages: model files, and ONNX's node cases, which bring their own inputs."""

from __future__ import annotations

import re
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import onnx
from mutations import Mutator, change_array, converted, mutator
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

Feeds = dict[str, Any]

_LARGEST_CASE = 100_000
"""In bytes, inputs included."""
_ELEMENT_TYPES = [helper.tensor_dtype_to_np_dtype(each) for each in helper.get_all_tensor_dtypes()]
_COMMON_TYPES = [np.dtype(code) for code in "?bBiqQefdO"]


class File:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.name = path.name
        self.cost = path.stat().st_size + 50_000
        """The time that a copy takes, in the bytes that a load would read meanwhile."""

    @cached_property
    def mutator(self) -> Mutator:
        return mutator(self._path.read_bytes())

    def damaged(self, rng: Random) -> tuple[bytes, Feeds]:
        return self.mutator.mutate(rng), {}


class NodeCase:
    def __init__(self, case: Any) -> None:
        self._model = case.model
        names = [each.name for each in case.model.graph.input]
        self._feeds = dict(zip(names, map(_plain, case.data_sets[0][0]), strict=True))
        self.name = f"{case.name}.onnx"
        self.size = case.model.ByteSize() + sum(
            getattr(each, "nbytes", 0) for each in self._feeds.values()
        )
        self.cost = 50_000 * len(case.model.graph.node) + self.size

    def damaged(self, rng: Random) -> tuple[bytes, Feeds]:
        """Inputs are changed and declared anew, so that the damage gets past the first check."""
        model, feeds = onnx.ModelProto(), dict(self._feeds)
        model.CopyFrom(self._model)
        arrays = [name for name, value in feeds.items() if isinstance(value, np.ndarray)]
        changes = rng.choice((0, 0, 1, 1, 1, 2, 3)) if arrays else 0
        for _ in range(changes):
            name = rng.choice(arrays)
            if rng.random() < 0.25:
                _retype(feeds, name, rng)
            else:
                feeds[name] = change_array(feeds[name], rng)
        constant, vague = rng.choice((0, 0, 0.5, 1)), rng.choice((0, 0.5, 1))
        for declared in model.graph.input:
            if declared.name not in arrays or not declared.type.HasField("tensor_type"):
                continue
            _declare(declared, feeds[declared.name], rng if rng.random() < vague else None)
            if rng.random() < constant:
                tensor = numpy_helper.from_array(feeds[declared.name], declared.name)
                model.graph.initializer.append(tensor)
        data = model.SerializeToString()
        return mutator(data).mutate(rng) if not changes or rng.random() < 0.3 else data, feeds


def node_cases(pattern: str) -> list[NodeCase]:
    """The small ones in whose names `pattern` is found."""
    with np.errstate(all="ignore"):
        named = [case for case in load_model_tests(kind="node") if re.search(pattern, case.name)]
    return [case for case in map(NodeCase, named) if case.size <= _LARGEST_CASE]


def _retype(feeds: Feeds, name: str, rng: Random) -> None:
    """One input gets another element type, and often all those that shared its old one."""
    old, new = feeds[name].dtype, rng.choice(rng.choice((_COMMON_TYPES, _ELEMENT_TYPES)))
    for each in feeds if rng.random() < 0.6 else [name]:
        if isinstance(feeds[each], np.ndarray) and feeds[each].dtype == old:
            feeds[each] = converted(feeds[each], new)


def _declare(declared: onnx.ValueInfoProto, array: Any, vague: Random | None) -> None:
    shape: Any = list(array.shape)
    if vague:
        shape = [vague.choice((dim, None, None)) for dim in shape] if vague.random() < 0.7 else None
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    declared.CopyFrom(helper.make_tensor_value_info(declared.name, element, shape))


def _plain(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        value = numpy_helper.to_array(value)
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if value is None or isinstance(value, dict):
        return value
    value = np.asarray(value)
    return value.astype(object) if value.dtype.kind == "U" else value
