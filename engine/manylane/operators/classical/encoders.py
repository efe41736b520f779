"""Looking values up in tables: encoders of labels and of categories."""

from __future__ import annotations

from collections.abc import Callable
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from manylane.errors import ModelError
from manylane.graph import Array, Shape, Tensor
from manylane.operators.classical.predictors import Floats, Integers, Strings, labels_of
from manylane.operators.composite import composite
from manylane.operators.definition import always, one_tensor, same_shape, tabled
from manylane.operators.elements import REALS, Elements, family
from manylane.operators.emitter import Emitter
from manylane.operators.traits import ELEMENTWISE, JUMPS


def _finder(keys: Array) -> Callable[[Array], Array]:
    """Makes a function that gives where each element is among `keys`, or -1, as a vector.

    NaN finds NaN, and the last of equal keys wins.
    """

    def without_nan(values: Array) -> list[Any]:
        return [value if value == value else None for value in values.ravel().tolist()]

    is_plain = keys.dtype.kind in "Oiub"
    get = {key: at for at, key in enumerate(keys.tolist() if is_plain else without_nan(keys))}.get

    def find(x: Array) -> Array:
        items = x.ravel().tolist() if is_plain else without_nan(x)
        return np.fromiter(map(get, items, repeat(-1)), np.int32, len(items))

    return find


def lookup_type(x: Tensor, *, keys: Array, values: Array, **_: Any) -> DTypeLike:
    if x.dtype.hasobject != keys.dtype.hasobject:
        raise ModelError("its input and its keys must both be strings, or both be numbers")
    if keys.ndim != 1 or values.shape != (keys.size + 1,):
        raise ModelError(f"it has {keys.size} keys and {values.size - 1} values")
    return values.dtype


@tabled("Lookup", one_tensor, shape=same_shape, dtype=lookup_type, traits=(ELEMENTWISE, JUMPS))
def lookup(*, keys: Array, values: Array, strict: int = 0) -> Callable[[Array], Array]:
    """The value of each element's key. Others get the last value, or if `strict` are refused."""
    find = _finder(keys)

    def look_up(x: Array) -> Array:
        positions = find(x)
        if strict and positions.min(initial=0) < 0:
            raise ModelError(f"element {positions.argmin()} is not one of the categories")
        return values.take(positions).reshape(x.shape)

    return look_up


def _texts(*texts: Array) -> None: ...


def intern_shapes(*texts: Tensor, **_: Any) -> list[Shape | None]:
    return [each.shape for each in texts]


@tabled("Intern", _texts, shape=intern_shapes, dtype=always(np.int32), takes=(Elements.STRINGS,))
def intern(*, words: Array) -> Callable[..., tuple[Array, ...]]:
    """For each input, the position of each of its strings among `words`, or -1."""
    find = _finder(words.ravel())
    return lambda *texts: tuple([find(x).reshape(x.shape) for x in texts])


def _given(tensor: Array | None, floats: Floats, integers: Integers, strings: Strings) -> Array:
    if tensor is not None:
        return tensor.ravel()
    return np.array(floats, np.float32) if floats else labels_of(integers, strings)


@composite("ai.onnx.ml.LabelEncoder")
def label_encoder(
    emit: Emitter,
    x: Tensor,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Array | None = None,
    keys_floats: Floats = (),
    keys_int64s: Integers = (),
    keys_strings: Strings = (),
    keys_tensor: Array | None = None,
    values_floats: Floats = (),
    values_int64s: Integers = (),
    values_strings: Strings = (),
    values_tensor: Array | None = None,
) -> Tensor:
    keys = _given(keys_tensor, keys_floats, keys_int64s, keys_strings)
    values = _given(values_tensor, values_floats, values_int64s, values_strings)
    default = {"O": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
    last = np.array(default).astype(values.dtype) if default_tensor is None else default_tensor
    if last.size != 1 or last.dtype.hasobject != values.dtype.hasobject:
        raise ModelError(f"default_tensor must be one value of {values.dtype}")
    return emit("Lookup", x, keys=keys, values=np.append(values, last.astype(values.dtype)))


@composite("ai.onnx.ml.CategoryMapper")
def category_mapper(
    emit: Emitter,
    x: Tensor,
    *,
    cats_int64s: Integers,
    cats_strings: Strings,
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Tensor:
    if x.dtype == np.object_:
        keys, values = np.array(cats_strings, object), np.array([*cats_int64s, default_int64])
    else:
        keys, values = np.array(cats_int64s), np.array([*cats_strings, default_string], object)
    return emit("Lookup", x, keys=keys, values=values)


@composite("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder(
    emit: Emitter,
    x: Tensor,
    *,
    cats_int64s: Integers = (),
    cats_strings: Strings = (),
    zeros: int = 1,
) -> Tensor:
    if family(x.dtype) not in (None, *REALS, Elements.STRINGS):
        raise ModelError(f"its input is {x.dtype}, and must hold numbers or strings")
    keys = labels_of(cats_int64s, cats_strings)
    columns = np.arange(len(keys), dtype=np.int32)
    values = np.append(columns, np.int32(-1))
    x = x if x.dtype.hasobject or keys.dtype.hasobject else emit.cast(x, np.int64)
    hot = emit("Lookup", x, keys=keys, values=values, strict=int(not zeros))
    return emit.cast(emit("Equal", emit("Unsqueeze", hot, [-1]), columns), np.float32)
