"""Adds up the gradients of several batches."""

from __future__ import annotations

from typing import Any, Hashable, Sequence

from multigpu_tf._compat import Operation, Tensor, Variable, tf
from multigpu_tf._gradients import slices
from multigpu_tf._gradients.reduce import home_of
from multigpu_tf._gradients.slices import Gradient
from multigpu_tf._state import Cell
from multigpu_tf._towers.partial import Partial


class Accumulator:
    """Running sums, shared by every copy of the step."""

    def __init__(self) -> None:
        self._cells: dict[Hashable, Cell] = {}
        self._totals: list[tuple[Cell, Tensor]] = []

    def add(self, partials: Sequence[Partial], loss: Tensor) -> tuple[list[Partial], Tensor]:
        """The sums so far, this batch included. ``keep`` or ``clear`` must follow."""
        self._totals = []
        totals = []
        for number, partial in enumerate(partials):
            weight = partial.weight
            gradients = [
                self._add_gradient((number, index), slices.sum_of(gradient, weight), variable)
                for index, (gradient, variable) in enumerate(zip(*partial[:2]))
            ]
            if weight is not None:
                weight = self._add((number, "weight"), slices.as_dtype(weight, tf.float64), [])
            totals.append(Partial(gradients, partial.variables, weight))
        return totals, self._add("loss", loss, [])

    def _add_gradient(self, key: Hashable, gradient: Gradient, variable: Variable) -> Gradient:
        if gradient is None:
            return None
        with home_of(variable):
            if not slices.is_sparse(gradient):
                return self._add(key, gradient, variable.shape)
            values = self._append((key, "values"), gradient.values, variable.shape.as_list()[1:])
            indices = self._append((key, "indices"), tf.cast(gradient.indices, tf.int64), [])
            return tf.IndexedSlices(values, indices, gradient.dense_shape)

    def _cell(self, key: Hashable, dtype: Any, shape: Any) -> Cell:
        if key not in self._cells:
            self._cells[key] = Cell("accumulated", dtype, shape)
        return self._cells[key]

    def _add(self, key: Hashable, value: Tensor, shape: Any) -> Tensor:
        cell = self._cell(key, value.dtype, shape)
        self._totals.append((cell, cell.read() + value))
        return self._totals[-1][1]

    def _append(self, key: Hashable, value: Tensor, row_shape: list[int]) -> Tensor:
        cell = self._cell(key, value.dtype, [None, *row_shape])
        self._totals.append((cell, tf.concat([cell.read(), value], 0)))
        return self._totals[-1][1]

    def totals(self) -> list[Tensor]:
        return [total for _, total in self._totals]

    def keep(self) -> Operation:
        return tf.group([cell.assign(total) for cell, total in self._totals])

    def clear(self) -> Operation:
        resets = []
        for cell in self._cells.values():
            with tf.device(cell.handle.device):
                zeros = tf.zeros([size or 0 for size in cell.shape.as_list()], cell.dtype)
                resets.append(cell.assign(zeros))
        return tf.group(resets)


def means(totals: Sequence[Partial]) -> list[Partial]:
    """What ``Accumulator.add`` gave, as the gradient of one large batch."""
    result = []
    for total in totals:
        gradients = []
        for gradient, variable in zip(total.gradients, total.variables):
            with home_of(variable):
                if slices.is_sparse(gradient):
                    gradient = slices.join_sparse([gradient])
                gradients.append(slices.mean_of(gradient, total.weight, variable.dtype.base_dtype))
        result.append(total._replace(gradients=gradients))
    return result
