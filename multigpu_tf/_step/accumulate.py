"""Adds up the gradients of several batches."""

from __future__ import annotations

import contextlib
from typing import Any, ContextManager, Sequence

from multigpu_tf._graph.cells import Cell
from multigpu_tf._graph.compat import Operation, Tensor, Variable, tf
from multigpu_tf._step import guard, records
from multigpu_tf._variables import slices
from multigpu_tf._variables.reduce import home_of
from multigpu_tf._variables.slices import Gradient, Partial


class OneBatch:
    """No accumulation: every batch closes an update."""

    clear: Operation | None = None  # drops what an interrupted update left

    def __init__(self) -> None:
        # Whether this batch is the last of its update.
        self.closes = tf.placeholder(tf.bool, [], "closes")

    def add(
        self, partials: Sequence[Partial], loss: Tensor, measured: list[Tensor]
    ) -> tuple[Sequence[Partial], Tensor]:
        """The sums so far, this batch included."""
        return partials, loss

    def closing(self) -> ContextManager[Any]:
        """The scope of ops that run only on an update's last batch."""
        return contextlib.nullcontext()

    def means(self, totals: Sequence[Partial]) -> Sequence[Partial]:
        """What ``add`` gave, as the gradient of one large batch."""
        return totals

    def finish(self, record: Tensor, good: Tensor) -> tuple[Tensor, Tensor]:
        """The record and verdict of any batch, from those of a closing one."""
        return record, good


class Accumulator(OneBatch):
    def add(
        self, partials: Sequence[Partial], loss: Tensor, measured: list[Tensor]
    ) -> tuple[Sequence[Partial], Tensor]:
        self._totals: list[tuple[Cell, Tensor]] = []
        totals = []
        for gradients, variables, weight, _ in partials:
            gradients = [
                self._add_gradient(slices.sum_of(gradient, weight), variable)
                for gradient, variable in zip(gradients, variables)
            ]
            if weight is not None:
                weight = self._add(slices.as_dtype(weight, tf.float64), [])
            totals.append(Partial(gradients, variables, weight))
        loss = self._add(loss, [])
        record = records.pack([tf.zeros_like(loss)] * records.VERDICT_WIDTH + measured)
        self._fork = guard.Fork(self.closes, guard.after([t for _, t in self._totals], record))
        self.clear = self._reset()
        return totals, loss

    def closing(self) -> ContextManager[Any]:
        return tf.control_dependencies([self._fork.yes])

    def means(self, totals: Sequence[Partial]) -> Sequence[Partial]:
        result = []
        for total in totals:
            gradients = []
            for gradient, variable in zip(total.gradients, total.variables):
                with home_of(variable):
                    if slices.is_sparse(gradient):
                        gradient = slices.join_sparse([gradient])
                    gradients.append(
                        slices.mean_of(gradient, total.weight, variable.dtype.base_dtype)
                    )
            result.append(total._replace(gradients=gradients))
        return result

    def finish(self, record: Tensor, good: Tensor) -> tuple[Tensor, Tensor]:
        with tf.control_dependencies([record]):
            closed = guard.after([self._reset()], record)
        with tf.control_dependencies([self._fork.no]):
            kept = guard.after([cell.assign(total) for cell, total in self._totals], self._fork.no)
        record = guard.either(kept, closed)
        return record, records.is_good(record)

    def _add_gradient(self, gradient: Gradient, variable: Variable) -> Gradient:
        if gradient is None:
            return None
        with home_of(variable):
            if not slices.is_sparse(gradient):
                return self._add(gradient, variable.shape.as_list())
            values = self._add(gradient.values, [None, *variable.shape.as_list()[1:]])
            indices = self._add(tf.cast(gradient.indices, tf.int64), [None])
            return tf.IndexedSlices(values, indices, gradient.dense_shape)

    def _add(self, value: Tensor, shape: list[int | None]) -> Tensor:
        """Adds ``value`` to a new cell or, if the shape's first size is open, appends it."""
        cell = Cell("accumulated", value.dtype, shape)
        total = tf.concat([cell.read(), value], 0) if None in shape else cell.read() + value
        self._totals.append((cell, total))
        return total

    def _reset(self) -> Operation:
        resets = []
        for cell, _ in self._totals:
            with tf.device(cell.handle.device):
                resets.append(
                    cell.assign(tf.zeros([size or 0 for size in cell.shape.as_list()], cell.dtype))
                )
        return tf.group(resets)
