"""Sums and gathers of any tensor, on collectives that take a few types and fixed shapes."""

from __future__ import annotations

from typing import Callable

import numpy as np

from multigpu_tf._reduce.slices import widen
from multigpu_tf._tf.compat import Tensor, tf
from multigpu_tf.distributed._training.buckets import AllSum
from multigpu_tf.distributed._training.rows import SizedCollective

_MOST_AXES = 16  # of a tensor whose rank only a run can tell


def total(all_sum: AllSum, sized: SizedCollective, local: Tensor) -> Tensor:
    flat = _flat(local)
    if local.shape.is_fully_defined():
        return _restored(all_sum(flat), local.shape, local)
    padded, size = _padded(flat, tf.size(flat))
    summed = _restored(sized("Add", padded, size)[: tf.size(flat)], tf.shape(local), local)
    summed.set_shape(local.shape)
    return summed


def pieces(
    table: Callable[[Tensor], Tensor], sized: SizedCollective, ranks: int, local: Tensor
) -> list[Tensor]:
    """One collective for the shapes, and one for the values."""
    if local.dtype == tf.string:
        lengths = pieces(table, sized, ranks, tf.strings.length(local))
        text = tf.io.decode_raw(tf.strings.reduce_join(tf.reshape(local, [-1])), tf.uint8)
        return list(map(_strings, pieces(table, sized, ranks, text), lengths))
    flat, axes = _flat(local), local.shape.ndims
    width = _MOST_AXES if axes is None else axes
    header = tf.concat([[tf.size(flat), tf.rank(local)], tf.shape(local), [0] * width], 0)
    headers = table(tf.reshape(header[: 2 + width], [2 + width]))
    padded, size = _padded(flat, tf.reduce_max(headers[:, 0]))
    rows = tf.unstack(tf.reshape(sized("Gather", padded, size), [ranks, -1]))
    return [
        _restored(row[: own[0]], own[2:] if axes is not None else own[2 : 2 + own[1]], local)
        for row, own in zip(rows, tf.unstack(headers))
    ]


def _flat(tensor: Tensor) -> Tensor:
    """In a type that the collectives take, and that loses nothing."""
    if tensor.dtype.is_complex:
        tensor = tf.stack([tf.math.real(tensor), tf.math.imag(tensor)])
    return tf.reshape(
        widen(tensor) if tensor.dtype.is_floating else tf.cast(tensor, tf.int64), [-1]
    )


def _restored(flat: Tensor, shape: Tensor | tf.TensorShape, like: Tensor) -> Tensor:
    flat = tf.complex(*tf.split(flat, 2)) if like.dtype.is_complex else flat
    return tf.reshape(tf.cast(flat, like.dtype.base_dtype), shape)


def _padded(flat: Tensor, least: Tensor) -> tuple[Tensor, Tensor]:
    """``flat`` at the first power of two that holds ``least``, and that power's exponent."""
    lengths = tf.constant(2 ** np.arange(31), tf.int32)
    size = tf.reduce_sum(tf.cast(lengths < least, tf.int32))
    return tf.pad(flat, [[0, tf.gather(lengths, size) - tf.size(flat)]]), size


def _strings(text: Tensor, lengths: Tensor) -> Tensor:
    characters = tf.constant(np.array([bytes([code]) for code in range(256)], object))
    joined = tf.strings.reduce_join(tf.gather(characters, tf.cast(text, tf.int32)))
    flat = tf.reshape(lengths, [-1])
    # Substr fails on an empty list of positions, so there is one to spare.
    starts, spans = tf.pad(tf.cumsum(flat), [[1, 0]]), tf.pad(flat, [[0, 1]])
    return tf.reshape(tf.strings.substr(joined, starts, spans)[:-1], tf.shape(lengths))
