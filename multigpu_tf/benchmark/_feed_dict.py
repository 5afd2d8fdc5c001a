"""Peer: the tower loop that people write by hand."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from ._runner import SessionRunner, adam, device_names, get_variables, peer_config, row_losses, v1
from ._workloads import Workload


class FeedDictLoop(SessionRunner):
    """Placeholders of static shape on each tower, ``add_n``, and one ``Session.run`` a step."""

    def __init__(self, workload: Workload, towers: int, threads: tuple[int, int] = (0, 0)) -> None:
        super().__init__(workload)
        self.data = workload.data()
        self.random = np.random.default_rng(0)
        self.inputs = []
        with tf.Graph().as_default():
            variables = get_variables(workload)
            gradients = []
            offset = 0
            for device, size in zip(device_names(towers), workload.shard_sizes(towers)):
                with tf.device(device):
                    x = v1.placeholder(tf.float32, [size, *workload.row_shape])
                    y = v1.placeholder(tf.int32, [size])
                    losses = row_losses(workload.model, variables, x, y)
                    loss = tf.reduce_sum(losses) / workload.batch_size
                    gradients.append(tf.gradients(loss, variables))
                self.inputs.append((x, y, slice(offset, offset + size)))
                offset += size
            totals = [tf.add_n(list(parts)) for parts in zip(*gradients)]
            self.step = adam().apply_gradients(zip(totals, variables))
            self.start(v1.Session(config=peer_config(towers, threads)))

    def train(self, epochs: int) -> None:
        for _ in range(epochs):
            for rows in self.random.permutation(self.workload.rows).reshape(
                self.workload.steps, -1
            ):
                feed_dict = {}
                for x, y, shard in self.inputs:
                    feed_dict[x] = self.data["x"].take(rows[shard], axis=0)
                    feed_dict[y] = self.data["y"].take(rows[shard])
                self.sess.run(self.step, feed_dict)
