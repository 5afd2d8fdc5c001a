"""The PPO loss as a tower function, and the epochs of SGD on one rollout."""

from __future__ import annotations

import argparse
import time
from typing import Any, Mapping

import numpy as np
import tensorflow as tf

import multigpu_tf as mg
from multigpu_tf.examples.ppo._policy import STATE_SIZE, Policy

v1 = tf.compat.v1

VALUE_WEIGHT = 0.5
KL_STOP_FACTOR = 2.0


def ppo_loss(
    batch: Mapping[str, tf.Tensor],
    policy: Policy,
    *,
    clip: float,
    entropy_weight: float,
    kl_weight: Any,
) -> dict[str, Any]:
    """The tower function. A row is one step, or a padded sequence if the policy is recurrent."""
    outputs = policy.network(batch["obs"], batch.get("state"))
    params, old_params, advantages = outputs["params"], batch["params"], batch["advantages"]
    if policy.recurrent:
        real = tf.sequence_mask(batch["seq_lens"], advantages.shape[1], tf.float32)
    else:
        real = tf.ones_like(advantages)

    count = tf.reduce_sum(real)
    advantages -= tf.reduce_sum(real * advantages) / count
    advantages *= tf.math.rsqrt(tf.reduce_sum(real * advantages**2) / count + 1e-8)

    actions = batch["actions"]
    log_ratio = policy.log_prob(params, actions) - policy.log_prob(old_params, actions)
    ratio = tf.exp(log_ratio * real)  # On padding it could overflow, and 0 * inf is NaN.
    gain = tf.minimum(ratio * advantages, tf.clip_by_value(ratio, 1 - clip, 1 + clip) * advantages)
    value_loss = tf.square(outputs["values"] - batch["returns"])
    entropy, kl = policy.entropy(params), policy.kl(old_params, params)
    loss = -gain + VALUE_WEIGHT * value_loss - entropy_weight * entropy + kl_weight * kl
    return {
        "loss": mg.Mean(loss, real),
        "kl": mg.Mean(kl, real),
        "entropy": mg.Mean(entropy, real),
    }


def example_batch(policy: Policy, space: Any, sequence_length: int) -> dict[str, np.ndarray]:
    """One row with the shapes and dtypes of the training data."""
    rows = (1, sequence_length) if policy.recurrent else (1,)
    batch = {
        "obs": np.zeros(rows + space.shape, np.uint8 if len(space.shape) > 1 else np.float32),
        "actions": np.zeros((*rows, len(policy.choices) + policy.reals), np.float32),
        "params": np.zeros((*rows, policy.param_count), np.float32),
        "advantages": np.zeros(rows, np.float32),
        "returns": np.zeros(rows, np.float32),
    }
    if policy.recurrent:
        batch.update(state=np.zeros((1, STATE_SIZE), np.float32), seq_lens=np.ones(1, np.int32))
    return batch


class Learner:
    """Trains `policy`, whose variables it creates in the default graph."""

    def __init__(self, policy: Policy, observation_space: Any, args: argparse.Namespace) -> None:
        self.kl_weight = 0.2
        self._epochs, self._kl_target = args.epochs, args.kl_target
        # Fed once per fit, so they change between iterations with no new op.
        self._kl_weight = v1.placeholder(tf.float32, [], "kl_weight")
        self._learning_rate = v1.placeholder(tf.float32, [], "learning_rate")
        steps_per_row = args.sequence_length if policy.recurrent else 1
        self._trainer = mg.Trainer(
            lambda batch: ppo_loss(
                batch,
                policy,
                clip=args.clip,
                entropy_weight=args.entropy,
                kl_weight=self._kl_weight,
            ),
            v1.train.AdamOptimizer(self._learning_rate, epsilon=1e-5),
            example_batch(policy, observation_space, args.sequence_length),
            batch_size=max(1, args.batch_size // steps_per_row),
            devices=args.devices,
            feed="resident",
            clip_norm=0.5,
        )

    def update(
        self,
        sess: tf.compat.v1.Session,
        batch: Mapping[str, np.ndarray],
        learning_rate: float,
        seed: int,
        timeline: str | None = None,
    ) -> dict[str, float]:
        """Runs the epochs on `batch`, adapts the KL penalty, and describes the last epoch."""
        started = time.perf_counter()
        history = self._trainer.fit(
            sess,
            batch,
            epochs=self._epochs,
            seed=seed,
            feed_dict={self._kl_weight: self.kl_weight, self._learning_rate: learning_rate},
            on_epoch=lambda history: bool(history["kl"][-1] > KL_STOP_FACTOR * self._kl_target),
            timeline=timeline,
            progress=False,
        )
        seconds = time.perf_counter() - started
        kl, epochs = history["kl"][-1], len(history["kl"])
        # The bounds let the weight come back within a few iterations.
        if kl > 1.5 * self._kl_target:
            self.kl_weight = min(self.kl_weight * 2, 100.0)
        elif kl < self._kl_target / 1.5:
            self.kl_weight = max(self.kl_weight / 2, 0.01)
        steps = batch["seq_lens"].sum() if "seq_lens" in batch else len(batch["obs"])
        return {
            "loss": history["loss"][-1],
            "kl": kl,
            "entropy": history["entropy"][-1],
            "epochs": epochs,
            "examples_per_second": epochs * steps / seconds,
            "load_seconds": history.seconds["loading"],
            "sgd_seconds": seconds - history.seconds["loading"],
        }
