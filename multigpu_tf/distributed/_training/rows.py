"""The sum over ranks of a large table's sparse gradient. Only the rows in use travel.

The ranks gather their row numbers, and then add up a small table of the rows that any of them uses.
Gathering the values instead would cost more than the whole table once many ranks use the same rows.
"""

from __future__ import annotations

from typing import Callable

from multigpu_tf._reduce import slices
from multigpu_tf._reduce.slices import Gradient
from multigpu_tf._tf.compat import Tensor, Variable, tf

# "Gather" or "Add" over the ranks, of a tensor whose length follows from the number given with it.
SizedCollective = Callable[[str, Tensor, Tensor], Tensor]

# A smaller table costs less to send whole, with the other gradients, than two more collectives do.
_LARGE_BYTES = 256 << 10
_FEWEST_ROWS = 16


def is_large(variable: Variable) -> bool:
    return variable.shape.num_elements() * slices.wide_dtype(variable.dtype).size > _LARGE_BYTES


class RowSum:
    """A collective has one shape on all ranks, so the rows are padded to one of a few lengths.

    Attributes:
        overflows: 1 for each of those lengths that is too short for this rank's rows, else 0.
    """

    def __init__(self, gradient: Gradient, variable: Variable) -> None:
        """``gradient`` is sparse and of a wide dtype, or None."""
        self._shape, dtype = variable.shape.as_list(), slices.wide_dtype(variable.dtype)
        self._lengths = [min(_FEWEST_ROWS, self._shape[0])]
        while self._lengths[-1] < self._shape[0]:
            self._lengths.append(min(2 * self._lengths[-1], self._shape[0]))
        if gradient is None:
            self._values, indices = tf.zeros([0, *self._shape[1:]], dtype), tf.zeros([0], tf.int64)
        else:
            self._values, indices = gradient.values, tf.cast(gradient.indices, tf.int64)
        # A GPU lets a bad index through, and drops its gradient. Row -1 is dropped here too.
        self._indices = tf.where_v2((indices >= 0) & (indices < self._shape[0]), indices, -1)
        self._own = _distinct_rows(self._indices)
        self.overflows = tf.cast(self._too_short(self._own), dtype)

    def total(
        self, collective: SizedCollective, overflows: Tensor, compressed: tf.DType | None
    ) -> Gradient:
        """``overflows`` is the sum of that attribute over the ranks."""
        size, length = self._first_that_fits(overflows > 0)
        padded = tf.pad(self._own, [[0, length - tf.size(self._own)]], constant_values=-1)
        rows = tf.sort(_distinct_rows(collective("Gather", padded, size)))

        size, length = self._first_that_fits(self._too_short(rows))
        places = tf.where_v2(self._indices < 0, -1, tf.searchsorted(rows, self._indices))
        own = tf.unsorted_segment_sum(self._values, places, length)
        table = collective("Add", tf.cast(own, compressed or own.dtype), size)
        values = tf.cast(table[: tf.size(rows)], own.dtype)
        values.set_shape([None, *self._shape[1:]])
        return tf.IndexedSlices(values, rows, tf.constant(self._shape, tf.int64))

    def _too_short(self, rows: Tensor) -> Tensor:
        return tf.constant(self._lengths) < tf.size(rows)

    def _first_that_fits(self, too_short: Tensor) -> tuple[Tensor, Tensor]:
        position = tf.reduce_sum(tf.cast(too_short, tf.int32))
        return position, tf.gather(self._lengths, position)


def _distinct_rows(indices: Tensor) -> Tensor:
    return tf.unique(tf.boolean_mask(indices, indices >= 0)).y
