"""The networks, as plain one-device code, built from a spec that is safe to send anywhere."""

from __future__ import annotations

import zlib
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ._spaces import Spaces

v1 = tf.compat.v1


class Spec(NamedTuple):
    spaces: Spaces
    hidden: tuple[int, ...]
    obs_mean: np.ndarray
    obs_std: np.ndarray
    reward_size: float
    gamma: float
    seed: int

    @property
    def return_size(self) -> float:
        return self.reward_size / (1 - self.gamma)


def value(spec: Spec, obs: Any) -> Any:
    """MARWIL's estimate of the discounted return from a state."""
    return _mlp(spec, "value", _standardized(spec, obs), 1)[:, 0] * spec.return_size


def policy(spec: Spec, obs: Any) -> Any:
    """The logits of discrete actions, or the means and then the log deviations of a Gaussian."""
    size, inputs = spec.spaces.action_size, _standardized(spec, obs)
    if spec.spaces.discrete:
        return _mlp(spec, "policy", inputs, size)
    mean, spread = tf.split(_mlp(spec, "policy", inputs, 2 * size), 2, axis=1)
    # Bounded, because data without noise would drive it to minus infinity.
    log_std = 3 * tf.tanh(spread / 3) - 1
    return tf.concat([mean, log_std], 1)


def critic(spec: Spec, name: str, obs: Any, actions: Any, *, target: bool = False) -> Any:
    """Q-values, in units of ``reward_size``, of ``[rows, k, action_size]`` actions."""
    count = actions.shape[1]
    states = tf.tile(_standardized(spec, obs)[:, None], [1, count, 1])
    size = spec.spaces.obs_size + spec.spaces.action_size
    inputs = tf.reshape(tf.concat([states, actions], 2), [-1, size])
    with v1.variable_scope("target" if target else "critic"):
        return tf.reshape(_mlp(spec, name, inputs, 1, trainable=not target), [-1, count])


def gaussian_log_density(noise: Any, log_std: Any) -> Any:
    """Of a point that lies ``noise`` deviations from the mean."""
    return -tf.reduce_sum(0.5 * noise**2 + log_std + 0.5 * np.log(2 * np.pi), -1)


def squashed_samples(outputs: Any, noise: Any) -> tuple[Any, Any]:
    """Actions between -1 and 1 from ``[rows, k, action_size]`` noise, and their log densities."""
    mean, log_std = tf.split(outputs[:, None], 2, axis=2)
    raw = mean + tf.exp(log_std) * noise
    log_slope = 2 * (np.log(2) - raw - tf.nn.softplus(-2 * raw))  # Of tanh, in a stable form.
    return tf.tanh(raw), gaussian_log_density(noise, log_std) - tf.reduce_sum(log_slope, -1)


def _standardized(spec: Spec, obs: Any) -> Any:
    std = np.where(spec.obs_std > 1e-6, spec.obs_std, 1)
    return (obs - spec.obs_mean.astype(np.float32)) / std.astype(np.float32)


def _mlp(spec: Spec, name: str, x: Any, outputs: int, *, trainable: bool = True) -> Any:
    with v1.variable_scope(name, reuse=v1.AUTO_REUSE, use_resource=True):
        for layer, size in enumerate([*spec.hidden, outputs]):
            # Seeded by name, so that a target starts as a copy of its critic.
            seed = zlib.crc32(f"{spec.seed}/{name}/{layer}".encode())
            start = v1.glorot_uniform_initializer(seed=seed)
            shape = [x.shape[-1], size]
            kernel = v1.get_variable(f"w{layer}", shape, initializer=start, trainable=trainable)
            zeros = v1.zeros_initializer()
            bias = v1.get_variable(f"b{layer}", [size], initializer=zeros, trainable=trainable)
            x = tf.nn.bias_add(tf.matmul(x, kernel), bias)
            if layer < len(spec.hidden):
                x = tf.nn.relu(x)
    return x
