"""Sums over ranks of many tensors, in few collectives."""

from __future__ import annotations

import itertools
from typing import Callable, Sequence

from multigpu_tf._reduce import packing
from multigpu_tf._tf.compat import Tensor, tf

AllSum = Callable[[Tensor], Tensor]

# The last bucket cannot be hidden, so it should be a small part. But each costs a round of hops.
_WANTED_BUCKETS = 12
_LEAST_BYTES, _MOST_BYTES = 1 << 20, 16 << 20


def fused(add_up: AllSum, tensors: Sequence[Tensor]) -> list[Tensor]:
    """One collective per dtype."""
    return _in_buckets(add_up, tensors, float("inf"))


def overlapped(
    add_up: AllSum, gradients: Sequence[Tensor], compressed: tf.DType | None
) -> list[Tensor]:
    """The last layers' gradients cross while the backward pass still works on the first."""

    def add_up_halves(local: Tensor) -> Tensor:
        return tf.cast(add_up(tf.cast(local, compressed)), local.dtype)

    sizes = [each.shape.num_elements() * each.dtype.size for each in gradients]
    limit = min(max(sum(sizes) / _WANTED_BUCKETS, _LEAST_BYTES), _MOST_BYTES)
    order = _smallest_in_front(sizes, limit)
    ordered = [gradients[index] for index in order]
    totals = _in_buckets(add_up if compressed is None else add_up_halves, ordered, limit)
    return [total for _, total in sorted(zip(order, totals), key=lambda pair: pair[0])]


def _smallest_in_front(sizes: Sequence[int], limit: float) -> list[int]:
    """Indices, with up to a bucket's worth of small gradients moved to where they cross last.

    Towers add up small gradients in buffers that span many layers, so a bias of the last layer may
    be ready only with the first layer's. It would hold up its whole bucket.
    """
    small = [index for index, size in enumerate(sizes) if size < packing.SMALL_BYTES]
    small.sort(key=sizes.__getitem__)
    so_far = itertools.accumulate(sizes[index] for index in small)
    late = {index for index, total in zip(small, so_far) if total <= limit}
    return sorted(range(len(sizes)), key=lambda index: index not in late)


def _in_buckets(add_up: AllSum, tensors: Sequence[Tensor], limit: float) -> list[Tensor]:
    totals: list[Tensor] = [None] * len(tensors)
    # In the order in which a backward pass completes them.
    for bucket in sorted(packing.buckets(tensors, limit), key=min, reverse=True):
        members = [tensors[index] for index in bucket]
        for index, total in zip(bucket, packing.unpack(add_up(packing.pack(members)), members)):
            totals[index] = total
    return totals


def in_turn(all_sum: AllSum) -> AllSum:
    """``all_sum``, each after the one before. NCCL hangs if the ranks start in different orders."""
    totals: list[Tensor] = []

    def add_up(local: Tensor) -> Tensor:
        with tf.control_dependencies(totals[-1:]):
            totals.append(all_sum(local))
        return totals[-1]

    return add_up
