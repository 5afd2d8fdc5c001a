"""Arithmetic that treats dense and sparse gradients alike."""

from __future__ import annotations

import enum
from typing import Any, Callable, NamedTuple, Sequence

from multigpu_tf._tf.compat import Tensor, Variable, tf

Gradient = Any  # a tensor, an IndexedSlices or None


class Extent(enum.Enum):
    """What a rank's gradient stands for."""

    RANK = "the gradient on its own rows"
    TERM = "its term in the gradient on all ranks' rows"
    BATCH = "the gradient on all ranks' rows"


class Partial(NamedTuple):
    """A gradient over part of a batch. Parts combine as a mean by ``weight``, or else as a sum."""

    gradients: list[Gradient]
    variables: list[Variable]
    weight: Any
    # Whether the gradients already hold their weight, which on a full batch adds up to 1.
    is_weighted: bool = False
    extent: Extent = Extent.RANK
    # Whether a sparse gradient must go on listing a row once for each use, as one device's does.
    keeps_repeats: bool = False


def is_sparse(gradient: Gradient) -> bool:
    return isinstance(gradient, tf.IndexedSlices)


def values_of(gradient: Gradient) -> Tensor:
    return gradient.values if is_sparse(gradient) else gradient


def map_values(function: Callable[[Tensor], Tensor], gradient: Gradient) -> Gradient:
    if gradient is None:
        return None
    if is_sparse(gradient):
        return tf.IndexedSlices(function(gradient.values), gradient.indices, gradient.dense_shape)
    return function(gradient)


def wide_dtype(dtype: Any) -> Any:
    """The dtype in which to add up values of ``dtype``: half precision would overflow."""
    return tf.float32 if dtype in (tf.float16, tf.bfloat16) else dtype.base_dtype


def widen(tensor: Tensor) -> Tensor:
    return tf.cast(tensor, wide_dtype(tensor.dtype))


def scale(gradient: Gradient, factor: Any) -> Gradient:
    """``gradient * factor``, computed in at least single precision."""

    def times(values: Tensor) -> Tensor:
        wide = widen(values)
        return tf.cast(wide * as_dtype(factor, wide.dtype), values.dtype)

    return map_values(times, gradient)


def as_dtype(number: Any, dtype: Any) -> Tensor:
    """Like ``tf.cast``, which would round a Python float to float32 on the way."""
    return tf.cast(number, dtype) if tf.is_tensor(number) else tf.constant(number, dtype)


def concat(parts: Sequence[Gradient]) -> Gradient:
    """The sum of sparse gradients, which may list a row several times."""
    if len(parts) == 1:
        return parts[0]
    dtypes = {part.indices.dtype for part in parts}
    index_dtype = dtypes.pop() if len(dtypes) == 1 else tf.int64
    indices = tf.concat([tf.cast(part.indices, index_dtype) for part in parts], 0)
    values = tf.concat([part.values for part in parts], 0)
    return tf.IndexedSlices(values, indices, parts[0].dense_shape)


def without_repeats(gradient: Gradient, variable: Variable) -> Gradient:
    """The same sum, with each row listed once."""
    if not is_sparse(gradient):
        return gradient
    with tf.device(variable.device):
        rows, positions = tf.unique(gradient.indices)
        summed = tf.unsorted_segment_sum(widen(gradient.values), positions, tf.size(rows))
        return tf.IndexedSlices(tf.cast(summed, gradient.dtype), rows, gradient.dense_shape)


def to_dense(gradient: Gradient, variable: Any) -> Tensor:
    if not is_sparse(gradient):
        return gradient
    rows = variable.shape[0] if gradient.dense_shape is None else gradient.dense_shape[0]
    dense = tf.unsorted_segment_sum(gradient.values, gradient.indices, rows)
    dense.set_shape(variable.shape)
    return dense


def sum_of(mean: Gradient, weight: Any) -> Gradient:
    """A mean gradient times its weight, in a wide dtype. A weight of None is 1."""

    def times(values: Tensor) -> Tensor:
        values = widen(values)
        return values if weight is None else values * as_dtype(weight, values.dtype)

    return map_values(times, mean)


def mean_of(total: Gradient, weight: Any, dtype: Any) -> Gradient:
    """Undoes ``sum_of``; 0 where there is no weight."""

    def over(values: Tensor) -> Tensor:
        if weight is not None:
            values *= tf.math.divide_no_nan(
                as_dtype(1, values.dtype), as_dtype(weight, values.dtype)
            )
        return tf.cast(values, dtype)

    return map_values(over, total)
