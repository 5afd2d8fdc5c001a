"""What the runners share: the model, the optimizer, the clock and the judge of the loss."""

from __future__ import annotations

import contextlib
import time
from typing import Any, Sequence

import numpy as np
import tensorflow as tf

from ._workloads import LEARNING_RATE, Workload

v1 = tf.compat.v1

JUDGED_ROWS = 2048


def row_losses(model: str, weights: Sequence[Any], x: Any, y: Any) -> Any:
    """Each row's cross entropy. Every runner builds its model with this function."""
    for kernel, bias in (weights[0:2], weights[2:4]):
        if model == "cnn":
            x = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, kernel, 1, "SAME"), bias))
            x = tf.nn.max_pool2d(x, 2, 2, "VALID")
        else:
            x = tf.nn.bias_add(tf.matmul(x, kernel), bias)
            x = tf.tanh(x) if model == "policy" else tf.nn.relu(x)
    kernel, bias = weights[4:]
    if model == "cnn":
        x = tf.reshape(x, [-1, kernel.shape[0]])
    logits = tf.nn.bias_add(tf.matmul(x, kernel), bias)
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels=y, logits=logits)


def get_variables(workload: Workload) -> list[Any]:
    """The model's variables in the current variable scope."""
    return [
        v1.get_variable(
            f"weight_{index}",
            value.shape,
            initializer=v1.constant_initializer(value),
            use_resource=True,
        )
        for index, value in enumerate(workload.initial_weights())
    ]


def adam() -> Any:
    return v1.train.AdamOptimizer(LEARNING_RATE)


def gpus() -> list[Any]:
    return tf.config.experimental.list_physical_devices("GPU")


def device_names(towers: int) -> list[str]:
    kind = "gpu" if gpus() else "cpu"
    return [f"/{kind}:{index}" for index in range(towers)]


def peer_config(towers: int, threads: tuple[int, int]) -> Any:
    """A session's settings, made without this library's help."""
    return v1.ConfigProto(
        device_count={"CPU": 1 if gpus() else towers},
        allow_soft_placement=True,
        intra_op_parallelism_threads=threads[0],
        inter_op_parallelism_threads=threads[1],
    )


class Runner:
    """One way to train a workload. It lives in a process of its own."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.resources = contextlib.ExitStack()

    def train(self, epochs: int) -> None:
        """Trains, and returns only when the devices have finished."""
        raise NotImplementedError

    def weights(self) -> list[np.ndarray]:
        raise NotImplementedError

    def timed(self, epochs: int) -> float:
        start = time.perf_counter()
        self.train(epochs)
        return time.perf_counter() - start

    def losses(self) -> tuple[float, float]:
        """The loss of the first weights and of the present ones, in a graph of its own."""
        data = self.workload.data()
        both = self.workload.initial_weights(), self.weights()
        with tf.Graph().as_default(), v1.Session() as sess:
            x, y = tf.constant(data["x"][:JUDGED_ROWS]), tf.constant(data["y"][:JUDGED_ROWS])
            before, after = sess.run([row_losses(self.workload.model, w, x, y) for w in both])
        return float(before.mean()), float(after.mean())

    def close(self) -> None:
        self.resources.close()


class SessionRunner(Runner):
    """A runner whose model is the trainable variables of one graph."""

    def start(self, session: Any) -> None:
        """Call in the finished graph."""
        self.sess = session
        self.resources.callback(session.close)
        self.variables = v1.trainable_variables()
        self.sess.run(v1.global_variables_initializer())

    def weights(self) -> list[np.ndarray]:
        return self.sess.run(self.variables)
