"""Behaviour cloning, MARWIL and CQL: each one's rows, tower function and optimizers."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Dict, Sequence

import numpy as np
import tensorflow as tf

import multigpu_tf as mg

from . import _batches, _networks
from ._batches import Batch
from ._networks import Spec
from ._records import Run

v1 = tf.compat.v1
Tensors = Dict[str, Any]


class Algorithm:
    """What the learner needs from an algorithm."""

    # Each loss of `tower` gets its own optimizer, for the variables in this scope.
    losses: dict[str, str]
    after_update: Callable[[], Any] | None = None

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    def preparer(self, sess: Any) -> Callable[[Sequence[Run]], Batch]:
        """The function that workers make rows with. It holds only plain values."""
        raise NotImplementedError

    def example(self) -> Batch:
        """A batch with the shapes and types that ``tower`` takes."""
        spaces = self.spec.spaces
        obs = np.zeros((1, spaces.obs_size), np.float32)
        if spaces.discrete:
            return {"obs": obs, "actions": np.zeros(1, np.int32)}
        return {"obs": obs, "actions": np.zeros((1, spaces.action_size), np.float32)}

    def add_noise(self, batch: Batch, rng: np.random.Generator) -> Batch:
        return batch

    def tower(self, batch: Tensors) -> Tensors:
        raise NotImplementedError

    def act(self, outputs: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        """Samples actions from the policy's outputs; without ``rng``, takes the likeliest."""
        if self.spec.spaces.discrete:
            return np.argmax(outputs + (rng.gumbel(size=outputs.shape) if rng else 0), axis=1)
        mean, log_std = np.split(outputs, 2, axis=1)
        return mean + np.exp(log_std) * (rng.normal(size=mean.shape) if rng else 0)


class Cloning(Algorithm):
    """Makes the recorded actions likely."""

    losses = {"loss": "policy"}

    def preparer(self, sess: Any) -> Callable[[Sequence[Run]], Batch]:
        return _batches.demonstrations

    def tower(self, batch: Tensors) -> Tensors:
        return {"loss": tf.reduce_mean(_surprise(self.spec, batch))}


class Marwil(Algorithm):
    """Cloning that prefers actions which did better than expected (Wang et al., 2018)."""

    losses = {"loss": "policy", "value_loss": "value"}
    MAX_WEIGHT = 20.0

    def __init__(self, spec: Spec, beta: float) -> None:
        super().__init__(spec)
        self.beta = beta

    def preparer(self, sess: Any) -> Callable[[Sequence[Run]], Batch]:
        weights = mg.get_weights(sess, v1.trainable_variables("value/"))
        return partial(_rows_with_advantages, self.spec, weights)

    def example(self) -> Batch:
        scalar = np.zeros(1, np.float32)
        return {**super().example(), "returns": scalar, "advantages": scalar}

    def tower(self, batch: Tensors) -> Tensors:
        spec, advantages = self.spec, batch["advantages"] / self.spec.return_size
        spread = tf.sqrt(tf.reduce_mean(advantages**2) + 1e-12)
        weights = tf.exp(tf.minimum(self.beta * advantages / spread, np.log(self.MAX_WEIGHT)))
        errors = (_networks.value(spec, batch["obs"]) - batch["returns"]) / spec.return_size
        return {
            "loss": tf.reduce_mean(weights * _surprise(spec, batch)),
            "value_loss": tf.reduce_mean(errors**2),
        }


def _surprise(spec: Spec, batch: Tensors) -> Any:
    """Minus the log-likelihood of each recorded action."""
    outputs = _networks.policy(spec, batch["obs"])
    if spec.spaces.discrete:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(batch["actions"], outputs)
    mean, log_std = tf.split(outputs, 2, axis=1)
    return -_networks.gaussian_log_density((batch["actions"] - mean) / tf.exp(log_std), log_std)


def _rows_with_advantages(spec: Spec, weights: dict[str, np.ndarray], runs: Sequence[Run]) -> Batch:
    """Runs on a worker, which rebuilds the value network on its own CPU."""
    config = v1.ConfigProto(
        device_count={"GPU": 0}, intra_op_parallelism_threads=1, inter_op_parallelism_threads=1
    )
    with tf.Graph().as_default(), v1.Session(config=config) as sess:
        obs = v1.placeholder(tf.float32, [None, spec.spaces.obs_size])
        values = _networks.value(spec, obs)
        mg.set_weights(sess, weights)
        return _batches.with_advantages(runs, spec.gamma, sess.make_callable(values, [obs]))


