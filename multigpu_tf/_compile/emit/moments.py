"""A mean and a variance over all towers and ranks, from one sum.

Each tower gives its count, its sum and its sum of squares, in float64. ``E[x^2] - E[x]^2`` loses
digits when the mean is large, but float64 has them to spare for float32 data.
"""

from __future__ import annotations

from typing import Sequence

import numpy as np

from multigpu_tf._compile.emit.lengths import product
from multigpu_tf._reduce.slices import widen
from multigpu_tf._tf.compat import Tensor, tf

# The mean of one part in k lies within sqrt(k) deviations of the whole mean.
_SAMPLE_PARTS = 16


def count_along(x: Tensor, axes: Sequence[int]) -> Tensor:
    """How many elements lie along ``axes``, in float64."""
    stated = [x.shape.as_list()[axis] if x.shape.ndims else None for axis in axes]
    known = int(np.prod([length for length in stated if length is not None]))
    open_axes = [axis for axis, length in zip(axes, stated) if length is None]
    if not open_axes:
        return tf.constant(known, tf.float64)
    lengths = tf.unstack(tf.shape(x), x.shape.ndims) if x.shape.ndims else tf.shape(x)
    return product([*(tf.cast(lengths[axis], tf.float64) for axis in open_axes), known])


def local(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """One tower's count, mean, and sum of squared deviations, in float64. ``axes`` are kept.

    It centers images on the mean of the first rows along ``axes[0]``. That is as accurate as
    centering on the mean itself, and XLA can then take both sums in one pass.
    """
    count = count_along(x, axes)
    size = tf.maximum(count, 1)
    if x.shape.ndims in (1, 2):  # for a matrix, a sample's ops would cost more than the pass
        sample, sampled = widen(x), size
    else:
        rows = (tf.shape(x)[axes[0]] + (_SAMPLE_PARTS - 1)) // _SAMPLE_PARTS
        sample = widen(x[(*[slice(None)] * axes[0], slice(rows))])
        sampled = tf.maximum(count_along(sample, axes), 1)
    named = tf.constant(axes, tf.int32)
    center = _sum(sample, named) / tf.cast(sampled, sample.dtype)
    centered = widen(x) - center
    first, second = (tf.cast(_sum(t, named), tf.float64) for t in (centered, tf.square(centered)))
    offset = first / size
    return count, tf.cast(center, tf.float64) + offset, second - first * offset


def _sum(x: Tensor, axes: Tensor) -> Tensor:
    return tf.raw_ops.Sum(input=x, axis=axes, keep_dims=True)


def to_sums(count: Tensor, mean: Tensor, squares: Tensor) -> Tensor:
    """What ``local`` found, as a term of the sum over towers."""
    total = count * mean
    return tf.stack([count + tf.zeros_like(mean), total, squares + total * mean])


def from_sums(sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The count, the mean and the variance."""
    count, total, squares = tf.unstack(sums, 3)
    mean = total / count
    # Rounding can leave a constant column slightly negative. A maximum might drop a NaN.
    return count, mean, tf.abs(squares / count - tf.square(mean))


def to_row(count: Tensor, mean: Tensor, squares: Tensor) -> Tensor:
    """What ``local`` found, as a row of a table of all towers. Sums would round float64 data."""
    return tf.stack([count + tf.zeros_like(mean), mean, squares])


def from_table(table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The count, the mean and the variance."""
    counts, means, squares = tf.unstack(table, 3, axis=1)
    count = tf.reduce_sum(counts, 0)
    mean = tf.reduce_sum(counts * means, 0) / count
    return count, mean, tf.reduce_sum(squares + counts * tf.square(means - mean), 0) / count
