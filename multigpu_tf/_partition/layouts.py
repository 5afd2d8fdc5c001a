"""How a tensor of the one-device graph lies on the towers."""

from __future__ import annotations

import enum
from typing import NamedTuple, Union

from multigpu_tf._partition import sizes
from multigpu_tf._partition.sizes import Dim


class Uncut(enum.Enum):
    WHOLE = "whole"  # on one device
    COPIES = "copies"  # all of it on each tower
    PARTIAL = "partial"  # the sum of one term per tower


WHOLE, COPIES, PARTIAL = Uncut


class Split(NamedTuple):
    """Read ``axis`` as ``[outer, rows, inner]``: each tower has a stretch of the rows.

    The stretches follow ``shard_sizes``, so equal row counts are cut alike. Some may be empty.
    """

    axis: int
    rows: Dim
    outer: Dim = 1
    inner: Dim = 1

    @property
    def length(self) -> Dim:
        """Of the whole axis."""
        return sizes.times(self.outer, self.rows, self.inner)

    def at(self, axis: int) -> Split:
        return self._replace(axis=axis)


Layout = Union[Uncut, Split]


def same(first: Layout, second: Layout) -> bool:
    if isinstance(first, Split) and isinstance(second, Split):
        return all(map(sizes.same, first, second))
    return first is second
