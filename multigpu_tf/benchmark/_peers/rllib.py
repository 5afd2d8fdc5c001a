"""Peer: RLlib's ``TFMultiGPUTowerStack``. It needs no running Ray."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import tensorflow as tf

from .._processes import Skipped
from .._runner import (
    SessionRunner,
    device_names,
    forward,
    get_variables,
    gpus,
    join_slices,
    move_averages,
    optimizer,
    peer_config,
    placeholders,
    v1,
)
from .._workloads import Workload


class _KeepSparse:
    """An optimizer that takes the tables' gradients round the stack, which would densify them."""

    def __init__(self, inner: v1.train.Optimizer, towers: int) -> None:
        self.inner = inner
        self.towers = towers
        self.sparse: list[list[tuple[tf.IndexedSlices, tf.Variable]]] = []

    def compute_gradients(
        self, loss: tf.Tensor, weights: Sequence[tf.Variable]
    ) -> list[tuple[tf.Tensor, tf.Variable]]:
        pairs = self.inner.compute_gradients(loss, weights)
        self.sparse.append([pair for pair in pairs if isinstance(pair[0], tf.IndexedSlices)])
        return [pair for pair in pairs if not isinstance(pair[0], tf.IndexedSlices)]

    def apply_gradients(self, dense: list[tuple[tf.Tensor, tf.Variable]]) -> tf.Operation:
        means = []
        for pairs in zip(*self.sparse):
            total = join_slices([gradient for gradient, _ in pairs])
            mean = tf.IndexedSlices(total.values / self.towers, total.indices, total.dense_shape)
            means.append((mean, pairs[0][1]))
        return self.inner.apply_gradients(dense + means)


class _Policy:
    """The part of an RLlib policy that the tower stack calls.

    A full policy would also fetch statistics at every step, which would slow the peer down.
    """

    def __init__(self, workload: Workload, towers: int) -> None:
        self.workload = workload
        self.variables = get_variables(workload)
        self.devices = device_names(towers)
        self.config = {
            "minibatch_size": workload.batch_size,
            "_tf_policy_handles_more_than_one_loss": False,
        }
        self._optimizers = [_KeepSparse(optimizer(workload), towers)]
        self._state_inputs: list[Any] = []
        self._loss_input_dict_no_rnn = dict(zip("xy", placeholders(workload, None)))

    def copy(self, inputs: list[Any]) -> _Tower:
        losses, statistics = forward(self.workload, self.variables.weights, *inputs)
        if not v1.get_collection(v1.GraphKeys.UPDATE_OPS):  # The stack would run every tower's.
            for update in move_averages(self.variables.averages, statistics):
                v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, update)
        return _Tower(tf.reduce_mean(losses), self.variables.weights)


class _Tower:
    def __init__(self, loss: Any, variables: list[Any]) -> None:
        self._losses = [loss]
        self.variables = variables

    def gradients(self, optimizers: list[Any], losses: list[Any]) -> Any:
        return optimizers[0].compute_gradients(losses[0], self.variables)

    def extra_compute_grad_feed_dict(self) -> dict[Any, Any]:
        return {}

    def _get_grad_and_stats_fetches(self) -> dict[str, Any]:
        return {}


class TowerStack(SessionRunner):
    """Loads the data once and, as RLlib's learner does, shuffles only the order of batches."""

    def __init__(self, workload: Workload, towers: int, threads: tuple[int, int] = (0, 0)) -> None:
        super().__init__(workload)
        if towers == 1 and not gpus():
            raise Skipped("RLlib needs two or more CPU devices")
        if workload.batch_size % towers:
            raise Skipped(f"RLlib cannot cut a batch of {workload.batch_size} into {towers} shards")
        try:
            from ray.rllib.policy.dynamic_tf_policy import TFMultiGPUTowerStack
        except ImportError as error:
            raise Skipped(f'{error}; in a clone, pip install ".[peers]"') from error

        self.random = np.random.default_rng(0)
        self.shard_size = workload.batch_size // towers
        with tf.Graph().as_default():
            self.stack = TFMultiGPUTowerStack(policy=_Policy(workload, towers))
            self.start(v1.Session(config=peer_config(towers, threads)))
        data = workload.data()
        self.stack.load_data(self.sess, [data["x"], data["y"]], [])

    def train(self, epochs: int) -> None:
        for _ in range(epochs):
            for batch in self.random.permutation(self.workload.steps):
                self.stack.optimize(self.sess, batch * self.shard_size)
