"""Guesses where the rows are in a tensor that is whole.

Any tensor can be cut along any axis, so a wrong guess costs transfers and never changes a result.
"""

from __future__ import annotations

from typing import Callable

from multigpu_tf._graph.compat import tf
from multigpu_tf._partition import sizes
from multigpu_tf._partition.layouts import Split
from multigpu_tf._partition.nodes import INPUT
from multigpu_tf._partition.sizes import Dim, Dims, Entry, Shape, Symbol


class Rows:
    def __init__(self, spans_ranks: bool) -> None:
        self.spans_ranks = spans_ranks
        self._seen: dict[
            tuple[Entry, ...], Split
        ] = {}  # a gradient has the shape of a forward tensor
        self._counts: set[Dim] = set()
        self._input_counts: set[Dim] = set()
        self._weights: set[tuple[int, ...]] = set()

    def note_variables(self) -> None:
        shapes = [v.shape for v in tf.trainable_variables() if v.shape.is_fully_defined()]
        self._weights = {tuple(shape.as_list()) for shape in shapes}

    def note_input(self, count: Dim) -> None:
        self._counts.add(count)
        self._input_counts.add(count)

    def note(self, dims: Dims, layout: Split) -> None:
        self._seen.setdefault(dims, layout)
        self._counts.add(layout.rows)

    def is_weight(self, dims: Shape) -> bool:
        return dims is not None and tuple(dims) in self._weights

    def is_of_input(self, layout: Split) -> bool:
        return layout.rows in self._input_counts

    def equate(self, first: Dim, second: Dim) -> None:
        """Takes two inputs whose rows meet to have equally many. That is checked as they run."""
        symbols = [_input_symbol(first), _input_symbol(second)]
        if symbols[0] and symbols[1] and {first, second} <= self._input_counts:
            symbols[0].equate(symbols[1])

    def find(
        self, dims: Shape, can_cut: Callable[[int], bool], by_count: bool = True
    ) -> Split | None:
        """The layout that tensors of this shape have, or that its row count suggests."""
        if not dims or self.is_weight(dims):
            return None
        seen = self._seen.get(tuple(dims))
        if seen is not None and can_cut(seen.axis):
            return seen
        for axis, dim in enumerate(dims):
            counts: list[Entry] = [sizes.Size(1, (each,)) for each in sizes.symbols_of(dim)]
            for count in counts or [dim] * (by_count and axis == 0):
                if count in self._counts and can_cut(axis) and sizes.is_steady(dim):
                    return Split(axis, count, 1, sizes.over(dim, count) or 1)
        return None


def _input_symbol(dim: Dim) -> Symbol | None:
    symbols = sizes.symbols_of(dim)
    return symbols[0] if symbols and symbols[0].source.node.type == INPUT else None
