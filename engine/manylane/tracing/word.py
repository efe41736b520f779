"""Numbers that stand for the result of an operation in a trace.

What can be told without their values is told at once, as a plain number: from the range that each
integer lies in, and by cancelling factors. An operation that the trace already has gives the same
word again, so a network's repeated blocks share their arithmetic.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any, Protocol, TypeVar

import numpy as np

from manylane.tracing import operations as op

T = TypeVar("T")

LOWEST, HIGHEST = -(1 << 63), (1 << 63) - 1
_MOST_FACTORS = 8


class Recorder(Protocol):
    """What a word needs of its trace."""

    def record(self, code: int, operands: tuple[Any, ...], bounds: tuple[int, int] | None) -> Word:
        """The word for an operation. A float has no `bounds`."""

    def decide(self, condition: Word) -> bool: ...

    def pin(self, word: Word) -> Any: ...


class Word:
    """An int, a truth value or a float. Code cannot tell it from one, even by `isinstance`.

    So a shape rule skips none of its checks. Asking for its truth or its value, as `if` and `range`
    do, makes the trace hold only for requests with the same answer, unless that happens inside
    `branching`. `where`, `minimum` and `maximum` choose without asking.
    """

    __slots__ = ("code", "factors", "high", "index", "is_real", "key", "low", "operands", "trace")
    __array_ufunc__ = None

    def __init__(
        self,
        trace: Recorder,
        index: int,
        code: int,
        operands: tuple[Any, ...],
        bounds: tuple[int, int] | None,
    ) -> None:
        self.trace, self.index, self.code, self.operands = trace, index, code, operands
        self.is_real, self.key = bounds is None, f"#{index}"
        self.low, self.high = bounds or (LOWEST, HIGHEST)
        self.factors: tuple[Word, ...] = (self,)
        """For a product of words, those words, in the order of their making."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float if self.is_real else int

    __hash__ = object.__hash__

    def __add__(self, other: Any) -> Any:
        return _add(self, _plain(other))

    def __mul__(self, other: Any) -> Any:
        return _multiply(self, _plain(other))

    def __sub__(self, other: Any) -> Any:
        return _subtract(self, _plain(other))

    def __rsub__(self, other: Any) -> Any:
        return _subtract(_plain(other), self)

    def __floordiv__(self, other: Any) -> Any:
        return _divide(self, _plain(other))

    def __rfloordiv__(self, other: Any) -> Any:
        return _divide(_plain(other), self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __truediv__(self, other: Any) -> Any:
        return _record(op.REAL_DIVIDE, None, real(self), real(other))

    def __rtruediv__(self, other: Any) -> Any:
        return _record(op.REAL_DIVIDE, None, real(other), real(self))

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return maximum(self, -self)

    def __floor__(self) -> Any:
        return _record(op.FLOOR, (LOWEST, HIGHEST), self) if self.is_real else self

    def __ceil__(self) -> Any:
        return -math.floor(-self)

    def __trunc__(self) -> Any:
        return where(self < 0, math.ceil(self), math.floor(self))

    def __round__(self) -> Any:
        """Unlike Python's, it rounds halves up."""
        return math.floor(self + 0.5)

    def __lt__(self, other: Any) -> Any:
        return _less(self, _plain(other))

    def __gt__(self, other: Any) -> Any:
        return _less(_plain(other), self)

    def __le__(self, other: Any) -> Any:
        return (self < other) | (self == other) if _is_real(self, other) else no(self > other)

    def __ge__(self, other: Any) -> Any:
        return (self > other) | (self == other) if _is_real(self, other) else no(self < other)

    def __eq__(self, other: Any) -> Any:
        return _equal(self, _plain(other)) if isinstance(other, _NUMBERS) else False

    def __ne__(self, other: Any) -> Any:
        is_same = self.high == 1 and self.low == 0 and type(other) is int and not other
        return self if is_same else no(self == other)

    def __and__(self, other: Any) -> Any:
        """Of truth values. If this one is false, `other` may be spoiled."""
        return where(self, other, False)

    def __or__(self, other: Any) -> Any:
        return where(self, True, other)

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__

    def __bool__(self) -> bool:
        condition = self != 0
        if not is_word(condition):
            return bool(condition)
        opposite = _negated(condition)
        return self.trace.decide(condition) if opposite is None else not opposite

    def __index__(self) -> int:
        return int(self.trace.pin(self))

    def __float__(self) -> float:
        return float(self.trace.pin(self))

    def __format__(self, specification: str) -> str:
        """A place in a message, for the value to be filled in when a check fails."""
        return f"\0{self.index}:{specification}\0"

    def __repr__(self) -> str:
        return format(self)


_REALS = (float, np.floating)
_NUMBERS = (Word, int, float, np.number, np.bool_)


def is_word(value: object) -> bool:
    return type(value) is Word


def surely(condition: Any) -> bool:
    """Whether `condition` holds for every request."""
    return type(condition) is not Word and bool(condition)


def no(condition: Any) -> bool:
    return condition == 0


def all_of(conditions: Iterable[Any]) -> bool:
    return functools.reduce(lambda a, b: a & (b != 0), conditions, True)


def any_of(conditions: Iterable[Any]) -> bool:
    return functools.reduce(lambda a, b: a | (b != 0), conditions, False)


def where(condition: Any, if_true: T, if_false: T) -> T:
    """One of two numbers, or of two equally nested tuples or lists of them."""
    a: Any = if_true
    b: Any = if_false
    if type(condition) is Word:
        condition = condition != 0
    if type(condition) is not Word or a is b:
        return if_true if a is b or condition else if_false
    if isinstance(a, tuple | list):
        parts = [where(condition, *pair) for pair in zip(a, b, strict=True)]
        make: Any = getattr(a, "_make", type(a))
        return make(parts)
    if (opposite := _negated(condition)) is not None:
        condition, a, b = opposite, b, a
    a, b = (real(a), real(b)) if _is_real(a, b) else (_plain(a), _plain(b))
    if type(a) is not Word and type(b) is not Word:
        if a == b:
            return a
        if (a, b) in ((1, 0), (0, 1)) and not _is_real(a, b):
            return condition if a else no(condition)  # type: ignore[return-value]
    (a_low, a_high), (b_low, b_high) = _bounds(a), _bounds(b)
    bounds = None if _is_real(a, b) else (min(a_low, b_low), max(a_high, b_high))
    return _record(op.WHERE, bounds, condition, a, b)


def minimum(first: T, *others: T) -> T:
    return functools.reduce(functools.partial(_extreme, op.MINIMUM), others, first)


def maximum(first: T, *others: T) -> T:
    return functools.reduce(functools.partial(_extreme, op.MAXIMUM), others, first)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def real(number: Any) -> Any:
    if type(number) is not Word:
        return float(number)
    return number if number.is_real else _record(op.TO_REAL, None, number)


def single(number: Any) -> float:
    """Rounded to float32."""
    if type(number) is Word:
        return _record(op.SINGLE, None, real(number))
    with np.errstate(over="ignore"):
        return float(np.float32(number))


def single_bits(word: Word) -> Word:
    return _record(op.SINGLE_BITS, (0, 1 << 32), real(word))


def _record(code: int, bounds: tuple[int, int] | None, *operands: Any) -> Any:
    if bounds is not None:
        low, high = bounds
        if low < LOWEST or high > HIGHEST:
            # What lies beyond is spoiled, and such bounds could grow without end.
            bounds = min(max(low, LOWEST), 1 << 62), max(min(high, HIGHEST), -(1 << 62))
        elif low == high:
            return low
    word = operands[0] if type(operands[0]) is Word else operands[1]
    return word.trace.record(code, operands, bounds)


def _plain(number: Any) -> Any:
    return number.item() if isinstance(number, np.generic) else number


def _is_real(a: Any, b: Any) -> bool:
    is_real = a.is_real if type(a) is Word else isinstance(a, _REALS)
    return is_real or (b.is_real if type(b) is Word else isinstance(b, _REALS))


def _bounds(number: Any) -> tuple[int, int]:
    return (number.low, number.high) if type(number) is Word else (number, number)


def _in_order(a: Any, b: Any) -> tuple[Any, Any]:
    """Operands that commute: the older word first, and a plain number last."""
    swaps = type(a) is not Word or (type(b) is Word and b.index < a.index)
    return (b, a) if swaps else (a, b)


def _apart(code: int, number: Any, neutral: int) -> tuple[Any, int]:
    """A sum or a product, as a word (or None) and the plain number that it is combined with."""
    if type(number) is not Word:
        return None, number
    if number.code == code and type(number.operands[1]) is not Word:
        return number.operands[0], number.operands[1]
    return number, neutral


def _add(a: Any, b: Any) -> Any:
    if _is_real(a, b):
        return _record(op.REAL_ADD, None, *_in_order(real(a), real(b)))
    a, b = _in_order(a, b)
    if type(b) is not Word:
        a, earlier = _apart(op.ADD, a, 0)
        if not (b := b + earlier):
            return a
    low, high = _bounds(b)
    return _record(op.ADD, (a.low + low, a.high + high), a, b)


def _subtract(a: Any, b: Any) -> Any:
    if _is_real(a, b) or type(b) is not Word:
        return a + -b
    (first, ours), (second, theirs) = _apart(op.ADD, a, 0), _apart(op.ADD, b, 0)
    if first is second:
        return ours - theirs
    low, high = _bounds(a)
    return _record(op.SUBTRACT, (low - b.high, high - b.low), a, b)


def _multiply(a: Any, b: Any) -> Any:
    if _is_real(a, b):
        return _record(op.REAL_MULTIPLY, None, *_in_order(real(a), real(b)))
    (first, ours), (second, theirs) = _apart(op.MULTIPLY, a, 1), _apart(op.MULTIPLY, b, 1)
    if second is not None:
        factors = sorted((*first.factors, *second.factors), key=lambda each: each.index)
        first = _product(factors) if len(factors) <= _MOST_FACTORS else _times(first, second)
    return first if ours * theirs == 1 else _times(first, ours * theirs)


def _product(factors: list[Word]) -> Any:
    product = functools.reduce(_times, factors) if factors else 1
    if len(factors) > 1:
        product.factors = tuple(factors)  # type: ignore[union-attr]
    return product


def _times(a: Word, b: Any) -> Any:
    corners = [ours * theirs for ours in (a.low, a.high) for theirs in _bounds(b)]
    return _record(op.MULTIPLY, (min(corners), max(corners)), a, b)


def _divide(a: Any, b: Any) -> Any:
    """Factors cancel as if the divisor were not zero: where it is, Python would have raised."""
    if _is_real(a, b):
        return real(math.floor(a / b))
    (above, ours), (below, theirs) = _apart(op.MULTIPLY, a, 1), _apart(op.MULTIPLY, b, 1)
    if not ours or not theirs:
        return 0
    if above is not None and ours % theirs == 0:
        left = _without(above.factors, () if below is None else below.factors)
        if left is not None:
            return _product(left) * (ours // theirs)
    (low, high), (least, most) = _bounds(a), _bounds(b)
    if least > 0:
        bounds = min(low // least, low // most), max(high // least, high // most)
    else:
        bounds = (0, high) if min(low, least) >= 0 else (min(low, -high), max(high, -low))
    return _record(op.DIVIDE, bounds, a, b)


def _without(factors: Iterable[Word], cancelled: Iterable[Word]) -> list[Word] | None:
    left = list(factors)
    for factor in cancelled:
        at = next((at for at, each in enumerate(left) if each is factor), None)
        if at is None:
            return None
        del left[at]
    return left


def _extreme(code: int, a: Any, b: Any) -> Any:
    pick = min if code == op.MINIMUM else max
    if type(a) is not Word and type(b) is not Word:
        return pick(a, b)
    if _is_real(a, b):
        return where(b < a if pick is min else b > a, b, a)
    a, b = _in_order(_plain(a), _plain(b))
    low, high = _bounds(b)
    if a is b or a.high <= low or high <= a.low:
        return a if (a.high <= low) == (pick is min) else b
    return _record(code, (pick(a.low, low), pick(a.high, high)), a, b)


def _less(a: Any, b: Any) -> Any:
    if _is_real(a, b):
        return _record(op.REAL_LESS, (0, 1), real(a), real(b))
    (a_low, a_high), (b_low, b_high) = _bounds(a), _bounds(b)
    if a is b or a_high < b_low or b_high <= a_low:
        return a_high < b_low
    return _record(op.LESS, (0, 1), a, b)


def _equal(a: Word, b: Any) -> Any:
    if _is_real(a, b):
        return _record(op.REAL_EQUAL, (0, 1), *_in_order(real(a), real(b)))
    a, b = _in_order(a, b)
    low, high = _bounds(b)
    if a is b or a.high < low or high < a.low:
        return a is b
    if type(b) is not Word:
        if (a.low, a.high, b) == (0, 1, 1):
            return a
        if b == 0 and (opposite := _negated(a)) is not None:
            return opposite
        if b == 0 and a.code == op.SUBTRACT:
            return a.operands[0] == a.operands[1]
    return _record(op.EQUAL, (0, 1), a, b)


def _negated(condition: Word) -> Word | None:
    """The truth value that `condition` is the opposite of, if it is."""
    if condition.code != op.EQUAL:
        return None
    word, other = condition.operands
    is_zero = type(other) is not Word and other == 0
    return word if is_zero and (word.low, word.high) == (0, 1) else None
