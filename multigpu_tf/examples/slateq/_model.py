"""SlateQ: a slate's value is the value of each choice in it, times the chance of that choice.

So one network learns the long-term value of single items, and another how users choose.
"""

from __future__ import annotations

import itertools
import zlib
from dataclasses import dataclass
from typing import Any, Mapping

import numpy as np
import tensorflow as tf

import multigpu_tf as mg
from multigpu_tf.examples.slateq._simulator import CANDIDATES, SLATE_SIZE, TOPICS

v1 = tf.compat.v1

SLATES = np.array(list(itertools.combinations(range(CANDIDATES), SLATE_SIZE)), np.int32)


@dataclass(frozen=True)
class SlateQ:
    """The networks "q", "target" and "choice", as plain one-device code."""

    gamma: float
    seed: int = 0

    def tower(self, batch: Mapping[str, tf.Tensor]) -> dict[str, Any]:
        """The two losses, and each row's TD error."""
        shown = _choice_features(batch["user"], batch["slate"])
        chosen = tf.one_hot(batch["click"], SLATE_SIZE + 1)
        choice_loss = -tf.reduce_sum(chosen * tf.nn.log_softmax(self._logits(shown)), axis=1)
        value = self._network("q", tf.reduce_sum(chosen[..., None] * shown, axis=1))

        next_values = self.slate_values(batch["next_user"], batch["next_items"], "target")
        goes_on = 1 - tf.cast(batch["terminated"], tf.float32)
        target = batch["reward"] + self.gamma * goes_on * tf.reduce_max(next_values, axis=1)
        td_error = tf.stop_gradient(target) - value
        return {
            "q_loss": mg.Mean(tf.square(td_error), batch["weight"]),
            "choice_loss": mg.Mean(choice_loss, batch["weight"]),
            "td_error": td_error,
        }

    def slate_values(self, users: tf.Tensor, items: tf.Tensor, network: str) -> tf.Tensor:
        """`[rows, len(SLATES)]`: the value of every slate, by the "q" or "target" network."""
        features = _choice_features(users, items)
        values, scores = self._network(network, features), tf.nn.softmax(self._logits(features))
        with tf.name_scope("slate_table"):
            # Which choices each slate offers. The last, no click, is in all of them.
            offered = tf.reduce_sum(tf.one_hot(SLATES, CANDIDATES), axis=1)
            offered = tf.pad(offered, [[0, 0], [0, 1]], constant_values=1)
            total_scores = tf.matmul(scores, offered, transpose_b=True)
            return tf.matmul(scores * values, offered, transpose_b=True) / total_scores

    def _logits(self, features: tf.Tensor) -> tf.Tensor:
        # Bounded, so that no slate's total score can round to zero.
        return 20 * tf.tanh(self._network("choice", features, (32,)) / 20)

    def _network(self, name: str, x: tf.Tensor, hidden: tuple[int, ...] = (64, 32)) -> tf.Tensor:
        """One number for each vector on the last axis of `x`."""
        shape = [-1, *x.shape[1:-1]]
        with v1.variable_scope(name, reuse=v1.AUTO_REUSE):
            x = tf.reshape(x, [-1, x.shape[-1]])
            for layer, units in enumerate([*hidden, 1]):
                # The seed ignores the name, so the target network starts as a copy of "q".
                seed = zlib.crc32(f"{self.seed}/{hidden}/{layer}".encode())
                kernel, bias = (
                    v1.get_variable(part, size, initializer=start, trainable=name != "target")
                    for part, size, start in [
                        (
                            f"kernel{layer}",
                            [x.shape[-1], units],
                            v1.glorot_uniform_initializer(seed),
                        ),
                        (f"bias{layer}", [units], v1.zeros_initializer()),
                    ]
                )
                x = x @ kernel + bias
                x = tf.nn.relu(x) if layer < len(hidden) else x
            return tf.reshape(x, shape)


def update_target(rate: float) -> tf.Operation:
    """Moves the target network a share `rate` of the way to "q"."""
    pairs = zip(v1.global_variables("target/"), v1.trainable_variables("q/"))
    return tf.group([target.assign_add(rate * (online - target)) for target, online in pairs])


def _choice_features(users: tf.Tensor, items: tf.Tensor) -> tf.Tensor:
    """`[rows, items + 1, features]`. No click is a last item of zeros: it has a value too."""
    items = tf.pad(items, [[0, 0], [0, 1], [0, 0]])
    users = tf.tile(users[:, None], [1, items.shape[1], 1])
    return tf.concat([users, items, users[..., :TOPICS] * items[..., :TOPICS]], axis=-1)
