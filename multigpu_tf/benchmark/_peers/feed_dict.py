"""Peer: the tower loop that people write by hand."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from .._runner import (
    SessionRunner,
    device_names,
    forward,
    get_variables,
    join_slices,
    move_averages,
    optimizer,
    peer_config,
    placeholders,
    v1,
)
from .._workloads import Workload


class FeedDictLoop(SessionRunner):
    """Placeholders of static shape on each tower, ``add_n``, and one ``Session.run`` a step."""

    def __init__(self, workload: Workload, towers: int, threads: tuple[int, int] = (0, 0)) -> None:
        super().__init__(workload)
        self.data = workload.data()
        self.random = np.random.default_rng(0)
        self.inputs = []
        with tf.Graph().as_default():
            weights, averages = get_variables(workload)
            updates: list[tf.Operation] = []
            gradients = []
            offset = 0
            for device, size in zip(device_names(towers), workload.shard_sizes(towers)):
                with tf.device(device):
                    x, y = placeholders(workload, size)
                    losses, statistics = forward(workload, weights, x, y)
                    updates = updates or move_averages(averages, statistics)
                    loss = tf.reduce_sum(losses) / workload.batch_size
                    gradients.append(tf.gradients(loss, weights))
                self.inputs.append((x, y, slice(offset, offset + size)))
                offset += size
            totals = [
                join_slices(parts) if isinstance(parts[0], tf.IndexedSlices) else tf.add_n(parts)
                for parts in zip(*gradients)
            ]
            self.step = tf.group(optimizer(workload).apply_gradients(zip(totals, weights)), updates)
            self.start(v1.Session(config=peer_config(towers, threads)))

    def train(self, epochs: int) -> None:
        for _ in range(epochs):
            for rows in self.random.permutation(self.workload.rows).reshape(
                self.workload.steps, -1
            ):
                feed_dict = {}
                for x, y, shard in self.inputs:
                    feed_dict[x] = self.data["x"].take(rows[shard], axis=0)
                    feed_dict[y] = self.data["y"].take(rows[shard], axis=0)
                self.sess.run(self.step, feed_dict)
