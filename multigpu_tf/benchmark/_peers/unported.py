"""A one-device program with ``feed_dict``, as its author left it."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from .._runner import (
    SessionRunner,
    forward,
    get_variables,
    move_averages,
    optimizer,
    placeholders,
    v1,
)
from .._workloads import Workload


class Unported(SessionRunner):
    def __init__(self, workload: Workload, towers: int) -> None:
        super().__init__(workload)
        self.data, self.random = workload.data(), np.random.default_rng(0)
        with tf.Graph().as_default():
            weights, averages = get_variables(workload)
            self.inputs = placeholders(workload, None)
            losses, statistics = forward(workload, weights, *self.inputs)
            loss = tf.reduce_mean(losses)
            step = optimizer(workload).minimize(loss)
            self.fetches = [loss, tf.group(step, move_averages(averages, statistics))]
            self.start(self.open(towers))

    def open(self, towers: int) -> tf.compat.v1.Session:
        return v1.Session()

    def train(self, epochs: int) -> None:
        (x, y), workload = self.inputs, self.workload
        for _ in range(epochs):
            for rows in self.random.permutation(workload.rows).reshape(workload.steps, -1):
                self.sess.run(self.fetches, {x: self.data["x"][rows], y: self.data["y"][rows]})
