"""The kernels behind the other runners' optimizers, for the peers that use a strategy.

An optimizer object would reduce the gradients again, one by one.
"""

from __future__ import annotations

from typing import Sequence

import tensorflow as tf

from .._workloads import FIRST_ACCUMULATOR, LEARNING_RATES

BETAS, EPSILON = (0.9, 0.999), 1e-8  # AdamOptimizer's defaults.


class Fused:
    """A variable with its slots. Inside a strategy's scope, all of them are mirrored."""

    def __init__(self, optimizer: str, value: tf.Tensor) -> None:
        self.optimizer = optimizer
        self.variable = tf.Variable(value)
        starts = [0.0, 0.0] if optimizer == "adam" else [FIRST_ACCUMULATOR]
        self.slots = [tf.Variable(tf.fill(value.shape, start)) for start in starts]

    def rows(self, ids: tf.Tensor) -> tf.Tensor:
        """``tf.gather`` would read a mirrored table whole, which copies it at every step."""
        return tf.raw_ops.ResourceGather(
            resource=self.variable.handle, indices=ids, dtype=self.variable.dtype
        )

    def apply(self, gradient: tf.Tensor, beta_powers: Sequence[tf.Tensor]) -> None:
        common = {"var": self.variable.handle, "lr": LEARNING_RATES[self.optimizer]}
        if self.optimizer == "adagrad":
            tf.raw_ops.ResourceApplyAdagrad(accum=self.slots[0].handle, grad=gradient, **common)
            return
        tf.raw_ops.ResourceApplyAdam(
            m=self.slots[0].handle,
            v=self.slots[1].handle,
            beta1_power=beta_powers[0],
            beta2_power=beta_powers[1],
            beta1=BETAS[0],
            beta2=BETAS[1],
            epsilon=EPSILON,
            grad=gradient,
            **common,
        )

    def apply_rows(self, ids: tf.Tensor, gradient: tf.Tensor) -> None:
        """Adagrad on these rows only. It squares a row's gradient, so repeats are added first."""
        rows, positions = tf.unique(ids)
        tf.raw_ops.ResourceSparseApplyAdagrad(
            var=self.variable.handle,
            accum=self.slots[0].handle,
            lr=LEARNING_RATES["adagrad"],
            grad=tf.math.unsorted_segment_sum(gradient, positions, tf.size(rows)),
            indices=rows,
        )
