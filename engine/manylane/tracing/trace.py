"""A trace: operations in order, and the conditions under which they mean anything.

Python's `if` on a word is answered in one of two ways. Inside `branching`, both sides are run, and
their results are merged by `where`. Anywhere else the trace takes one side and adds a *guard*: a
request that fails the guard needs another trace.
"""

from __future__ import annotations

import contextvars
import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from manylane.errors import ModelError
from manylane.tracing import operations as op
from manylane.tracing.word import HIGHEST, LOWEST, Word, is_word, no, single, where

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_BRANCHES = 200
_current: contextvars.ContextVar[Trace] = contextvars.ContextVar("trace")


class Undecided(Exception):
    """The code needs the value of a word, and there is no request to take it from."""


class Check(NamedTuple):
    """`condition` must hold. If it does not, `message` says why; a guard has none."""

    condition: Any
    message: str | None
    place: str


class _Outcome(NamedTuple):
    """Of some branches: their merged result, unless all raise, and the ways in which they raise."""

    results: tuple[Any, ...]
    failures: list[tuple[Any, str]]


class _Path:
    """One run through code that branches. It follows `script`, and then takes the true sides."""

    def __init__(self, script: Sequence[bool]) -> None:
        self.script = script
        self.conditions: list[Word] = []
        self.truths: dict[int, bool] = {}

    def take(self, condition: Word, truth: bool | None = None) -> bool:
        if truth is None:
            truth = len(self.conditions) >= len(self.script) or self.script[len(self.conditions)]
        self.conditions.append(condition)
        self.truths[condition.index] = truth
        return truth

    def turns_not_taken(self) -> list[list[bool]]:
        """The scripts that lead to all other paths which begin with this one's script."""
        ends = range(len(self.script), len(self.conditions))
        return [[*self.script, *[True] * (end - len(self.script)), False] for end in ends]


class Trace:
    """Guards follow `script`, or else the `sample`, which is a value for each argument.

    `place` is for its user to set, and names what later checks belong to. `mask` is the condition
    under which the code that is running now counts.
    """

    def __init__(self, script: Sequence[bool] = (), sample: Sequence[Any] | None = None) -> None:
        self.words: list[Word] = []
        self.checks: list[Check] = []
        self.place = ""
        self.mask: Any = True
        self.path = _Path(script)
        self._branch: _Path | None = None
        self._branches = 0
        self._recorded: dict[Hashable, Word] = {}
        self.results: dict[Hashable, Any] = {}
        self._outcomes: dict[Hashable, _Outcome] = {}
        self._values = None if sample is None else list(sample)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def argument(self, bounds: tuple[int, int] | None) -> Any:
        """The next of the numbers that a request gives. All come before any operation."""
        return self.record(op.ARGUMENT, (len(self.words),), bounds)

    def record(self, code: int, operands: tuple[Any, ...], bounds: tuple[int, int] | None) -> Word:
        key = code, bounds is None, *[x.key if type(x) is Word else x for x in operands]
        if (word := self._recorded.get(key)) is None:
            word = self._recorded[key] = Word(self, len(self.words), code, operands, bounds)
            self.words.append(word)
        return word

    def decide(self, condition: Word) -> bool:
        for path in filter(None, (self.path, self._branch)):
            if condition.index in path.truths:
                return path.truths[condition.index]
        if self._branch:
            return self._branch.take(condition)
        truth = None if self._values is None else bool(self._value(condition))
        truth = self.path.take(condition, truth)
        self.checks.append(Check(condition if truth else no(condition), None, self.place))
        return truth

    def pin(self, word: Word) -> Any:
        if self._values is None:
            raise Undecided
        value = self._value(word)
        self.checks.append(Check(word == value if value == value else word != word, None, ""))
        return value

    def require(self, condition: Any, message: Callable[[], str]) -> None:
        condition = where(self.mask, condition != 0, True)
        if not is_word(condition):
            if not condition:
                raise ModelError(message())
            return
        opposite = no(condition)
        if self.path.truths.get(condition.index) is not True:
            self.path.truths |= {condition.index: True, opposite.index: False}  # type: ignore[attr-defined]
            self.checks.append(Check(condition, message(), self.place))

    def branching(self, function: Callable[[], T], key: Hashable) -> T:
        if self._branch:
            return function()
        if key is None or (outcome := self._outcomes.get(key)) is None:
            try:
                self._branches = 0
                outcome = self._outcomes[key] = self._explore(function, [])
            except _Unmergeable:
                return function()
        for failure, message in outcome.failures:
            self.require(no(failure), message.__str__)
        if not outcome.results:
            raise ModelError(outcome.failures[-1][1])
        return outcome.results[0]

    def _explore(self, function: Callable[[], Any], script: list[bool]) -> _Outcome:
        self._branches += 1
        if self._branches > _MOST_BRANCHES:
            raise _Unmergeable
        path = self._branch = _Path(script)
        try:
            outcome = _Outcome((function(),), [])
        except ModelError as error:
            outcome = _Outcome((), [(True, str(error))])
        finally:
            self._branch = None
        for other in reversed(path.turns_not_taken()):
            condition = path.conditions[len(other) - 1]
            outcome = _merge(condition, outcome, self._explore(function, other))
        return outcome

    def _value(self, word: Word) -> Any:
        values = self._values
        assert values is not None
        for each in self.words[len(values) : word.index + 1]:
            value = _MEANINGS[each.code](
                *[values[x.index] if is_word(x) else x for x in each.operands]
            )
            values.append(value if each.is_real else min(max(value, LOWEST), HIGHEST))
        return values[word.index]


