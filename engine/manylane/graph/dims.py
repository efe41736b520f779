"""Dimensions that are not known until a request arrives.

A `Dim` is an `int` or a polynomial over symbols, so one shape rule serves the optimizer (with
symbols) and the planner (with the words of `tracing`, which pass for ints). Equality is
structural: `a == b` means "provably equal", and `a != b` only "not provably equal". A question that
symbols cannot answer raises `Unknown`.
"""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, TypeAlias

from manylane import tracing
from manylane.errors import ModelError

_MAX_WEIGHT = 200
"""Larger expressions become unknowns, so that a deep graph cannot make them grow without end."""


class Unknown(Exception):
    """The answer depends on something that is not known yet."""


@dataclass(frozen=True, slots=True)
class Symbol:
    """One dimension of one tensor. `label` is what the model calls it, and proves nothing."""

    tensor: str | None
    axis: int
    label: str | None = field(default=None, compare=False)
    weight: ClassVar[int] = 1


@dataclass(frozen=True, slots=True)
class _Call:
    function: str
    arguments: tuple[Dim, ...] | frozenset[Dim]

    @property
    def weight(self) -> int:
        return 1 + sum([each.weight for each in self.arguments if isinstance(each, Expr)])


_Atom: TypeAlias = Symbol | _Call
_Monomial: TypeAlias = frozenset[tuple[_Atom, int]]
_Terms: TypeAlias = Mapping[_Monomial, int]
_ONE: _Monomial = frozenset()


class Expr:
    """A sum of products of symbols and opaque calls, never a plain number."""

    __slots__ = ("_hash", "terms", "weight")

    def __init__(self, terms: _Terms, weight: int) -> None:
        self.terms, self.weight = terms, weight
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self._hash == other._hash and self.terms == other.terms

    def __add__(self, other: Dim) -> Dim:
        return _sum(self, other, 1)

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, Expr):
            factor = int(other)
            if factor in (0, 1):
                return self if factor else 0
            return Expr({term: each * factor for term, each in self.terms.items()}, self.weight)
        if len(self.terms) * len(other.terms) > 2 * _MAX_WEIGHT:
            return unknown()
        total: dict[_Monomial, int] = {}
        for (left, a), (right, b) in itertools.product(self.terms.items(), other.terms.items()):
            powers = dict(left)
            for atom, power in right:
                powers[atom] = powers.get(atom, 0) + power
            term = frozenset(powers.items())
            total[term] = total.get(term, 0) + a * b
        return _from_terms(total)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return _sum(self, other, -1)

    def __rsub__(self, other: Dim) -> Dim:
        return _sum(other, self, -1)

    def __floordiv__(self, other: Dim) -> Dim:
        return _divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __ge__(self, other: Dim) -> bool:
        if nonnegative(self - other):
            return True
        if nonnegative(other - self - 1):
            return False
        raise Unknown

    def __gt__(self, other: Dim) -> bool:
        return self >= other + 1

    def __lt__(self, other: Dim) -> bool:
        return not self >= other

    def __le__(self, other: Dim) -> bool:
        return not self > other

    def __index__(self) -> int:
        raise Unknown

    def __bool__(self) -> bool:
        raise Unknown

    def __repr__(self) -> str:
        def product(term: _Monomial, factor: int) -> str:
            atoms = sorted(_describe(atom) for atom, power in term for _ in range(power))
            return "*".join(atoms if factor == 1 and atoms else [str(factor), *atoms])

        return " + ".join(sorted(itertools.starmap(product, self.terms.items()), reverse=True))


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]

_serials = itertools.count()


def symbol(tensor: str, axis: int, label: str | None = None) -> Dim:
    """Dimension `axis` of the graph input named `tensor`."""
    return _from_atom(Symbol(tensor, axis, label))


def unknown(label: str | None = None) -> Dim:
    """A dimension that equals only itself, and that no input shape determines."""
    return _from_atom(Symbol(None, next(_serials), label))


