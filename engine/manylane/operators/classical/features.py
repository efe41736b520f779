"""ai.onnx.ml's preprocessing: scaling, imputing, and conversions to and from maps."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from manylane.derivations import as_array
from manylane.errors import ModelError
from manylane.graph import Array, DType, Shape, Tensor
from manylane.graph.dims import differ, unknown
from manylane.limits import MAX_STRINGS
from manylane.operators.checks import expect_rank
from manylane.operators.classical.predictors import (
    Floats,
    Integers,
    Strings,
    Weights,
    as_rows,
    labels_of,
)
from manylane.operators.composite import composite
from manylane.operators.definition import one_tensor, operator, tabled
from manylane.operators.elements import FLOATS, INTEGERS, REALS, family
from manylane.operators.emitter import Emitter


@composite("ai.onnx.ml.Scaler")
def scaler(
    emit: Emitter, x: Tensor, *, offset: Weights = (0.0,), scale: Weights = (1.0,)
) -> Tensor:
    x = emit.cast(x, np.float64 if x.dtype == np.float64 else np.float32)
    y = emit("Mul", emit("Sub", x, as_array(offset, x.dtype)), as_array(scale, x.dtype))
    return emit.cast(y, np.float32)


@composite("ai.onnx.ml.Normalizer")
def normalizer(emit: Emitter, x: Tensor, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Tensor:
    x = emit.cast(x, np.float32)
    if norm == "MAX":
        size = emit("ReduceMax", x, [-1])
    elif norm == "L1":
        size = emit("ReduceSum", emit("Abs", x), [-1])
    else:
        size = emit("Sqrt", emit("ReduceSum", emit("Mul", x, x), [-1]))
    return emit("Div", x, emit("Where", emit("Equal", size, 0.0), 1.0, size))


@composite("ai.onnx.ml.Binarizer")
def binarizer(emit: Emitter, x: Tensor, *, threshold: float = 0.0) -> Tensor:
    real = emit.cast(x, np.float64) if x.dtype.kind in "iu" else x
    return emit.cast(emit("Greater", real, threshold), x.dtype)


@composite("ai.onnx.ml.Imputer")
def imputer(
    emit: Emitter,
    x: Tensor,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Integers = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    if bool(imputed_value_floats) == bool(imputed_value_int64s):
        raise ModelError("it needs either imputed_value_floats or imputed_value_int64s")
    if family(x.dtype) not in (FLOATS, INTEGERS):
        raise ModelError(f"its input is {x.dtype}, and must hold numbers")
    replaced = replaced_value_float if imputed_value_floats else replaced_value_int64
    gap = np.array(replaced).astype(x.dtype)
    gaps = emit("IsNaN", x) if math.isnan(replaced) else emit("Equal", x, gap)
    return emit(
        "Where", gaps, np.array(imputed_value_floats or imputed_value_int64s).astype(x.dtype), x
    )


@composite("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(emit: Emitter, x: Tensor, indices: Tensor) -> Tensor:
    return emit("Gather", as_rows(emit, x, x.dtype), emit("Reshape", indices, [-1]), axis=-1)


@composite("ai.onnx.ml.FeatureVectorizer")
def feature_vectorizer(emit: Emitter, *inputs: Tensor, inputdimensions: Integers) -> Tensor:
    if len(inputs) != len(inputdimensions):
        raise ModelError(f"it has {len(inputs)} inputs and {len(inputdimensions)} inputdimensions")
    parts = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        part = emit("Flatten", as_rows(emit, x))
        if part.shape is None or part.dims[1] != width:
            part = emit("Slice", emit("Pad", part, [0, 0, 0, width]), [0], [width], [1])
        parts.append(part)
    return emit("Concat", *parts, axis=1)


def zip_map_type(x: Tensor, *, classlabels_int64s: Integers, classlabels_strings: Strings) -> type:
    count = len(labels_of(classlabels_int64s, classlabels_strings))
    if x.shape is not None and differ(expect_rank(x, "the input", 1, 2)[-1], count):
        raise ModelError(f"it has {count} labels for scores of shape {list(x.dims)}")
    return np.float32


@tabled("ai.onnx.ml.ZipMap", one_tensor, dtype=zip_map_type, kind="sequence", takes=(REALS,))
def zip_map(
    *, classlabels_int64s: Integers = (), classlabels_strings: Strings = ()
) -> Callable[[Array], list[dict[Any, float]]]:
    labels: Sequence[Any] = classlabels_strings or classlabels_int64s
    first, second, *_ = *labels, None, None
    count, blank, columns = len(labels), dict.fromkeys(labels, 0.0), [*enumerate(labels)]

    def as_maps(x: Array) -> list[dict[Any, float]]:
        shape, maps = x.shape, []
        if len(shape) not in (1, 2) or shape[-1] != count:
            raise ModelError(f"it has {count} labels for scores of shape {list(shape)}")
        rows = x.tolist() if len(shape) == 2 else [x.tolist()]
        if count == 2:  # Most classifiers have two, and a literal is several times as quick.
            for a, b in rows:
                maps.append({first: a, second: b})
            return maps
        for row in rows:
            maps.append(scores := blank.copy())
            for column, label in columns:
                scores[label] = row[column]
        return maps

    return as_maps


def map_values_shape(_: Tensor, *, keys: Array, **__: Any) -> Shape:
    return 1, keys.size


def _one_map(x: Mapping[Any, Any]) -> None: ...


@tabled("MapValues", _one_map, shape=map_values_shape, dtype=lambda _, keys, dtype: dtype)
def map_values(*, keys: Array, dtype: DType) -> Callable[[Mapping[Any, Any]], Array]:
    """A row of a map's values for `keys`, with zeros or empty strings for those that it lacks."""
    listed = keys.ravel().tolist()
    columns = {key: column for column, key in enumerate(listed)}
    has_repeats = len(columns) < len(listed)
    sources = np.array([columns[key] for key in listed]) if has_repeats else slice(None)

    def as_row(x: Mapping[Any, Any]) -> Array:
        row = np.full((1, keys.size), "" if dtype == np.object_ else 0, dtype)
        known = [key for key in x if key in columns]
        row[:, [columns[key] for key in known]] = _row([x[key] for key in known], dtype)
        return row[:, sources]

    return as_row


