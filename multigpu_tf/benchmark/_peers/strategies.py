"""Peers: ``MirroredStrategy`` and ``MultiWorkerMirroredStrategy``."""

from __future__ import annotations

import contextlib
import copy
import json
import math
import os
import socket
import warnings
from typing import Any, Sequence, Tuple

import numpy as np
import tensorflow as tf

from .._links import HOSTS
from .._processes import Skipped
from .._records import endless_batches
from .._runner import Runner, device_names, gpus, move_averages
from .._workloads import Workload
from .fused import BETAS, Fused

Rows = Tuple[tf.Tensor, tf.Tensor]  # A table's ids, and the gradient of each.


class Mirrored(Runner):
    """All epochs inside one ``tf.function``, over rows that stay on each replica's device.

    ``tables`` says where embedding tables live, and how their gradients' rows get there:

    - ``"single"``: one copy, updated once.
    - ``"gathered"``: a copy on each replica; the strategy gathers the rows.
    - ``"packed"``: a copy on each replica; the rows travel in the dense gradients' all-reduce.
    """

    # Small gradients are reduced as one buffer; for large ones the copy costs more than it saves.
    PACK_BELOW_BYTES: float = 1 << 18

    def __init__(
        self,
        workload: Workload,
        towers: int,
        xla: bool = False,
        threads: tuple[int, int] = (0, 0),
        tables: str = "gathered",
        sync: bool = False,
        whole_loop: bool = False,
    ) -> None:
        super().__init__(workload)
        if whole_loop and (towers > 1 or workload.tables()):
            raise Skipped("XLA compiles a loop for one device, and has no sparse update")
        self.sync = sync
        if not hasattr(tf.distribute.Strategy, "distribute_datasets_from_function"):
            raise Skipped(f"TensorFlow {tf.__version__} is too old for this peer")
        tf.config.threading.set_intra_op_parallelism_threads(threads[0])
        tf.config.threading.set_inter_op_parallelism_threads(threads[1])
        self.strategy = self.make_strategy(towers)
        self.table_mode = tables
        self._make_variables(towers)
        self.beta_powers = tuple(map(tf.constant, BETAS))
        size = sum(4 * own.variable.shape.num_elements() for own in self.dense)
        self.packs = size < self.PACK_BELOW_BYTES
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
        self.steps = self._steps
        if whole_loop:
            self.steps = tf.function(self._steps, jit_compile=True, autograph=False)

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

    def _make_variables(self, towers: int) -> None:
        optimizer = self.workload.network.optimizer
        weights = self.workload.initial_weights()
        dense = len(weights) - len(self.workload.tables())
        with self.strategy.scope():
            self.dense = [Fused(optimizer, value) for value in weights[:dense]]
        self.tables = []
        for index, value in enumerate(weights[dense:]):
            home = tf.device(device_names(towers)[index % towers])
            with home if self.table_mode == "single" else self.strategy.scope():
                self.tables.append(Fused(optimizer, value))
        # One copy, which follows the first replica. Keras would update one on each.
        self.moving = [tf.Variable(tf.fill(s.shape, s.mean)) for s in self.workload.statistics()]

    def _gradients(
        self, weights: list[tf.Tensor], x: tf.Tensor, y: tf.Tensor
    ) -> tuple[list[tf.Tensor], Sequence[tf.Tensor]]:
        """``weights`` ends with the rows in use, so that XLA never sees a whole table."""
        network = copy.copy(self.workload.network)
        network.batch_norm = _synchronised_batch_norm if self.sync else None
        with tf.GradientTape() as tape:
            tape.watch(weights)
            losses, statistics = network.forward(iter(weights), x, y)
            loss = tf.reduce_sum(losses) / self.workload.batch_size
        return tape.gradient(loss, weights), statistics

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

    def _in_own_place(self, tensor: tf.Tensor) -> tf.Tensor:
        """This replica's rows among zeros for the others', so that a sum joins them."""
        sizes = self.workload.shard_sizes(self.strategy.num_replicas_in_sync)
        index = tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group)
        per_row = tensor.shape[0] // sizes[index]
        around = [per_row * sum(sizes[:index]), per_row * sum(sizes[index + 1 :])]
        return tf.pad(tensor, [around] + [[0, 0]] * (tensor.shape.rank - 1))

    def _exchange(
        self, dense: list[tf.Tensor], sparse: list[Rows]
    ) -> tuple[list[tf.Tensor], list[Rows]]:
        """The summed dense gradients, and for mirrored tables the rows of all replicas."""
        if not sparse or self.table_mode == "single" or self.strategy.num_replicas_in_sync == 1:
            return self._all_reduce(dense), sparse
        if self.table_mode == "gathered":
            slices = [
                tf.IndexedSlices(rows, ids, tf.constant(table.variable.shape.as_list()))
                for (ids, rows), table in zip(sparse, self.tables)
            ]
            joined = tf.distribute.get_replica_context().all_reduce("sum", slices)
            return self._all_reduce(dense), [(s.indices, s.values) for s in joined]
        # float32 holds ids exactly up to 16 million.
        placed = [self._in_own_place(tf.cast(part, tf.float32)) for own in sparse for part in own]
        sums = self._all_reduce(dense + placed)
        ids, rows = sums[len(dense) :: 2], sums[len(dense) + 1 :: 2]
        return sums[: len(dense)], [(tf.cast(own, tf.int32), r) for own, r in zip(ids, rows)]

    def _replica_step(
        self, batches: dict[str, Any], index: tf.Tensor, beta_powers: Sequence[tf.Tensor]
    ) -> tuple[Sequence[tf.Tensor], list[Rows]]:
        """Returns what is left to apply to the variables that have a single copy."""
        x, y = batches["x"][index], batches["y"][index]
        ids = self.workload.network.ids(x)
        weights = [tf.convert_to_tensor(own.variable) for own in self.dense]
        rows = [table.rows(own) for table, own in zip(self.tables, ids)]
        gradients, statistics = self.gradients(weights + rows, x, y)
        dense, sparse = self._exchange(
            gradients[: len(weights)], list(zip(ids, gradients[len(weights) :]))
        )
        for own, gradient in zip(self.dense, dense):
            own.apply(gradient, beta_powers)
        if self.table_mode == "single":
            return statistics, sparse
        for table, own_rows in zip(self.tables, sparse):
            table.apply_rows(*own_rows)
        return statistics, []

    def _step(
        self, batches: dict[str, Any], index: tf.Tensor, beta_powers: Sequence[tf.Tensor]
    ) -> None:
        statistics, sparse = self.strategy.run(self._replica_step, (batches, index, beta_powers))
        local = self.strategy.experimental_local_results
        move_averages(self.moving, [local(value)[0] for value in statistics])
        for table, (ids, rows) in zip(self.tables, sparse):
            with tf.device(table.variable.device):
                table.apply_rows(tf.concat(local(ids), 0), tf.concat(local(rows), 0))

    def _steps(self, batches: dict[str, Any], beta_powers: Any) -> Any:
        def step(index: Any, powers: Any) -> Any:
            self._step(batches, index, powers)
            return index + 1, (powers[0] * BETAS[0], powers[1] * BETAS[1])

        steps = self.workload.steps
        return tf.while_loop(lambda index, _: index < steps, step, (0, beta_powers))[1]

    def _loop(self, epochs: Any, data: Any, beta_powers: Any) -> Any:
        def epoch(count: Any, powers: Any) -> Any:
            return count + 1, self.steps(self.strategy.run(self._shuffled_batches, (data,)), powers)

        return tf.while_loop(lambda count, _: count < epochs, epoch, (0, beta_powers))[1]

    def train(self, epochs: int) -> None:
        self.beta_powers = self.loop(tf.constant(epochs), self.data, self.beta_powers)
        self.dense[-1].variable.numpy()  # Waits for the device.

    def weights(self) -> list[np.ndarray]:
        return [own.variable.numpy() for own in self.dense + self.tables]

    def averages(self) -> list[np.ndarray]:
        return [average.numpy() for average in self.moving]


