"""A batch as the towers get it.

An empty shard would make every mean NaN. Such a tower gets a copy of the batch's first row
instead, and a share of 0, which keeps that row out of every result.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from multigpu_tf._batches import shard_sizes
from multigpu_tf._graph.compat import Tensor, tf


class Shards(NamedTuple):
    """Each number is a Python float where it is known at build time, else a float64 tensor."""

    columns: list[dict[str, Tensor]]
    shares: list[Any]  # each tower's fraction of the rows
    rows: Any
    full_batch: int | None = None  # the rows of a full batch over all ranks, where that is fixed
    is_balanced: bool = True  # whether the rows are shared out as `shard_sizes` says

    def tensors(self) -> list[Tensor]:
        return [*(t for shard in self.columns for t in shard.values()), *self.shares, self.rows]


@functools.lru_cache(maxsize=256)
def layout(rows: int, towers: int) -> tuple[list[slice], np.ndarray]:
    """Each tower's rows, and the vector of their shares followed by the row count."""
    sizes = shard_sizes(rows, towers)
    stops = np.cumsum(sizes).tolist()
    cuts = [slice(stop - size, stop) if size else slice(0, 1) for size, stop in zip(sizes, stops)]
    return cuts, np.array([size / max(rows, 1) for size in sizes] + [rows], np.float64)


def layout_placeholder(towers: int) -> tuple[Tensor, list[Tensor], Tensor]:
    """The placeholder for ``layout``'s vector, the shares and the row count.

    Every tensor of a feed depends on it, so its name is what a stray fetch reports.
    """
    vector = tf.placeholder(tf.float64, [towers + 1], name="fetch_this_only_through_feed.steps")
    *shares, rows = tf.unstack(vector)
    return vector, shares, rows


def full_shards(columns: list[dict[str, Tensor]], batch_size: int, devices: list[str]) -> Shards:
    """A full batch, whose shares and row count are constants."""
    numbers = []
    for device, number in zip([*devices, devices[0]], layout(batch_size, len(devices))[1]):
        with tf.device(device):
            numbers.append(tf.constant(number, tf.float64))
    return Shards(columns, numbers[:-1], numbers[-1])
