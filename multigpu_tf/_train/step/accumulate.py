"""Adds up the gradients of several batches."""

from __future__ import annotations

import contextlib
from typing import Any, ContextManager, Sequence

from multigpu_tf._reduce import slices
from multigpu_tf._reduce.slices import Gradient, Partial
from multigpu_tf._reduce.sums import home_of
from multigpu_tf._tf.cells import Cell
from multigpu_tf._tf.compat import Operation, Tensor, Variable, tf
from multigpu_tf._train.step import guard, records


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

    def opens(self) -> Tensor | None:
        """Whether this batch is the first of its update; None if all are."""
        return None

    def or_if_open(self, op: Operation, record: Tensor) -> Operation:
        """An op that follows ``op`` on a closing batch, and the sums on any other."""
        return op

    def closing(self) -> ContextManager[Any]:
        """The scope of ops that run only on an update's last batch."""
        return contextlib.nullcontext()

    def means(self, totals: Sequence[Partial]) -> Sequence[Partial]:
        """What ``add`` gave, as the gradient of one large batch."""
        return totals

    def finish(
        self, record: Tensor, good: Tensor, updates: Sequence[Operation]
    ) -> tuple[Tensor, Tensor]:
        """The record and verdict of any batch, from a closing one's. Each runs ``updates``."""
        return record, good


class Accumulator(OneBatch):
    def __init__(self) -> None:
        super().__init__()
        self._totals: list[tuple[Cell, Tensor]] = []
        self._listed: dict[Cell, tf.DType] = {}  # the cells that hold lists

    def opens(self) -> Tensor:
        return tf.equal(self._add(tf.constant(1.0), []), 1)

    def or_if_open(self, op: Operation, record: Tensor) -> Operation:
        return guard.either(guard.after([op], record), self._fork.no).op

    def add(
        self, partials: Sequence[Partial], loss: Tensor, measured: list[Tensor]
    ) -> tuple[Sequence[Partial], Tensor]:
        totals = []
        for partial in partials:
            gradients, variables, weight = partial[:3]
            gradients = [
                self._add_gradient(slices.sum_of(gradient, weight), variable)
                for gradient, variable in zip(gradients, variables)
            ]
            if weight is not None:
                weight = self._add(slices.as_dtype(weight, tf.float64), [])
            totals.append(partial._replace(gradients=gradients, weight=weight))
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
                    gradients.append(
                        slices.mean_of(gradient, total.weight, variable.dtype.base_dtype)
                    )
            result.append(total._replace(gradients=gradients))
        return result

    def finish(
        self, record: Tensor, good: Tensor, updates: Sequence[Operation]
    ) -> tuple[Tensor, Tensor]:
        with tf.control_dependencies([record]):
            closed = guard.after([self._reset()], record)
        with tf.control_dependencies([self._fork.no]):
            stores = [cell.assign(total) for cell, total in self._totals]
            kept = guard.after([*stores, *updates], self._fork.no)
        record = guard.either(kept, closed)
        return record, records.is_good(record)

    def _add_gradient(self, gradient: Gradient, variable: Variable) -> Gradient:
        if gradient is None:
            return None
        with home_of(variable):
            if not slices.is_sparse(gradient):
                return self._add(gradient, variable.shape.as_list())
            values = self._append(gradient.values, variable.shape.as_list()[1:])
            indices = self._append(tf.cast(gradient.indices, tf.int64), [])
            return tf.IndexedSlices(values, indices, gradient.dense_shape)

    def _add(self, value: Tensor, shape: list[int]) -> Tensor:
        cell = Cell("accumulated", value.dtype, shape)
        self._totals.append((cell, cell.read() + value))
        return self._totals[-1][1]

    def _append(self, rows: Tensor, row_shape: list[int]) -> Tensor:
        """All of the update's rows. They wait in a list, as joining each time would copy them."""
        cell = Cell("accumulated", tf.variant, [])
        longer = tf.raw_ops.TensorListPushBack(input_handle=cell.read(), tensor=rows)
        self._totals.append((cell, longer))
        self._listed[cell] = rows.dtype
        with tf.control_dependencies([guard.Fork(self.closes, self.closes).yes]):
            joined, _ = tf.raw_ops.TensorListConcatV2(
                input_handle=longer,
                element_shape=[-1, *row_shape],
                leading_dims=tf.zeros([0], tf.int64),
                element_dtype=rows.dtype,
            )
        joined.set_shape([None, *row_shape])
        return joined

    def _reset(self) -> Operation:
        resets = []
        for cell, _ in self._totals:
            with tf.device(cell.handle.device):
                if cell in self._listed:
                    nothing = tf.raw_ops.EmptyTensorList(
                        element_shape=-1, max_num_elements=-1, element_dtype=self._listed[cell]
                    )
                else:
                    nothing = tf.zeros(cell.shape, cell.dtype)
                resets.append(cell.assign(nothing))
        return tf.group(resets)
