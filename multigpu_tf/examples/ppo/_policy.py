"""The networks, and the distribution over actions that they give."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1

UNITS = 64
STATE_SIZE = 4 * UNITS  # The cell and the output of two LSTMs: the actor's and the critic's.


@dataclass(frozen=True)
class Policy:
    """An actor and a critic, as plain one-device code.

    A distribution is a row of `params`: the logits of each discrete choice, then the means and
    the log deviations of a Gaussian over the real values.
    """

    choices: Sequence[int]
    reals: int
    recurrent: bool = False
    seed: int = 0

    @property
    def param_count(self) -> int:
        return sum(self.choices) + 2 * self.reals

    def network(self, obs: tf.Tensor, state: tf.Tensor | None) -> dict[str, tf.Tensor]:
        """Gives "params", "values" and, if recurrent, the "state" after the last step.

        `obs` is `[rows, ...]`, or `[sequences, steps, ...]` from the given `state` if recurrent.
        """
        if obs.dtype == tf.uint8:
            obs = self._image_features(obs)
        outputs, hidden, states = {}, {}, []
        for index, name in enumerate(["actor", "critic"]):
            with v1.variable_scope(name):
                x = tf.tanh(self._dense(obs, UNITS, "input"))
                if self.recurrent:
                    x, last = self._lstm(x, tf.split(state, 2, axis=1)[index])
                    states.append(last)
                hidden[name] = tf.tanh(self._dense(x, UNITS, "hidden"))
        # A small gain makes the first policy nearly uniform.
        params = self._dense(hidden["actor"], self.param_count - self.reals, "params", gain=0.01)
        if self.reals:
            log_std = v1.get_variable("log_std", [self.reals], initializer=v1.zeros_initializer())
            params = tf.concat([params, tf.zeros_like(params[..., -self.reals :]) + log_std], -1)
        outputs["params"] = params
        outputs["values"] = tf.squeeze(self._dense(hidden["critic"], 1, "value", gain=1.0), -1)
        if self.recurrent:
            outputs["state"] = tf.concat(states, axis=1)
        return outputs

    def sample(self, params: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        """One row of actions for each row of `params`; without `rng`, the likeliest."""
        all_logits, mean, log_std = self._parts(params)
        columns = [
            np.argmax(logits if rng is None else logits + rng.gumbel(size=logits.shape), axis=1)
            for logits in all_logits
        ]
        columns.append(mean if rng is None else rng.normal(mean, np.exp(log_std)))
        return np.column_stack(columns).astype(np.float32)

    def log_prob(self, params: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        all_logits, mean, log_std = self._parts(params)
        terms = []
        for index, logits in enumerate(all_logits):
            taken = tf.one_hot(tf.cast(actions[..., index], tf.int32), self.choices[index])
            terms.append(taken * tf.nn.log_softmax(logits))
        if self.reals:
            z = (actions[..., len(self.choices) :] - mean) * tf.exp(-log_std)
            terms.append(-0.5 * tf.square(z) - log_std - 0.5 * np.log(2 * np.pi))
        return _total(terms)

    def entropy(self, params: tf.Tensor) -> tf.Tensor:
        all_logits, _, log_std = self._parts(params)
        terms = [-tf.exp(log_p) * log_p for log_p in map(tf.nn.log_softmax, all_logits)]
        if self.reals:
            terms.append(log_std + 0.5 * np.log(2 * np.pi * np.e))
        return _total(terms)

    def kl(self, old_params: tf.Tensor, params: tf.Tensor) -> tf.Tensor:
        """KL(old || new), in closed form."""
        old_logits, old_mean, old_log_std = self._parts(old_params)
        new_logits, mean, log_std = self._parts(params)
        terms = []
        for old, new in zip(old_logits, new_logits):
            old_log_p = tf.nn.log_softmax(old)
            terms.append(tf.exp(old_log_p) * (old_log_p - tf.nn.log_softmax(new)))
        if self.reals:
            spread = (tf.exp(2 * old_log_std) + tf.square(old_mean - mean)) * tf.exp(-2 * log_std)
            terms.append(log_std - old_log_std + 0.5 * spread - 0.5)
        return _total(terms)

    def _parts(self, params: Any) -> tuple[list[Any], Any, Any]:
        edges = np.cumsum([0, *self.choices, self.reals, self.reals]).tolist()
        *logits, mean, log_std = (params[..., a:b] for a, b in zip(edges, edges[1:]))
        return logits, mean, log_std

    def _weights(self, name: str, shape: list[int], gain: float) -> tuple[tf.Tensor, tf.Tensor]:
        with v1.variable_scope(name) as scope:
            # Seeded by name, so that the first values do not depend on what was built before.
            seed = zlib.crc32(f"{self.seed}/{scope.name}".encode())
            kernel = v1.get_variable(
                "kernel", shape, tf.float32, v1.orthogonal_initializer(gain, seed)
            )
            return kernel, v1.get_variable("bias", shape[-1:], tf.float32, v1.zeros_initializer())

    def _dense(self, x: tf.Tensor, units: int, name: str, gain: float = 2**0.5) -> tf.Tensor:
        kernel, bias = self._weights(name, [x.shape[-1], units], gain)
        return (x @ kernel if x.shape.rank == 2 else tf.tensordot(x, kernel, 1)) + bias

    def _image_features(self, images: tf.Tensor) -> tf.Tensor:
        # The cast runs on the tower's device: a quarter of the bytes are stored and copied.
        x = tf.cast(tf.reshape(images, [-1, *images.shape[-3:]]), tf.float32) / 255
        for name, size, stride, filters in [("conv1", 8, 4, 16), ("conv2", 4, 2, 32)]:
            kernel, bias = self._weights(name, [size, size, x.shape[-1], filters], 2**0.5)
            x = tf.nn.relu(tf.nn.conv2d(x, kernel, stride, "SAME") + bias)
        x = tf.nn.relu(self._dense(tf.reshape(x, [-1, x.shape[1:].num_elements()]), 256, "image"))
        return tf.reshape(x, [-1, *images.shape[1:-3], 256])

    def _lstm(self, x: tf.Tensor, state: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        kernel, bias = self._weights("lstm", [x.shape[-1] + UNITS, 4 * UNITS], 1.0)
        cell, output = tf.split(state, 2, axis=1)
        no_peephole = tf.zeros([UNITS])
        # One fused op for the whole sequence, on CPUs and GPUs. Padding comes last, so it
        # cannot reach a real step.
        result = tf.raw_ops.BlockLSTM(
            seq_len_max=tf.constant(x.shape[1], tf.int64),
            x=tf.transpose(x, [1, 0, 2]),
            cs_prev=cell,
            h_prev=output,
            w=kernel,
            b=bias,
            wci=no_peephole,
            wcf=no_peephole,
            wco=no_peephole,
            cell_clip=-1,
        )
        outputs = tf.ensure_shape(tf.transpose(result.h, [1, 0, 2]), [None, x.shape[1], UNITS])
        return outputs, tf.concat([result.cs[-1], result.h[-1]], axis=1)


def _total(terms: list[tf.Tensor]) -> tf.Tensor:
    return tf.add_n([tf.reduce_sum(term, axis=-1) for term in terms])
