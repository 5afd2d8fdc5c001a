"""Guesses where the rows are in a tensor that is whole.

Any tensor can be cut along any axis, so a wrong guess costs transfers and never changes a result.
"""

from __future__ import annotations

from typing import Callable, Sequence

from multigpu_tf._compile import layouts, sizes
from multigpu_tf._compile.layouts import Split
from multigpu_tf._compile.sizes import Dim, Dims, Entry, Shape
from multigpu_tf._tf.compat import tf


class Rows:
    def __init__(self, spans_ranks: bool) -> None:
        self.spans_ranks = spans_ranks
        # By shape, as a gradient has the shape of a forward tensor.
        self._seen: dict[tuple[Entry, ...], Split] = {}
        self._counts: set[Dim] = set()
        self._cuts: dict[Split, None] = {}  # every layout, on axis 0 and in order
        self._joined: dict[Entry, Split] = {}  # by length, those with several stretches a tower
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
        self._cuts[layout.at(0)] = None
        if not layout.is_contiguous:
            self._joined.setdefault(layout.length, layout)

    def is_weight(self, dims: Shape) -> bool:
        return dims is not None and tuple(dims) in self._weights

    def is_of_input(self, layout: Split) -> bool:
        return layout.rows in self._input_counts

    def counts_in(self, lengths: Sequence[Entry]) -> list[Dim]:
        """The row counts that are factors of these lengths."""
        factors = [sizes.Size(1, (each,)) for n in lengths for each in sizes.factors_of(n)]
        return [each for each in factors if each in self._counts]

    def alike(self, layout: Split, lengths: Sequence[Entry]) -> list[Split]:
        """The layouts that are usually ``layout``, and that it and ``lengths`` can measure."""
        known = {each for n in [layout.length, *lengths] for each in sizes.symbols_of(n)}
        found = [each.at(layout.axis) for each in self._cuts]
        found += [layout._replace(rows=each.rows) for each in self._cuts]
        return [
            each
            for each in dict.fromkeys(found)
            if known.issuperset(sizes.symbols_of(each.length)) and layouts.same(each, layout)
        ]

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
            is_candidate = isinstance(dim, sizes.Size) or (by_count and axis == 0)
            if is_candidate and dim in self._joined and dim not in self._counts and can_cut(axis):
                return self._joined[dim].at(axis)
            for count in self.counts_in([dim]) or [dim or 0] * (by_count and axis == 0):
                if count in self._counts and can_cut(axis) and sizes.is_steady(dim):
                    return Split(axis, count, 1, sizes.over(dim, count) or 1)
        return None
