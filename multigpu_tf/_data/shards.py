"""A batch as the towers get it.

An empty shard would make every mean NaN. Such a tower gets a copy of the batch's first row
instead, and a share of 0, which keeps that row out of every result.
"""

from __future__ import annotations

import functools
from typing import Any, Mapping, NamedTuple

import numpy as np

from multigpu_tf._data.columns import AnyTensor, row_count, tensors_of
from multigpu_tf._data.host.batches import shard_sizes
from multigpu_tf._data.nesting import Nesting
from multigpu_tf._tf.compat import Tensor, tf


class Shards(NamedTuple):
    """Each number is a Python float where it is known at build time, else a float64 tensor."""

    columns: list[dict[str, AnyTensor]]
    shares: list[Any]  # each tower's fraction of the rows
    rows: Any
    full_batch: int | None = None  # the rows of a full batch over all ranks, where that is fixed
    is_balanced: bool = True  # whether the rows are shared out as `shard_sizes` says
    nesting: Nesting | None = None  # how the model sees the columns; by default as a dict

    def tensors(self) -> list[Tensor]:
        held = [t for shard in self.columns for each in shard.values() for t in tensors_of(each)]
        return [*held, *self.shares, self.rows]


def same_rows(columns: Mapping[str, AnyTensor], what: str) -> Any:
    """The row count: a Python int if it is static, else a tensor that checks all columns."""
    static = {n: t.shape.as_list()[0] if t.shape.ndims else None for n, t in columns.items()}
    known = {name: rows for name, rows in static.items() if rows is not None}
    if len(set(known.values())) > 1:
        raise ValueError(f"the columns of {what} differ in their number of rows: {known}")
    if len(known) == len(static):
        return next(iter(known.values()))
    (first, rows), *others = [(name, row_count(tensor)) for name, tensor in columns.items()]
    checks = [
        tf.raw_ops.Assert(
            condition=tf.equal(length, rows),
            data=[f"columns {name!r} and {first!r} have rows:", length, rows],
        )
        for name, length in others
    ]
    with tf.control_dependencies(checks):
        return tf.identity(rows)


def cuts(rows: Any, towers: int) -> tuple[list[tuple[Any, Any]], list[Any]]:
    """Where each tower's rows start and stop, and how many are real. ``rows`` may be a tensor."""
    smaller, larger = (tf.minimum, tf.maximum) if tf.is_tensor(rows) else (min, max)
    size, extra = rows // towers, rows % towers
    edges = [index * size + smaller(index, extra) for index in range(towers + 1)]
    sizes = [stop - start for start, stop in zip(edges, edges[1:])]
    starts = [start * smaller(count, 1) for start, count in zip(edges, sizes)]
    return [(start, start + larger(count, 1)) for start, count in zip(starts, sizes)], sizes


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
