"""Arithmetic on dimensions that are known only when the graph runs.

A dimension is an int, or an int times symbols. A result of another form is None, for unknown.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Iterable, NamedTuple, Optional, Sequence, Tuple, Union

if TYPE_CHECKING:
    from multigpu_tf._partition.nodes import Value

_numbers = itertools.count()


class Symbol:
    """The length of one axis of one value."""

    def __init__(self, source: Value, axis: int) -> None:
        self.source, self.axis = source, axis
        self.number = next(_numbers)
        self._equal: Symbol | None = None

    def leader(self) -> Symbol:
        return self if self._equal is None else self._equal.leader()

    def equate(self, other: Symbol) -> None:
        if self.leader() is not other.leader():
            other.leader()._equal = self.leader()


class Size(NamedTuple):
    factor: int
    symbols: tuple[Symbol, ...]


Dim = Union[int, Size]
Entry = Optional[Dim]
Dims = Tuple[Dim, ...]
Shape = Optional[Sequence[Entry]]


def symbols_of(dim: Entry) -> tuple[Symbol, ...]:
    return dim.symbols if isinstance(dim, Size) else ()


def _factor(dim: Dim) -> int:
    return dim.factor if isinstance(dim, Size) else dim


def _dim(factor: int, symbols: Iterable[Symbol]) -> Dim:
    ordered = tuple(sorted(symbols, key=lambda symbol: symbol.number))
    return Size(factor, ordered) if factor and ordered else factor


def product(dims: Iterable[Entry]) -> Entry:
    factor = 1
    symbols: list[Symbol] = []
    for dim in dims:
        if dim is None:
            return None
        factor *= _factor(dim)
        symbols += symbols_of(dim)
    return _dim(factor, symbols)


def times(*dims: Dim) -> Dim:
    return product(dims) or 0


def over(dividend: Entry, divisor: Entry) -> Entry:
    """The quotient, if it is certain to leave no remainder."""
    if dividend is None or not divisor or _factor(dividend) % _factor(divisor):
        return None
    left = list(symbols_of(dividend))
    for symbol in symbols_of(divisor):
        match = next((each for each in left if each.leader() is symbol.leader()), None)
        if match is None:
            return None
        left.remove(match)
    return _dim(_factor(dividend) // _factor(divisor), left)


def plus(first: Entry, second: Entry) -> Entry:
    if first == 0 or second == 0:
        return second if first == 0 else first
    if first is None or second is None:
        return None
    if not same(_dim(1, symbols_of(first)), _dim(1, symbols_of(second))):
        return None
    return _dim(_factor(first) + _factor(second), symbols_of(first))


def same(first: Entry, second: Entry) -> bool:
    """Whether the two are equal in every run."""
    return first is not None and (first == second or over(first, second) == 1)


def is_length(entry: Entry) -> bool:
    """Whether an entry of a shape is known, and so cannot stand for "the rest"."""
    return entry is not None and _factor(entry) >= 0


def is_steady(entry: Entry) -> bool:
    """Whether it has one value in a run, which any later op can look up."""
    return entry is not None and not any(symbol.source.scope for symbol in symbols_of(entry))


def static(dims: Sequence[Entry]) -> list[int | None]:
    return [dim if isinstance(dim, int) else None for dim in dims]


def guess(dims: Shape, unknown: int) -> int:
    """The number of elements, were each symbol ``unknown``."""
    size = unknown if dims is None else times(*(unknown if dim is None else dim for dim in dims))
    return _factor(size) * unknown ** len(symbols_of(size))
