"""The mean and variance of many parts, from one sum over them."""

from __future__ import annotations

from typing import Callable, NamedTuple, Sequence

from multigpu_tf._graph.compat import Tensor, tf


class Place(NamedTuple):
    """One part among all."""

    at: int
    of: int


def local_count(parts: Sequence[Tensor], total: Tensor) -> Tensor:
    """How many elements of ``parts`` went into each element of their sum, ``total``."""
    size = tf.add_n([tf.size(part, out_type=tf.int64) for part in parts])
    return tf.cast(size // tf.maximum(tf.size(total, out_type=tf.int64), 1), total.dtype)


def pooled(
    add_up: Callable[[Tensor], Tensor], place: Place, count: Tensor, mean: Tensor, squares: Tensor
) -> tuple[Tensor, Tensor]:
    """``squares`` is one part's sum of squared distances from its own ``mean``."""
    dtype, counts = mean.dtype, count * tf.ones_like(mean)
    if dtype != tf.float64:
        # E[x^2] - E[x]^2 loses digits when the mean is large, but float64 has them to spare.
        counts, mean, squares = (tf.cast(each, tf.float64) for each in (counts, mean, squares))
        own = tf.stack([counts, counts * mean, squares + counts * mean * mean])
        counts, sums, squares = tf.unstack(add_up(own), 3)
        mean = tf.math.divide_no_nan(sums, counts)
        variance = tf.maximum(tf.math.divide_no_nan(squares, counts) - mean * mean, 0)
        return tf.cast(mean, dtype), tf.cast(variance, dtype)
    # A sum of tables that each hold one part's numbers gathers them.
    own = tf.stack([counts, mean, squares])
    zeros = tf.zeros_like(own)
    table = add_up(tf.stack([own if at == place.at else zeros for at in range(place.of)], 1))
    counts, means, squares = tf.unstack(table, 3)
    count = tf.reduce_sum(counts, 0)
    mean = tf.math.divide_no_nan(tf.reduce_sum(counts * means, 0), count)
    spread = tf.reduce_sum(squares + counts * tf.square(means - mean), 0)
    return mean, tf.math.divide_no_nan(spread, count)
