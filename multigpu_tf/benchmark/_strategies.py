"""Peers: ``MirroredStrategy`` and ``MultiWorkerMirroredStrategy``."""

from __future__ import annotations

import contextlib
import json
import math
import os
import socket
import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from ._processes import Skipped
from ._runner import Runner, device_names, gpus, row_losses
from ._workloads import LEARNING_RATE, Workload

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8  # AdamOptimizer's defaults.


class Mirrored(Runner):
    """All epochs inside one ``tf.function``, over rows that stay on each replica's device."""

    # Small gradients are reduced as one buffer; for large ones the copy costs more than it saves.
    PACK_BELOW_BYTES: float = 1 << 18

    def __init__(
        self,
        workload: Workload,
        towers: int,
        xla: bool = False,
        threads: tuple[int, int] = (0, 0),
    ) -> None:
        super().__init__(workload)
        if not hasattr(tf.distribute.Strategy, "distribute_datasets_from_function"):
            raise Skipped(f"TensorFlow {tf.__version__} is too old for this peer")
        tf.config.threading.set_intra_op_parallelism_threads(threads[0])
        tf.config.threading.set_inter_op_parallelism_threads(threads[1])
        self.strategy = self.make_strategy(towers)
        weights = workload.initial_weights()
        with self.strategy.scope():
            self.variables = [tf.Variable(value) for value in weights]
            self.moments = [(tf.Variable(0 * value), tf.Variable(0 * value)) for value in weights]
        self.beta_powers = tf.constant(BETA_1), tf.constant(BETA_2)
        self.packs = sum(value.nbytes for value in weights) < self.PACK_BELOW_BYTES
        shards = workload.shard_data(self.strategy.num_replicas_in_sync)
        on_host = self.strategy.experimental_distribute_values_from_function(
            lambda replica: tf.nest.map_structure(
                tf.constant, shards[replica.replica_id_in_sync_group]
            )
        )
        self.data = self.strategy.run(
            lambda shard: tf.nest.map_structure(tf.identity, shard), (on_host,)
        )
        self.gradients = (
            tf.function(self._gradients, jit_compile=True, autograph=False)
            if xla
            else self._gradients
        )
        self.loop = tf.function(self._loop, autograph=False)

    def make_strategy(self, towers: int) -> Any:
        if gpus():
            return tf.distribute.MirroredStrategy(device_names(towers))
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0],
            [tf.config.LogicalDeviceConfiguration() for _ in range(towers)],
        )
        return tf.distribute.MirroredStrategy(
            device_names(towers), tf.distribute.ReductionToOneDevice()
        )

    def _gradients(self, weights: list[Any], x: Any, y: Any) -> list[Any]:
        with tf.GradientTape() as tape:
            tape.watch(weights)
            losses = row_losses(self.workload.model, weights, x, y)
            loss = tf.reduce_sum(losses) / self.workload.batch_size
        return tape.gradient(loss, weights)

    def _shuffled_batches(self, shard: dict[str, Any]) -> dict[str, Any]:
        order = tf.random.shuffle(tf.range(shard["y"].shape[0]))
        order = tf.reshape(order, [self.workload.steps, -1])
        return {name: tf.gather(column, order) for name, column in shard.items()}

    def _all_reduce(self, gradients: list[Any]) -> list[Any]:
        if self.strategy.num_replicas_in_sync == 1:
            return gradients
        replica = tf.distribute.get_replica_context()
        if not self.packs:
            return replica.all_reduce("sum", gradients)
        flat = tf.concat([tf.reshape(gradient, [-1]) for gradient in gradients], 0)
        sizes = [gradient.shape.num_elements() for gradient in gradients]
        parts = tf.split(replica.all_reduce("sum", flat), sizes)
        return [tf.reshape(part, gradient.shape) for part, gradient in zip(parts, gradients)]

    def _step(self, batches: dict[str, Any], index: Any, beta_powers: Any) -> None:
        weights = [tf.convert_to_tensor(variable) for variable in self.variables]
        gradients = self.gradients(weights, batches["x"][index], batches["y"][index])
        # The kernel behind every other runner's Adam. An optimizer object would reduce the
        # gradients again, one by one.
        for variable, (m, v), gradient in zip(
            self.variables, self.moments, self._all_reduce(gradients)
        ):
            tf.raw_ops.ResourceApplyAdam(
                var=variable.handle,
                m=m.handle,
                v=v.handle,
                beta1_power=beta_powers[0],
                beta2_power=beta_powers[1],
                lr=LEARNING_RATE,
                beta1=BETA_1,
                beta2=BETA_2,
                epsilon=EPSILON,
                grad=gradient,
            )

    def _loop(self, epochs: Any, data: Any, beta_powers: Any) -> Any:
        def epoch(count: Any, powers: Any) -> Any:
            batches = self.strategy.run(self._shuffled_batches, (data,))

            def step(index: Any, powers: Any) -> Any:
                self.strategy.run(self._step, (batches, index, powers))
                return index + 1, (powers[0] * BETA_1, powers[1] * BETA_2)

            steps = self.workload.steps
            return count + 1, tf.while_loop(lambda index, _: index < steps, step, (0, powers))[1]

        return tf.while_loop(lambda count, _: count < epochs, epoch, (0, beta_powers))[1]

    def train(self, epochs: int) -> None:
        self.beta_powers = self.loop(tf.constant(epochs), self.data, self.beta_powers)
        self.variables[-1].numpy()  # Waits for the device.

    def weights(self) -> list[np.ndarray]:
        return [variable.numpy() for variable in self.variables]


class MultiWorkerMirrored(Mirrored):
    """The same loop as one of several processes on this machine."""

    PACK_BELOW_BYTES = math.inf  # Each collective is a round trip between processes.

    def __init__(
        self, workload: Workload, towers: int, rank: int, addresses: list[str], **options: Any
    ) -> None:
        self.rank = rank
        self.addresses = addresses
        super().__init__(workload, towers, **options)

    def make_strategy(self, towers: int) -> Any:
        if gpus():
            tf.config.set_visible_devices(gpus()[self.rank * towers :][:towers], "GPU")
        elif towers > 1:
            raise Skipped("MultiWorkerMirroredStrategy takes one CPU device for each worker")
        os.environ["TF_CONFIG"] = json.dumps(
            {"cluster": {"worker": self.addresses}, "task": {"type": "worker", "index": self.rank}}
        )
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        if not _keep_to_loopback(int(self.addresses[self.rank].rpartition(":")[2])):
            warnings.warn(
                "MultiWorkerMirroredStrategy listens on all interfaces, with no authentication.",
                stacklevel=1,
            )
        return strategy


def _keep_to_loopback(port: int) -> bool:
    """TensorFlow's server listens on every interface, whatever its address says. Needs Linux."""
    restricted = False
    for name in os.listdir("/proc/self/fd") if os.path.isdir("/proc/self/fd") else []:
        with contextlib.suppress(OSError):  # Most descriptors are not sockets.
            with socket.fromfd(int(name), socket.AF_INET6, socket.SOCK_STREAM) as found:
                listens = found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if listens and found.getsockname()[1] == port:
                    found.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
                    restricted = True
    return restricted