class ConservativeQ(Algorithm):
    """Soft actor-critic that undervalues actions the data lacks (Kumar et al., 2020)."""

    losses = {"critic_loss": "critic", "actor_loss": "policy", "temperature_loss": "temperature"}
    TWINS = ("first", "second")
    SAMPLES = 4  # From each of three proposals, for the penalty's integral over actions.
    TARGET_RATE = 0.01

    def __init__(self, spec: Spec, penalty_weight: float) -> None:
        super().__init__(spec)
        self.penalty_weight = penalty_weight
        self.after_update = self._move_targets

    def preparer(self, sess: Any) -> Callable[[Sequence[Run]], Batch]:
        return partial(_batches.transitions, gamma=self.spec.gamma)

    def example(self) -> Batch:
        batch, scalar = super().example(), np.zeros(1, np.float32)
        batch.update(next_obs=batch["obs"], rewards=scalar, discounts=scalar)
        return self.add_noise(batch, np.random.default_rng(0))

    def add_noise(self, batch: Batch, rng: np.random.Generator) -> Batch:
        """Adds the draws from which `tower` samples actions."""
        shape = (len(batch["obs"]), self.SAMPLES, self.spec.spaces.action_size)
        return {
            **batch,
            "noise": rng.standard_normal(shape, np.float32),
            "next_noise": rng.standard_normal(shape, np.float32),
            "uniform_actions": 2 * rng.random(shape, np.float32) - 1,
        }

    def tower(self, batch: Tensors) -> Tensors:
        spec, obs, next_obs = self.spec, batch["obs"], batch["next_obs"]
        with v1.variable_scope("temperature"):
            start = v1.constant_initializer(np.log(0.1))
            log_temperature = v1.get_variable("log", [], initializer=start)
        temperature = tf.exp(log_temperature)
        actions, log_p = _networks.squashed_samples(_networks.policy(spec, obs), batch["noise"])
        next_actions, next_log_p = _networks.squashed_samples(
            _networks.policy(spec, next_obs), batch["next_noise"]
        )

        next_value = self._lower_q(next_obs, next_actions[:, :1], target=True)
        targets = batch["rewards"] / spec.reward_size + batch["discounts"] * next_value
        tried = [batch["actions"][:, None], actions, next_actions, batch["uniform_actions"]]
        uniform_log_p = tf.zeros_like(log_p) - spec.spaces.action_size * np.log(2)
        proposal_log_p = tf.concat([log_p, next_log_p, uniform_log_p], 1)
        bellman, penalty = 0.0, 0.0
        for twin in self.TWINS:
            q = _networks.critic(spec, twin, obs, tf.concat(tried, 1))
            recorded, proposed = q[:, 0], q[:, 1:]
            bellman += tf.reduce_mean((recorded - targets) ** 2)
            soft_max = tf.reduce_logsumexp(proposed - proposal_log_p, 1) - np.log(3 * self.SAMPLES)
            penalty += tf.reduce_mean(soft_max - recorded)

        # Each optimizer has its own variables, so no loss needs a stop_gradient.
        value, entropy = self._lower_q(obs, actions[:, :1]), -log_p[:, 0]
        spare_entropy = tf.reduce_mean(entropy) + spec.spaces.action_size
        return {
            "critic_loss": bellman + self.penalty_weight * penalty,
            "actor_loss": -tf.reduce_mean(value + temperature * entropy),
            "temperature_loss": log_temperature * spare_entropy,
            "temperature": temperature,
        }

    def act(self, outputs: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        return np.tanh(super().act(outputs, rng))

    def _lower_q(self, obs: Any, action: Any, *, target: bool = False) -> Any:
        twins = [_networks.critic(self.spec, t, obs, action, target=target) for t in self.TWINS]
        return tf.minimum(*twins)[:, 0]

    def _move_targets(self) -> Any:
        critics = {variable.name: variable for variable in v1.trainable_variables("critic/")}
        moves = []
        for target in v1.global_variables("target/"):
            source = critics[target.name.replace("target/", "critic/", 1)]
            moves.append(target.assign_add(self.TARGET_RATE * (source - target), read_value=False))
        return tf.group(moves)