class MirroredOnRecords(Mirrored):
    """The same loop on a distributed data set, whose iterator lasts from turn to turn."""

    def __init__(self, workload: Workload, towers: int, **options: Any) -> None:
        super().__init__(workload, towers, **options)
        self.data = iter(self.strategy.experimental_distribute_dataset(endless_batches(self)))

    def _loop(self, epochs: Any, data: Any, beta_powers: Any) -> Any:
        def step(index: Any, powers: Any) -> Any:
            self._step({name: [column] for name, column in next(data).items()}, 0, powers)
            return index + 1, (powers[0] * BETAS[0], powers[1] * BETAS[1])

        steps = epochs * self.workload.steps
        return tf.while_loop(lambda index, _: index < steps, step, (0, beta_powers))[1]


class MultiWorkerMirrored(Mirrored):
    """The same loop as one of several processes on this machine.

    The gradients cross as one buffer or, given ``bytes_per_pack``, in the strategy's own packs.
    """

    PACK_BELOW_BYTES = math.inf  # Each collective is a round trip between processes.

    def __init__(
        self,
        workload: Workload,
        towers: int,
        rank: int,
        addresses: list[str],
        bytes_per_pack: int = 0,
        **options: Any,
    ) -> None:
        self.rank, self.addresses, self.bytes_per_pack = rank, addresses, bytes_per_pack
        super().__init__(workload, towers, **options)

    def _all_reduce(self, gradients: list[Any]) -> list[Any]:
        if not self.bytes_per_pack:
            return super()._all_reduce(gradients)
        options = tf.distribute.experimental.CommunicationOptions(self.bytes_per_pack)
        return tf.distribute.get_replica_context().all_reduce("sum", gradients, options)

    def make_strategy(self, towers: int) -> Any:
        if gpus():
            tf.config.set_visible_devices(gpus()[self.rank * towers :][:towers], "GPU")
        elif towers > 1:
            raise Skipped("MultiWorkerMirroredStrategy takes one CPU device for each worker")
        os.environ["TF_CONFIG"] = json.dumps(
            {"cluster": {"worker": self.addresses}, "task": {"type": "worker", "index": self.rank}}
        )
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        host, _, port = self.addresses[self.rank].rpartition(":")
        if host not in HOSTS and not _keep_to_loopback(int(port)):
            warnings.warn(
                "MultiWorkerMirroredStrategy listens on all interfaces, with no authentication.",
                stacklevel=1,
            )
        return strategy


def _synchronised_batch_norm(x: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor) -> list[tf.Tensor]:
    """As Keras's ``synchronized=True`` has it, but with one all-reduce in place of three."""
    count = x.shape[:3].num_elements()
    sums = [tf.reduce_sum(each, [0, 1, 2]) for each in (x, tf.square(x))]
    own = tf.stack([*sums, tf.fill(scale.shape, float(count))])
    total, squares, count = tf.unstack(tf.distribute.get_replica_context().all_reduce("sum", own))
    mean = total / count
    variance = squares / count - tf.square(mean)
    y = tf.nn.batch_normalization(x, mean, variance, offset, scale, 1e-3)
    return [y, mean, variance * count / (count - 1)]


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