def _row(values: list[Any], dtype: DTypeLike) -> Array:
    """A map's values are the caller's own objects, which nothing has checked yet."""
    try:
        row = np.array([values], dtype).reshape(1, len(values))
    except (OverflowError, TypeError, ValueError) as error:
        raise ModelError(f"the map's values are not each one {np.dtype(dtype)}: {error}") from None
    if row.dtype.hasobject and not all(isinstance(value, str) for value in values):
        raise ModelError("the map's values must be strings")
    return row


@composite("ai.onnx.ml.DictVectorizer")
def dict_vectorizer(
    emit: Emitter, x: Tensor, *, int64_vocabulary: Integers = (), string_vocabulary: Strings = ()
) -> Tensor:
    return emit("MapValues", x, keys=labels_of(int64_vocabulary, string_vocabulary), dtype=x.dtype)


def cast_map_shape(_: Tensor, *, map_form: str, max_map: int, **__: Any) -> Shape:
    if map_form == "SPARSE" and max_map > MAX_STRINGS:
        raise ModelError(f"max_map is past the limit of {MAX_STRINGS:,}")
    return 1, unknown() if map_form == "DENSE" else max_map


_CASTS = {"TO_FLOAT": np.float32, "TO_INT64": np.int64, "TO_STRING": np.object_}


@operator(
    "ai.onnx.ml.CastMap", outline=cast_map_shape, dtype=lambda _, cast_to, **__: _CASTS[cast_to]
)
def cast_map(
    x: Mapping[int, Any],
    *,
    cast_to: Literal["TO_FLOAT", "TO_INT64", "TO_STRING"] = "TO_FLOAT",
    map_form: Literal["DENSE", "SPARSE"] = "DENSE",
    max_map: int = 1,
) -> Array:
    if not all(isinstance(key, Integral) for key in x):
        raise ModelError("the map's keys must be integers")
    values = [x.get(key, 0) for key in (sorted(x) if map_form == "DENSE" else range(max_map))]
    if cast_to == "TO_STRING":
        return _row([*map(str, values)], object)
    return _row(values, np.float64).astype(_CASTS[cast_to])