class _Unmergeable(Exception):
    """There are too many branches, or their results differ by more than numbers."""


def require(condition: Any, message: Callable[[], str]) -> None:
    """Refuses the requests for which `condition` does not hold."""
    if condition is not True:
        _current.get().require(condition, message)


def when(condition: Any) -> Iterator[None]:
    """`for _ in when(condition):` is an `if` whose body may be traced, and count only as it holds.

    Steps, checks and buffers that the body adds are masked. Its numbers are garbage where the
    condition does not hold, so choose among them with `where`.
    """
    condition = condition != 0
    if not is_word(condition):
        if condition:
            yield
        return
    trace = _current.get()
    outer = trace.mask
    trace.mask = outer & condition
    try:
        yield
    finally:
        trace.mask = outer


def branching(function: Callable[[], T], key: Hashable = None) -> T:
    """The result of a pure function that may use `if` on words, and raise `ModelError`.

    The result is numbers in tuples and lists. It is remembered by `key`, if there is one.
    """
    return _current.get().branching(function, key)


def remembered(function: Function) -> Function:
    """For a pure function of numbers and tuples, which a network's blocks will call alike."""

    @functools.wraps(function)
    def recall(*arguments: Any) -> Any:
        results, key = _current.get().results, (function, arguments)
        if key not in results:
            results[key] = function(*arguments)
        return results[key]

    return cast(Function, recall)


def _merge(condition: Word, ours: _Outcome, theirs: _Outcome) -> _Outcome:
    """The sides on which `condition` holds and does not."""
    sides = sorted(
        [(condition, ours), (no(condition), theirs)], key=lambda side: bool(side[1].results)
    )
    (first, early), (second, late) = sides
    failures = [(first & failure, message) for failure, message in early.failures]
    if not early.results:  # whoever passes those checks is on the other side
        return _Outcome(late.results, failures + late.failures)
    if not _alike(ours.results, theirs.results):
        raise _Unmergeable
    failures += [(second & failure, message) for failure, message in late.failures]
    return _Outcome(where(condition, ours.results, theirs.results), failures)


def _alike(a: Any, b: Any) -> bool:
    if isinstance(a, tuple | list):
        return type(a) is type(b) and len(a) == len(b) and all(map(_alike, a, b))
    return a is b or (isinstance(a, int | float) and isinstance(b, int | float))


def _real_quotient(a: float, b: float) -> float:
    with np.errstate(all="ignore"):
        return float(np.float64(a) / b)


_MEANINGS: dict[int, Callable[..., Any]] = {
    **dict.fromkeys((op.ADD, op.REAL_ADD), operator.add),
    **dict.fromkeys((op.MULTIPLY, op.REAL_MULTIPLY), operator.mul),
    **dict.fromkeys((op.LESS, op.REAL_LESS), operator.lt),
    **dict.fromkeys((op.EQUAL, op.REAL_EQUAL), operator.eq),
    op.SUBTRACT: operator.sub,
    op.DIVIDE: lambda a, b: b and a // b,
    op.MINIMUM: min,
    op.MAXIMUM: max,
    op.WHERE: where,
    op.REAL_DIVIDE: _real_quotient,
    op.TO_REAL: float,
    op.FLOOR: lambda a: math.floor(a) if math.isfinite(a) else 0,
    op.SINGLE: single,
    op.SINGLE_BITS: lambda a: int(np.float32(single(a)).view(np.uint32)),
}
