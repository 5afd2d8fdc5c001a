"""Peer: JAX, with each epoch compiled as one call."""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable, NamedTuple, Sequence

import numpy as np

from .._processes import Skipped
from .._runner import Runner, gpus
from .._workloads import FIRST_ACCUMULATOR, LEARNING_RATES, STATISTICS_RATE, Workload
from .fused import BETAS, EPSILON

try:
    import jax
    import jax.numpy as jnp

    from . import jax_models
except ImportError as error:
    raise Skipped('needs JAX: in a clone, pip install ".[peers]"') from error
if TYPE_CHECKING:
    from jax import Array

AXIS = "towers"


class State(NamedTuple):
    weights: list[Array]
    slots: list[Sequence[Array]]
    averages: list[Array]
    steps: Array


class JaxEpoch(Runner):
    """Each device keeps and reshuffles its own rows, and has a copy of the weights.

    Without ``scan`` each step is a call of its own, as a CPU's convolutions crawl in XLA's loop.
    """

    def __init__(
        self, workload: Workload, towers: int, sync: bool = False, scan: bool = True
    ) -> None:
        super().__init__(workload)
        if workload.batch_size % towers:
            raise Skipped(f"JAX cannot cut a batch of {workload.batch_size} into {towers}")
        if not gpus():
            jax.config.update("jax_num_cpu_devices", towers)
        elif jax.default_backend() == "cpu":
            raise Skipped('JAX finds no GPU: pip install "jax[cuda12]"')
        self._sync = sync
        mesh = jax.sharding.Mesh(np.array(jax.devices()[:towers]), [AXIS])
        copied, cut = jax.sharding.PartitionSpec(), jax.sharding.PartitionSpec(AXIS)
        weights = workload.initial_weights()
        starts = [0.0, 0.0] if workload.network.optimizer == "adam" else [FIRST_ACCUMULATOR]
        state = State(
            weights,
            [[jnp.full_like(each, start) for start in starts] for each in weights],
            [jnp.full(each.shape, each.mean) for each in workload.statistics()],
            jnp.zeros([], jnp.int32),
        )
        self._state = jax.device_put(state, jax.sharding.NamedSharding(mesh, copied))
        self._data = jax.device_put(workload.data(), jax.sharding.NamedSharding(mesh, cut))

        def compiled(
            work: Callable[..., State], *specs: jax.sharding.PartitionSpec
        ) -> Callable[..., State]:
            spread = jax.shard_map(
                work, mesh=mesh, in_specs=(copied, cut, *specs), out_specs=copied, check_vma=False
            )
            return jax.jit(spread, donate_argnums=0)

        self._run_epoch = compiled(self._epoch) if scan else self._step_by_step
        self._run_step = compiled(self._step_on, copied)
        self._tower_rows, self._random = workload.rows // towers, np.random.RandomState(0)

    def _epoch(self, state: State, data: dict[str, Array]) -> State:
        order = jax.random.permutation(jax.random.key(state.steps), len(data["y"]))
        batches = order.reshape(self.workload.steps, -1)
        return jax.lax.scan(lambda s, rows: (self._step_on(s, data, rows), None), state, batches)[0]

    def _step_by_step(self, state: State, data: dict[str, Array]) -> State:
        for rows in self._random.permutation(self._tower_rows).reshape(self.workload.steps, -1):
            state = self._run_step(state, data, rows)
        # Too many calls in flight can leave no thread for a CPU's collectives.
        return jax.block_until_ready(state)

    def _step_on(self, state: State, data: dict[str, Array], rows: Array) -> State:
        return self._step(state, data["x"][rows], data["y"][rows])

    def _step(self, state: State, x: Array, y: Array) -> State:
        network, steps = self.workload.network, state.steps + 1
        ids = jax_models.ids(network, x)
        dense = len(state.weights) - len(ids)

        def pool(total: Array) -> Array:
            return jax.lax.psum(total, AXIS) if self._sync else total

        def loss(weights: list[Array]) -> tuple[Array, Sequence[Array]]:
            logits, statistics = jax_models.forward(network, iter(weights), x, pool)
            chosen = jnp.take_along_axis(jax.nn.log_softmax(logits), y[..., None], -1)
            return -chosen.mean() * len(y) / self.workload.batch_size, statistics

        rows = [table[own] for table, own in zip(state.weights[dense:], ids)]
        gradients, statistics = jax.grad(loss, has_aux=True)(state.weights[:dense] + rows)
        sums = jax.lax.psum(gradients[:dense], AXIS)
        new = [_applied(*each, steps) for each in zip(state.weights, state.slots, sums)]
        sparse = jax.lax.all_gather(list(zip(ids, gradients[dense:])), AXIS, tiled=True)
        for table, (slot,), own in zip(state.weights[dense:], state.slots[dense:], sparse):
            new.append(_applied_to_rows(table, slot, *own))
        averages = [a + (s - a) * STATISTICS_RATE for a, s in zip(state.averages, statistics)]
        return State([each[0] for each in new], [each[1:] for each in new], averages, steps)

    def train(self, epochs: int) -> None:
        for _ in range(epochs):
            self._state = self._run_epoch(self._state, self._data)
        jax.block_until_ready(self._state)

    def weights(self) -> list[np.ndarray]:
        return jax.device_get(self._state.weights)

    def averages(self) -> list[np.ndarray]:
        return jax.device_get(self._state.averages)


def _applied(weight: Array, slots: Sequence[Array], gradient: Array, steps: Array) -> list[Array]:
    """The weight and its slots, after Adagrad or Adam as TensorFlow has them."""
    if len(slots) == 1:
        total = slots[0] + gradient**2
        return [weight - LEARNING_RATES["adagrad"] * gradient * jax.lax.rsqrt(total), total]
    first, second = (
        slot + (value - slot) * (1 - beta)
        for slot, value, beta in zip(slots, [gradient, gradient**2], BETAS)
    )
    rate = LEARNING_RATES["adam"] * jnp.sqrt(1 - BETAS[1] ** steps) / (1 - BETAS[0] ** steps)
    return [weight - rate * first / (jnp.sqrt(second) + EPSILON), first, second]


def _applied_to_rows(table: Array, slot: Array, ids: Array, gradient: Array) -> list[Array]:
    """Adagrad squares a row's gradient, so repeats are added first. Spare ids are out of range."""
    rows, positions = jnp.unique(ids, return_inverse=True, size=len(ids), fill_value=len(table))
    summed = jax.ops.segment_sum(gradient, positions, len(ids))
    slot = slot.at[rows].add(summed**2, mode="drop")
    change = LEARNING_RATES["adagrad"] * summed * jax.lax.rsqrt(slot[rows])
    return [table.at[rows].add(-change, mode="drop"), slot]