def minimum(a: Dim, b: Dim) -> Dim:
    try:
        return tracing.minimum(a, b)
    except Unknown:
        return _commutative("min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    try:
        return tracing.maximum(a, b)
    except Unknown:
        return _commutative("max", a, b)


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def differ(a: Dim, b: Dim) -> bool:
    """Whether two dimensions are provably different."""
    return a is not b and isinstance(gap := a - b, int) and gap != 0


def broadcast(*shapes: Shape) -> Shape:
    """The shape that NumPy's broadcasting gives."""
    result = shapes[0]
    for shape in shapes[1:]:
        if len(shape) <= len(result) and all(map(operator.is_, shape[::-1], result[::-1])):
            continue
        pairs = itertools.zip_longest(reversed(result), reversed(shape), fillvalue=1)
        try:
            result = tuple(itertools.starmap(_broadcast, pairs))[::-1]
        except ModelError:
            listed = " and ".join(str(list(each)) for each in shapes)
            raise ModelError(f"shapes {listed} do not broadcast") from None
    return result


def nonnegative(dim: Dim) -> bool:
    """Whether `dim` is provably zero or more."""
    return all(
        factor >= 0 and all(_nonnegative_atom(atom) for atom, _ in term)
        for term, factor in _terms(dim).items()
    )


def vanishes_with(dim: Dim, other: Dim) -> bool:
    """Whether `dim` is provably 0 whenever `other` is."""
    if dim in (0, other) or nonnegative(other - 1):
        return True
    if other == 0 or (len(_terms(other)) > 1 and not nonnegative(other)):
        return False
    # Now `other` is 0 only if each of its terms has a factor that is.
    return any(all(_vanishes(dim, atom) for atom, _ in term) for term in _terms(other))


def same_unless_empty(dim: Dim, other: Dim) -> bool:
    """Whether they are equal if `dim` is not 0. If it is, there are no elements to misplace."""
    return vanishes_with(other - dim, maximum(1 - dim, 0))


def symbols(dim: Dim) -> Iterator[Symbol]:
    for term in _terms(dim):
        for atom, _ in term:
            if isinstance(atom, Symbol):
                yield atom
            else:
                yield from itertools.chain.from_iterable(map(symbols, atom.arguments))


def substitute(dim: Dim, lookup: Callable[[Symbol], Dim]) -> Dim:
    """`dim` with every symbol replaced: a number, if `lookup` gives numbers."""
    if not isinstance(dim, Expr):
        return dim
    total: Dim = 0
    for term, factor in dim.terms.items():
        product: Dim = factor
        for atom, power in term:
            if isinstance(atom, Symbol):
                value = lookup(atom)
            else:
                value, *rest = (substitute(argument, lookup) for argument in atom.arguments)
                for argument in rest:
                    value = _FUNCTIONS[atom.function](value, argument)
            for _ in range(power):
                product *= value
        total += product
    return total


def label(dim: Dim) -> int | str | None:
    """How users see a dimension: its size, the model's name for it, or None."""
    if not isinstance(dim, Expr):
        return dim
    atom = _as_atom(dim)
    if isinstance(atom, _Call) and atom.function == "broadcast":
        # Inputs that share a name each have a symbol of their own, and meet in a broadcast.
        names = {each.label for each in symbols(dim)}
        return names.pop() if len(names) == 1 and any(map(as_symbol, atom.arguments)) else None
    return atom.label if isinstance(atom, Symbol) else None


def look_alike(a: Shape, b: Shape) -> bool:
    """Whether they are equal if dimensions of one name are. That is a hint, and no proof."""

    def by_name(each: Symbol) -> Dim:
        return _from_atom(Symbol(each.label, -1) if each.label else each)

    try:
        return [substitute(x, by_name) for x in a] == [substitute(x, by_name) for x in b]
    except ModelError:
        return False


def as_symbol(dim: Dim) -> Symbol | None:
    """The symbol that `dim` is, if it is nothing more than one."""
    atom = _as_atom(dim)
    return atom if isinstance(atom, Symbol) else None


def _vanishes(dim: Dim, zero: _Atom) -> bool:
    def follows(atom: _Atom) -> bool:
        if atom == zero or isinstance(atom, Symbol) or atom.function in ("max", "min"):
            return atom == zero
        causes = atom.arguments if atom.function == "broadcast" else [next(iter(atom.arguments))]
        return any(_vanishes(each, zero) for each in causes)

    if all(any(follows(atom) for atom, _ in term) for term in _terms(dim)):
        return True
    if isinstance(zero, Symbol) or zero.function != "broadcast":
        return False
    return all(vanishes_with(dim, each) for each in zero.arguments)


def _nonnegative_atom(atom: _Atom) -> bool:
    if isinstance(atom, Symbol):
        return True
    return (any if atom.function == "max" else all)(map(nonnegative, atom.arguments))


def _broadcast(a: Dim, b: Dim) -> Dim:
    if a is b or (type(b) is int and b == 1):
        return a
    if not isinstance(a, Expr) and not isinstance(b, Expr):
        if (a != b) & (a != 1) & (b != 1):
            raise ModelError(f"dimensions {a} and {b} do not broadcast")
        if tracing.is_word(a):
            a, b = b, a
        return tracing.where(a == 1, b, a)
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, Expr) and isinstance(b, Expr):
        return _commutative("broadcast", a, b)
    return b if isinstance(a, Expr) else a


