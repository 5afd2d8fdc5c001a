"""Measures one of this machine's devices, with chains of ops that belong to no model."""

from __future__ import annotations

import time
from typing import Callable

import numpy as np
import tensorflow as tf

from .._runner import device_names, gpus, peer_config, v1
from .hardware import Hardware

NO_COPY = 1e6  # GB/s. Logical CPU devices hand each other a pointer.


def hardware(towers: int, repeats: int = 10) -> Hardware:
    """With one thread for each op, a logical CPU device stands for one core."""
    devices = device_names(min(towers, 2))
    # On a CPU, tensors of a layer's size, which mostly stay in the caches.
    side = 4096 if gpus() else 512

    def seconds(op: Callable[[tf.Tensor], tf.Tensor], side: int, length: int, hops: int) -> float:
        """What each op adds to a chain that goes round ``hops`` devices."""
        config = peer_config(len(devices), (1, 0))
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
        with tf.Graph().as_default(), v1.Session(config=config) as sess:
            with tf.device(devices[0]):
                x = tf.constant(np.eye(side, dtype=np.float32))
            ends = []
            for index in range(2 * length):
                with tf.device(devices[index % hops]):
                    x = op(x)
                    if (index + 1) % length == 0:
                        ends.append(x[0, 0])  # A fetch waits for the device.
            half, whole = (_best_seconds(sess.make_callable(end), repeats) for end in ends)
        # On a busy machine the difference can vanish; the whole chain's mean is then the better.
        return (whole - half) / length if whole > 1.2 * half else whole / (2 * length)

    def product(x: tf.Tensor) -> tf.Tensor:
        return tf.matmul(x, x)

    def square(x: tf.Tensor) -> tf.Tensor:
        return x * x

    size = 4 * side**2
    tflops = 2 * side**3 / seconds(product, side, 4, 1) / 1e12
    memory = seconds(square, side, 20, 1)
    op = seconds(square, 2, 200, 1)
    link = max(seconds(square, 2, 200, len(devices)) - op, 0.0)
    link_speed = NO_COPY
    if gpus() and len(devices) > 1:
        link_speed = size / max(seconds(square, side, 20, 2) - memory, size / NO_COPY / 1e9) / 1e9
    return Hardware(tflops, tflops, 3 * size / memory / 1e9, 1e6 * op, link_speed, 1e6 * link)


def _best_seconds(work: Callable[[], object], repeats: int) -> float:
    work()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
