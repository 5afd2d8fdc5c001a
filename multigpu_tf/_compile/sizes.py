"""Arithmetic on dimensions that are known only when the graph runs.

A dimension is an int, or an int times factors. A factor is the length of some axis, or a formula
of dimensions. A result of another form is None, for unknown.

Two dimensions are the ``same`` if they are equal in every run. They are ``alike`` if they are equal
in the usual run, as the row counts of features and labels are. Only speed may rest on the latter.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import math
from typing import TYPE_CHECKING, Any, Iterable, NamedTuple, Optional, Sequence, Tuple, Union

if TYPE_CHECKING:
    from multigpu_tf._compile.ir import Value

_numbers = itertools.count()

# The kinds of formula.
SUM = "sum"
QUOTIENT = "quotient"  # rounded down
BROADCAST = "broadcast"  # the first operand that is not 1
MAXIMUM = "maximum"
SLICE = "slice"  # the length of ``range(total)[begin:end]``
JOINED = "joined"  # a sum of lengths that are each cut by themselves; see ``layouts.joined``


class Symbol:
    """The length of one axis of one value."""

    def __init__(self, source: Value, axis: int) -> None:
        self.source, self.axis = source, axis
        self.order: tuple[Any, ...] = (0, next(_numbers))
        self.usual: Dim | None = None


@dataclasses.dataclass(frozen=True)
class Formula:
    kind: str
    operands: tuple[Dim, ...]

    @property
    def order(self) -> tuple[Any, ...]:
        return 1, self.kind, tuple(map(order, self.operands))


class Size(NamedTuple):
    factor: int
    symbols: tuple[Symbol | Formula, ...]


Dim = Union[int, Size]
Entry = Optional[Dim]
Dims = Tuple[Dim, ...]
Shape = Optional[Sequence[Entry]]


def factors_of(dim: Entry) -> tuple[Symbol | Formula, ...]:
    return dim.symbols if isinstance(dim, Size) else ()


def symbols_of(dim: Entry) -> tuple[Symbol, ...]:
    """The lengths that it is worked out from."""
    found: list[Symbol] = []
    for each in factors_of(dim):
        inner = [[each]] if isinstance(each, Symbol) else map(symbols_of, each.operands)
        found += itertools.chain(*inner)
    return tuple(found)


def as_symbol(dim: Entry) -> Symbol | None:
    """If it is just the length of an axis."""
    symbols = symbols_of(dim)
    return symbols[0] if dim == Size(1, symbols[:1]) else None


def order(dim: Dim) -> tuple[Any, ...]:
    """A key for sorting: ints, then lengths from the oldest, then formulas."""
    return tuple(each.order for each in factors_of(dim)), _factor(dim)


def _factor(dim: Dim) -> int:
    return dim.factor if isinstance(dim, Size) else dim


def _dim(factor: int, symbols: Iterable[Symbol | Formula]) -> Dim:
    ordered = tuple(sorted(symbols, key=lambda symbol: symbol.order))
    return Size(factor, ordered) if factor and ordered else factor


def formula(kind: str, *operands: Dim) -> Size:
    return Size(1, (Formula(kind, operands),))


def operands_of(dim: Entry, kind: str) -> tuple[Dim, ...]:
    """Those of the formula of this kind that ``dim`` is; none if it is something else."""
    if isinstance(dim, Size) and dim.factor == len(dim.symbols) == 1:
        (only,) = dim.symbols
        if isinstance(only, Formula) and only.kind == kind:
            return only.operands
    return ()


def product(dims: Iterable[Entry]) -> Entry:
    factor = 1
    symbols: list[Symbol | Formula] = []
    for dim in dims:
        if dim is None:
            return None
        factor *= _factor(dim)
        symbols += factors_of(dim)
    return _dim(factor, symbols)


def times(*dims: Dim) -> Dim:
    return product(dims) or 0


def over(dividend: Entry, divisor: Entry) -> Entry:
    """The quotient, if it is certain to leave no remainder."""
    if dividend is None or not divisor or _factor(dividend) % _factor(divisor):
        return None
    left = list(factors_of(dividend))
    for symbol in factors_of(divisor):
        if symbol not in left:
            return None
        left.remove(symbol)
    return _dim(_factor(dividend) // _factor(divisor), left)


def quotient(dividend: Dim, divisor: Dim) -> Dim:
    """Of two lengths, rounded down."""
    exact = over(dividend, divisor)
    return formula(QUOTIENT, dividend, divisor) if exact is None else exact


def _terms(dim: Dim) -> list[Dim]:
    """``dim`` with its sums multiplied out."""
    for each in factors_of(dim):
        if isinstance(each, Formula) and each.kind == SUM:
            rest = quotient(dim, Size(1, (each,)))
            return [term for operand in each.operands for term in _terms(times(rest, operand))]
    return [dim]


def common_factor(dims: Sequence[Dim]) -> Dim:
    counts = [collections.Counter(factors_of(dim)) for dim in dims]
    shared = functools.reduce(collections.Counter.__and__, counts)
    return _dim(functools.reduce(math.gcd, map(_factor, dims), 0), shared.elements())


def plus(*entries: Entry) -> Entry:
    """The sum. It is unknown if the terms that do not cancel differ in sign."""
    totals: dict[tuple[Symbol | Formula, ...], int] = collections.defaultdict(int)
    for entry in entries:
        if entry is None:
            return None
        for term in _terms(entry):
            totals[factors_of(term)] += _factor(term)
    terms = [_dim(factor, symbols) for symbols, factor in totals.items() if factor]
    if len(terms) < 2:
        return terms[0] if terms else 0
    signs = {1 if is_length(term) else -1 for term in terms}
    if len(signs) > 1 or not all(map(is_steady, terms)):
        return None
    common = times(*signs, common_factor(terms))
    return times(common, formula(SUM, *sorted((quotient(t, common) for t in terms), key=order)))


def minus(first: Entry, second: Entry) -> Entry:
    return plus(first, product([-1, second]))


def may_be_one(entry: Entry) -> bool:
    return entry is None or _factor(entry) == 1


def broadcast(*entries: Entry) -> Entry:
    """The length of an axis in which these lengths meet, and 1 stands for any other."""
    rest = list(dict.fromkeys(entry for entry in entries if entry != 1))
    dims = sorted((entry for entry in rest if entry is not None), key=order)
    certain = [dim for dim in dims if not may_be_one(dim)]
    if certain or len(rest) < 2:
        return (certain or rest or [1])[0]
    if len(dims) < len(rest) or not all(map(is_steady, dims)):
        return None
    common = common_factor(dims)
    own = [quotient(dim, common) for dim in dims]
    operands = {each for dim in own for each in operands_of(dim, BROADCAST) or [dim]} - {1}
    if len(operands) == 1:
        return times(common, *operands)
    return times(common, formula(BROADCAST, *sorted(operands, key=order)))


def same(first: Entry, second: Entry) -> bool:
    """Whether the two are equal in every run."""
    return first is not None and first == second


def alike(first: Entry, second: Entry) -> bool:
    """Whether the two are equal in the usual run."""
    if first is None or second is None:
        return False
    return first == second or usual(first) == usual(second)


def equate(first: Dim, second: Dim) -> None:
    """Notes that the two are usually equal, if one is a plain length."""
    for one, other in itertools.permutations(sorted(map(usual, (first, second)), key=order)[::-1]):
        symbol = as_symbol(one)
        if symbol and symbol not in symbols_of(other) and other not in (0, 1):
            symbol.usual = other
            return


def usual(dim: Dim) -> Dim:
    return times(_factor(dim), *map(_usual, factors_of(dim)))


def _usual(factor: Symbol | Formula) -> Dim:
    itself = Size(1, (factor,))
    if isinstance(factor, Symbol):
        return itself if factor.usual is None else usual(factor.usual)
    operands = list(map(usual, factor.operands))
    found = {
        SUM: plus,
        QUOTIENT: over,
        BROADCAST: lambda first, *rest: first,
        MAXIMUM: lambda first, *rest: first,
        SLICE: lambda total, begin, end: minus(end, begin),
        JOINED: lambda *operands: None,
    }[factor.kind](*operands)  # type: ignore[operator]
    return found if is_length(found) else itself


def is_length(entry: Entry) -> bool:
    """Whether an entry of a shape is known, and so cannot stand for "the rest"."""
    return entry is not None and _factor(entry) >= 0


def is_steady(entry: Entry) -> bool:
    """Whether it has one value in a run, which any later op can look up."""
    return entry is not None and not any(symbol.source.scope for symbol in symbols_of(entry))


def static(dims: Sequence[Entry]) -> list[int | None]:
    return [dim if isinstance(dim, int) else None for dim in dims]


def guess(dims: Shape, unknown: int) -> int:
    """The number of elements, were each factor ``unknown``."""
    size = unknown if dims is None else times(*(unknown if dim is None else dim for dim in dims))
    return _factor(size) * unknown ** len(factors_of(size))
