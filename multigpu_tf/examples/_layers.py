"""Layers on `v1.get_variable`, so that the examples need no Keras."""

from __future__ import annotations

import zlib

import tensorflow as tf

v1 = tf.compat.v1


def _kernel(shape: list[int]) -> tf.Variable:
    # Seeded by name, so that the first values do not depend on what was built before.
    seed = zlib.crc32(v1.get_variable_scope().name.encode())
    return v1.get_variable("kernel", shape, initializer=v1.glorot_uniform_initializer(seed=seed))


def dense(x: tf.Tensor, units: int, name: str) -> tf.Tensor:
    with v1.variable_scope(name):
        bias = v1.get_variable("bias", [units], initializer=v1.zeros_initializer())
        return tf.nn.bias_add(tf.matmul(x, _kernel([int(x.shape[-1]), units])), bias)


def convolution(x: tf.Tensor, filters: int, name: str) -> tf.Tensor:
    """3x3, padded, and without a bias, which the batch norm after it would cancel."""
    with v1.variable_scope(name):
        return tf.nn.conv2d(x, _kernel([3, 3, int(x.shape[-1]), filters]), 1, "SAME")
