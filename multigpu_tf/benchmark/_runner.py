"""What the runners share: the model, the optimizer, the clock and the judge of the loss."""

from __future__ import annotations

import contextlib
import re
import time
from pathlib import Path
from typing import Any, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from ._models.model import Forward
from ._workloads import FIRST_ACCUMULATOR, LEARNING_RATES, STATISTICS_RATE, Workload

v1 = tf.compat.v1

JUDGED_ROWS = 2048
SETTLING_SECONDS = 30


class Variables(NamedTuple):
    weights: list[tf.Variable]
    averages: list[tf.Variable]  # Batch norm's moving means and variances.


def forward(
    workload: Workload, weights: Sequence[tf.Tensor], x: tf.Tensor, y: tf.Tensor
) -> Forward:
    """The model on whole tables, of which only the rows in use are read."""
    ids = workload.network.ids(x)
    dense = len(weights) - len(ids)
    rows = [tf.gather(table, own) for table, own in zip(weights[dense:], ids)]
    return workload.network.forward(iter([*weights[:dense], *rows]), x, y)


def move_averages(
    averages: Sequence[tf.Variable], statistics: Sequence[tf.Tensor]
) -> list[tf.Operation]:
    return [
        average.assign_sub((average - value) * STATISTICS_RATE, read_value=False)
        for average, value in zip(averages, statistics)
    ]


def get_variables(workload: Workload) -> Variables:
    """The model's variables in the current variable scope.

    ``load_first_weights`` feeds the first weights: as constants, tables would bloat the graph.
    """

    def variable(name: str, shape: Sequence[int], value: float, trainable: bool) -> tf.Variable:
        start = v1.constant_initializer(value) if value else v1.zeros_initializer()
        return v1.get_variable(name, shape, tf.float32, start, None, trainable, use_resource=True)

    weights, averages = enumerate(workload.parameters()), enumerate(workload.statistics())
    return Variables(
        [variable(f"weight_{index}", own.shape, 0, True) for index, own in weights],
        [variable(f"average_{index}", own.shape, own.mean, False) for index, own in averages],
    )


def load_first_weights(sess: tf.compat.v1.Session, workload: Workload) -> Variables:
    """Initializes all variables of the default graph, and returns the model's."""
    with v1.variable_scope(v1.get_variable_scope(), reuse=True):
        variables = get_variables(workload)
    first = [variable.initializer.inputs[1] for variable in variables.weights]
    sess.run(v1.global_variables_initializer(), dict(zip(first, workload.initial_weights())))
    return variables


def placeholders(workload: Workload, rows: int | None) -> tuple[tf.Tensor, tf.Tensor]:
    network = workload.network
    return (
        v1.placeholder(network.input_dtype, [rows, *network.row_shape]),
        v1.placeholder(tf.int32, [rows, *network.label_shape]),
    )


def optimizer(workload: Workload) -> tf.compat.v1.train.Optimizer:
    if workload.network.optimizer == "adagrad":
        return v1.train.AdagradOptimizer(LEARNING_RATES["adagrad"], FIRST_ACCUMULATOR)
    return v1.train.AdamOptimizer(LEARNING_RATES["adam"])


def join_slices(parts: Sequence[tf.IndexedSlices]) -> tf.IndexedSlices:
    """The sum of sparse gradients, still sparse. ``tf.add_n`` would make it dense."""
    return tf.IndexedSlices(
        tf.concat([part.values for part in parts], 0),
        tf.concat([part.indices for part in parts], 0),
        parts[0].dense_shape,
    )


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


def process_bytes(field: str) -> int | None:
    """One of the sizes in Linux's ``/proc/self/status``."""
    status = Path("/proc/self/status")
    found = re.search(rf"{field}:\s*(\d+)", status.read_text() if status.exists() else "")
    return 1024 * int(found[1]) if found else None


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

    def averages(self) -> list[np.ndarray]:
        """Batch norm's moving means and variances."""
        raise NotImplementedError

    def settle(self) -> None:
        """Trains for as long as the runner takes to choose how."""

    def choice(self) -> str:
        """What it has chosen, in words."""
        return ""

    def peak_memory(self) -> int | None:
        """In bytes: of the fullest GPU if TensorFlow has used any, else of this process."""
        found = [tf.config.experimental.get_memory_info(f"GPU:{i}") for i in range(len(gpus()))]
        return max((each["peak"] for each in found), default=0) or process_bytes("VmHWM")

    def timed(self, epochs: int) -> float:
        start = time.perf_counter()
        self.train(epochs)
        return time.perf_counter() - start

    def losses(self) -> tuple[float, float]:
        """The loss of the first weights and of the present ones, in a graph of its own."""
        data = {name: column[:JUDGED_ROWS] for name, column in self.workload.data().items()}
        both = self.workload.initial_weights(), self.weights()
        with tf.Graph().as_default(), v1.Session() as sess:
            weights = [v1.placeholder(tf.float32, value.shape) for value in both[0]]
            losses, _ = forward(self.workload, weights, *map(tf.constant, (data["x"], data["y"])))
            before, after = (sess.run(losses, dict(zip(weights, values))) for values in both)
        return float(before.mean()), float(after.mean())

    def close(self) -> None:
        self.resources.close()


class SessionRunner(Runner):
    """A runner whose model is ``get_variables`` in one graph."""

    def start(self, session: Any) -> None:
        """Call in the finished graph."""
        self.sess = session
        self.resources.callback(session.close)
        self.variables = load_first_weights(session, self.workload)

    def weights(self) -> list[np.ndarray]:
        return self.sess.run(self.variables.weights)

    def averages(self) -> list[np.ndarray]:
        return self.sess.run(self.variables.averages)