def _sum(a: Dim, b: Dim, sign: int) -> Dim:
    if not isinstance(b, Expr) and not b:
        return a
    total = dict(_terms(a))
    for term, factor in _terms(b).items():
        total[term] = total.get(term, 0) + sign * factor
    return _from_terms(total)


def _divide(dividend: Dim, divisor: Dim) -> Dim:
    if divisor == 0:
        raise ModelError("a dimension is divided by zero")
    if not isinstance(dividend, Expr) and not isinstance(divisor, Expr):
        return dividend // divisor
    if divisor == 1:
        return dividend
    if dividend == divisor:
        return 1
    if len(_terms(divisor)) == 1:
        ((atoms, factor),) = _terms(divisor).items()
        below, quotient = Counter(dict(atoms)), {}
        for term, count in _terms(dividend).items():
            above = Counter(dict(term))
            if not below <= above or (count % factor and term):
                break
            quotient[frozenset((above - below).items())] = count // factor
        else:
            return _from_terms(quotient)
    return _from_atom(_Call("floordiv", (dividend, divisor)))


_FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "broadcast": _broadcast,
    "floordiv": _divide,
    "max": maximum,
    "min": minimum,
}


def _commutative(function: str, *dims: Dim) -> Dim:
    arguments: set[Dim] = set()
    for dim in dims:
        atom = _as_atom(dim)
        nested = isinstance(atom, _Call) and atom.function == function
        arguments.update(atom.arguments if isinstance(atom, _Call) and nested else [dim])
    return _from_atom(_Call(function, frozenset(arguments)))


def _terms(dim: Dim) -> _Terms:
    return dim.terms if isinstance(dim, Expr) else {_ONE: int(dim)}


def _from_terms(terms: _Terms) -> Dim:
    terms = {term: factor for term, factor in terms.items() if factor}
    if not any(terms):
        return terms.get(_ONE, 0)
    weight = sum([atom.weight * power for term in terms for atom, power in term])
    return Expr(terms, weight) if weight <= _MAX_WEIGHT else unknown()


def _from_atom(atom: _Atom) -> Dim:
    return (
        Expr({frozenset([(atom, 1)]): 1}, atom.weight) if atom.weight <= _MAX_WEIGHT else unknown()
    )


def _as_atom(dim: Dim) -> _Atom | None:
    match [(*term, factor) for term, factor in _terms(dim).items()]:
        case [((Symbol() | _Call() as atom, 1), 1)]:
            return atom
    return None


def _describe(atom: _Atom) -> str:
    if isinstance(atom, _Call):
        return f"{atom.function}({', '.join(map(str, atom.arguments))})"
    return atom.label or ("?" if atom.tensor is None else f"{atom.tensor}[{atom.axis}]")
