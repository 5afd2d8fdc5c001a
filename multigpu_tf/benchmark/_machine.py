"""The machine's description, and how fast it multiplies matrices."""

from __future__ import annotations

import math
import os
import platform
import time
from pathlib import Path
from typing import Any, Callable

import numpy as np
import tensorflow as tf

from ._runner import device_names, gpus, v1


def describe() -> dict[str, Any]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {
        "processor": _processor(),
        "cores": cores,
        "gpus": len(gpus()),
        "python": platform.python_version(),
        "tensorflow": tf.__version__,
        "matmul_flops": _matmul_flops(),
    }


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _matmul_flops() -> float:
    """The best float32 rate of one GPU, or of all cores together by TensorFlow or NumPy."""
    size = 8192 if gpus() else 1024
    with tf.Graph().as_default(), v1.Session() as sess:
        with tf.device(device_names(1)[0]):
            matrix = v1.Variable(tf.random.normal([size, size]), use_resource=True)
            # One element is fetched: that waits for the device, and copies next to nothing.
            corner = tf.matmul(matrix, matrix)[0, 0]
        sess.run(matrix.initializer)
        seconds = _best_seconds(lambda: sess.run(corner))
        if not gpus():
            array = sess.run(matrix)
            seconds = min(seconds, _best_seconds(lambda: np.matmul(array, array)))
    return 2 * size**3 / seconds


def _best_seconds(work: Callable[[], Any]) -> float:
    best = math.inf
    for _ in range(20):
        start = time.perf_counter()
        work()
        best = min(best, time.perf_counter() - start)
    return best
