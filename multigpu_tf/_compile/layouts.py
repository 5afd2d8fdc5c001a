"""How a tensor of the one-device graph lies on the towers."""

from __future__ import annotations

import enum
from typing import NamedTuple, Sequence, Union

from multigpu_tf._compile import sizes
from multigpu_tf._compile.sizes import Dim

_MOST_PIECES = 256


class Uncut(enum.Enum):
    WHOLE = "whole"  # on one device
    COPIES = "copies"  # all of it on each tower
    PARTIAL = "partial"  # the sum of one term per tower
    LOCAL = "local"  # in a loop over the rows: each tower has that of its own iteration


WHOLE, COPIES, PARTIAL, LOCAL = Uncut


class Split(NamedTuple):
    """Read ``axis`` as ``[outer, rows, inner]``: each tower has a stretch of the rows.

    The stretches follow ``shard_sizes``, so equal row counts are cut alike. Some may be empty.
    If the rows are ``joined`` batches, each tower has a stretch of each batch.
    """

    axis: int
    rows: Dim
    outer: Dim = 1
    inner: Dim = 1

    @property
    def batches(self) -> list[Split]:
        """Those that the rows are joined from; none if they are one batch."""
        flat = sizes.operands_of(self.rows, sizes.JOINED)
        return [Split(self.axis, *flat[at : at + 3]) for at in range(0, len(flat), 3)]

    @property
    def total_rows(self) -> Dim:
        """``rows``, in the form that lengths have."""
        return sizes.plus(*(each.length for each in self.batches)) or self.rows

    @property
    def length(self) -> Dim:
        """Of the whole axis."""
        return sizes.times(self.outer, self.total_rows, self.inner)

    @property
    def is_contiguous(self) -> bool:
        """Whether each tower has one stretch of the axis."""
        return self.outer == 1 and not self.batches

    @property
    def pieces(self) -> list[Split]:
        """The sections of the axis that are each cut by themselves, in order."""
        if not isinstance(self.outer, int) or self.outer > _MOST_PIECES:
            return [self]
        own = self.batches or [Split(self.axis, self.rows)]
        return [
            each._replace(inner=sizes.times(each.inner, self.inner)) for each in own
        ] * self.outer

    def at(self, axis: int) -> Split:
        return self._replace(axis=axis)


Layout = Union[Uncut, Split]


def joined(splits: Sequence[Split]) -> Split:
    """The layout that results when each tower concatenates its own parts."""
    pieces = [piece for each in splits for piece in each.pieces if piece.length != 0] or splits
    first = pieces[0]
    if len(set(pieces)) == 1:
        return first._replace(outer=sizes.times(first.outer, len(pieces)))
    inner = sizes.common_factor([each.inner for each in pieces])
    flat = [n for p in pieces for n in (p.rows, p.outer, sizes.quotient(p.inner, inner))]
    return Split(first.axis, sizes.formula(sizes.JOINED, *flat), 1, inner)


def differences(first: Split, second: Split) -> list[tuple[Dim, Dim]]:
    """The pairs of numbers that must be equal for two layouts to cut an axis in one way."""
    pairs = [(first, second)]
    if first.rows != second.rows and len(first.pieces) == len(second.pieces):
        pairs = list(zip(first.pieces, second.pieces))
    found = (each for a, b in pairs for each in zip(a[1:], b[1:]))
    return [(a, b) for a, b in dict.fromkeys(found) if a != b]


def same(first: Layout, second: Layout) -> bool:
    """Whether nothing has to move, in the usual run, to get from one layout to the other."""
    if first is not second and isinstance(first, Split) and isinstance(second, Split):
        pairs = differences(first, second)
        return first.axis == second.axis and all(sizes.alike(*pair) for pair in pairs)
    return first is second
