"""Recording how a compilation uses its weights, so that it can be repeated for other weights.

The compiler is given stand-ins for the weights. Whatever NumPy does with one is recorded as a
*step*. An array that results is a stand-in again. Any other result is something that the compiler
may branch on, so it is a *guard*: a replay must get the same, or it gives up. So are all shapes.

A stand-in is not an array and has no buffer, so there is no way to its values but through a step.
Code that knows nothing of this is thus still right. At worst it cannot be recorded: if it writes
weights into an array, say, or calls `np.asarray` on them. Marking it `@derivation` mends that.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from enum import Enum
from typing import Any, NamedTuple, ParamSpec, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

P = ParamSpec("P")
T = TypeVar("T")
Array: TypeAlias = NDArray[Any]
Keep: TypeAlias = Callable[[Array], Array]
Values: TypeAlias = list[Any]
"""`keep`, the weights, and the result of each step, for as long as they are needed."""

_MOST_PINNED = 8
"""Taking the values out of an array ties a script to them. Any more than this would be weights."""
_OBJECT_BYTES = 100
_FORM = frozenset({"dtype", "itemsize", "nbytes", "ndim", "shape", "size"})
_CONTENT = frozenset({"item", "tobytes", "tolist"})

_active: ContextVar[_Recording | None] = ContextVar("recording", default=None)


class Unrecordable(Exception):
    """Weights were used in a way that a replay could not repeat."""


def derivation(function: Callable[P, T]) -> Callable[P, T]:
    """Makes a pure function one step. Arrays may be among its arguments' lists and dicts too.

    It gives arrays, or a decision: None, a truth value, an integer or a member of an enum.
    """

    @functools.wraps(function)
    def step(*arguments: P.args, **keywords: P.kwargs) -> T:
        if recording := _active.get():
            return recording.apply(function, *arguments, **keywords)
        return function(*arguments, **keywords)

    return step


as_array: Callable[..., Array] = derivation(np.asarray)
"""`np.asarray`, which unlike most of NumPy does not ask a stand-in what to do."""


def record(
    build: Callable[[list[Array], Keep], object], weights: Sequence[Array]
) -> tuple[Script, Values]:
    """What `build` does with weights, and with a `keep` that stores an array and gives its twin.

    It may give stand-ins within lists, tuples, dicts and dataclasses. With the script comes what
    replaying it for these weights would give. Raises `Unrecordable`.
    """
    recording = _Recording(len(weights))
    token = _active.set(recording)
    try:
        stand_ins = [recording.wrap(each, place) for place, each in enumerate(weights, 1)]
        return recording.finish(build(stand_ins, recording.keep))
    finally:
        _active.reset(token)
        vars(recording).clear()  # It and its stand-ins refer to each other.


class _Hole(NamedTuple):
    """What differs between replays. It is filled from their `Values`."""

    fill: Callable[[Any], Any]


class _Step(NamedTuple):
    call: Callable[[Any], Any]
    form: object
    spent: list[int]


class Script(NamedTuple):
    """It holds no weights. Any number of threads may replay it, and share what has none in it."""

    steps: list[_Step]
    storing: list[_Step]
    result: Any
    nbytes: int

    def replay(self, weights: Sequence[Array]) -> Values | None:
        """What the steps make of these weights, or None if a guard fails."""
        values: Values = [None, *weights]
        try:
            with np.errstate(all="ignore"):
                for call, form, spent in self.steps:
                    values.append(call(values))
                    if _form(values[-1]) != form:
                        return None
                    for place in spent:
                        values[place] = None
        except Exception:  # A step that fails is a guard that fails. The compiler will say why.
            return None
        return values

    def finish(self, values: Values, keep: Keep) -> Any:
        """What `build` would have given. It uses up `values`."""
        values[0] = keep
        for call, _, spent in self.storing:
            values.append(call(values))
            for place in spent:
                values[place] = None
        return self.result.fill(values) if type(self.result) is _Hole else self.result


class _Recording:
    def __init__(self, weight_count: int) -> None:
        self._count = 1 + weight_count
        self._steps: list[_Step] = []
        self._last_readers: dict[int, _Step] = {}
        self._kept: list[Any] = []
        self._twins: dict[int, _Hole] = {}
        self._nbytes = 0
        self._failure: Exception | None = None

    def apply(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if not _has_stand_in((arguments, keywords)):
            return function(*arguments, **keywords)
        if _active.get() is not self:
            self._failure = Unrecordable("a stand-in is hidden among the arguments of a step")
            raise self._failure
        token = _active.set(None)
        try:
            read: dict[int, Any] = {}
            call = self._call(function, arguments, keywords, read)
            result = call(read)
            place = self._add(_Step(call, _form(result), []), read)
        except Exception as error:  # If the compiler caught it, that would be a decision unseen.
            self._failure = error
            raise
        finally:
            _active.reset(token)
        return self.wrap(result, place)

    def wrap(self, value: Any, place: int) -> Any:
        if type(value) in (list, tuple):
            whole = _StandIn(self, place, value)
            return type(value)(self.apply(operator.getitem, whole, at) for at in range(len(value)))
        if isinstance(value, np.ndarray):
            value = _read_only(value.view())  # or a change could reach its views unrecorded
        return _StandIn(self, place, value) if isinstance(value, np.ndarray | np.generic) else value

    def keep(self, array: Array) -> Array:
        """Storing comes last, so that a replay which gives up has stored nothing."""
        given: Any = array
        twin = _StandIn(self, given.place, given.value) if type(given) is _StandIn else given.view()
        self._kept.append(twin)
        return self._kept[-1]

    def finish(self, result: object) -> tuple[Script, Values]:
        if self._failure:
            raise Unrecordable("a step failed") from self._failure
        count, places, keep = len(self._steps), range(self._count), _StandIn(self, 0, None)
        stored: dict[int, Any] = {}
        for array in self._kept:
            read: dict[int, Any] = {}
            step = _Step(self._call(operator.call, (keep, array), {}, read), None, [])
            self._twins[id(array)] = _Hole(operator.itemgetter(self._add(step, read)))
            stored |= read
        read = {}
        pattern = self._pattern(result, read, in_records=True)
        for place, step in self._last_readers.items():
            if place not in read:
                step.spent.append(place)
        script = Script(self._steps[:count], self._steps[count:], pattern, self._nbytes)
        return script, [*map((stored | read).get, places)]

    def _add(self, step: _Step, read: dict[int, Any]) -> int:
        self._steps.append(step)
        self._last_readers.update(dict.fromkeys(read, step))
        self._nbytes += 8 * _OBJECT_BYTES + (len(step.form) if type(step.form) is bytes else 0)
        self._count += 1
        return self._count - 1

    def _call(
        self, function: Any, arguments: Any, keywords: dict[str, Any], read: dict[int, Any]
    ) -> Callable[[Any], Any]:
        make = lambda parts: function(*parts[:-1], **parts[-1])  # noqa: E731
        return _filler(make, [self._pattern(each, read) for each in (*arguments, keywords)])

    def _pattern(self, value: Any, read: dict[int, Any], in_records: bool = False) -> Any:
        """A `_Hole` if there are stand-ins in `value`, and else a copy that will not change."""
        make: Callable[[list[Any]], Any]
        kind = type(value)
        self._nbytes += _OBJECT_BYTES + (len(value) if kind in (str, bytes) else 0)
        if twin := self._twins.get(id(value)):
            return twin
        if kind is _StandIn:
            read[value.place] = value.value
            return _Hole(operator.itemgetter(value.place))
        if kind is np.ndarray:
            copy = value[*[slice(None if each else 1) for each in value.strides], ...].copy("K")
            self._nbytes += copy.nbytes + _OBJECT_BYTES * copy.size * copy.dtype.hasobject
            return (
                _read_only(copy)
                if copy.shape == value.shape
                else np.broadcast_to(copy, value.shape)
            )
        if kind in (list, tuple):
            make, parts = kind, value
        elif kind is dict:
            make, parts = functools.partial(_zipped, [*value]), value.values()
        elif in_records and dataclasses.is_dataclass(kind):
            make = functools.partial(_spread, kind)
            parts = [getattr(value, each.name) for each in dataclasses.fields(kind)]
        else:
            return value
        parts = [self._pattern(each, read, in_records) for each in parts]
        return _Hole(_filler(make, parts)) if _Hole in map(type, parts) else make(parts)


class _StandIn:
    """To `isinstance` it is the array, or the NumPy scalar, that it stands for."""

    __slots__ = ("place", "recording", "value")

    def __init__(self, recording: _Recording, place: int, value: Any) -> None:
        self.recording, self.place, self.value = recording, place, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # such as `__array_interface__`
            raise AttributeError(name)
        if name in _CONTENT:
            return getattr(self.pinned(), name)
        attribute = getattr(self.value, name)
        if callable(attribute):
            return functools.partial(self.recording.apply, getattr(type(self.value), name), self)
        return attribute if name in _FORM else self.recording.apply(getattr, self, name)

    def __array_function__(self, function: Any, _: object, arguments: Any, keywords: Any) -> Any:
        return self.recording.apply(function, *arguments, **keywords)

    def __array_ufunc__(self, ufunc: Any, method: str, *arguments: Any, **keywords: Any) -> Any:
        return self.recording.apply(getattr(ufunc, method), *arguments, **keywords)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.pinned(), dtype, copy=copy)

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator[Any]:
        return (self.recording.apply(operator.getitem, self, at) for at in range(len(self)))

    def pinned(self) -> Any:
        self.recording.apply(_bytes_of, self)
        return self.value


def _add_operators() -> None:
    def add(name: str, method: Callable[..., Any]) -> None:
        setattr(_StandIn, f"__{name}__", method)

    arithmetic = "add and floordiv lshift matmul mod mul or pow rshift sub truediv xor"
    others = "abs contains eq ge getitem gt invert le lt ne neg pos setitem"
    for name in arithmetic.split():
        f = getattr(operator, f"__{name}__")
        add(f"r{name}", lambda x, y, f=f: x.recording.apply(f, y, x))
        others += f" {name} i{name}"
    for name in f"{others} bool".split():
        f = getattr(operator, f"__{name}__", bool)
        add(name, lambda x, *ys, f=f: x.recording.apply(f, x, *ys))
    for f in (float, format, hash, operator.index, int, repr, round, str):
        add(f.__name__, lambda x, *ys, f=f: f(x.pinned(), *ys))


_add_operators()


def _has_stand_in(value: Any) -> bool:
    kind = type(value)
    if kind in (list, tuple, dict):
        return any(map(_has_stand_in, value.values() if kind is dict else value))
    return kind is _StandIn


def _filler(make: Callable[[list[Any]], Any], parts: list[Any]) -> Callable[[Any], Any]:
    holes = [(at, part.fill) for at, part in enumerate(parts) if type(part) is _Hole]

    def fill(values: Any) -> Any:
        filled = parts.copy()
        for at, each in holes:
            filled[at] = each(values)
        return make(filled)

    return fill


def _zipped(keys: list[Any], values: list[Any]) -> dict[Any, Any]:
    return dict(zip(keys, values, strict=True))


def _spread(kind: type, fields: list[Any]) -> Any:
    return kind(*fields)


def _form(result: Any) -> object:
    """All that the compiler can tell of a step's result without another step."""
    kind = type(result)
    if (kind is np.ndarray or isinstance(result, np.generic)) and not result.dtype.hasobject:
        return kind, result.dtype, result.shape
    if kind in (list, tuple):
        return [*map(_form, result)]
    if result is None or isinstance(result, int | bytes | Enum):
        return result
    raise Unrecordable(f"a step gives {kind.__name__}")


def _bytes_of(array: Array) -> bytes:
    if array.size > _MOST_PINNED and array.dtype != np.int64:  # which holds indices
        raise Unrecordable("the values of weights are taken out of their array")
    return array.tobytes()


def _read_only(array: Array) -> Array:
    array.flags.writeable = False
    return array
