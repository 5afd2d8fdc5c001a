"""The gradient's norm, which also serves as the check for NaN and infinity."""

from __future__ import annotations

from typing import Sequence

from multigpu_tf._reduce import packing, slices
from multigpu_tf._reduce.slices import Gradient
from multigpu_tf._tf.compat import Tensor, tf


def half_squared_norm(gradients: Sequence[Gradient]) -> Tensor:
    halves = []
    present = [slices.values_of(gradient) for gradient in gradients if gradient is not None]
    for values in packing.repacked(present):
        with tf.device(values.device):
            values = tf.abs(values) if values.dtype.is_complex else slices.widen(values)
            halves.append(tf.nn.l2_loss(values))
    return add_scalars(halves)


def add_scalars(scalars: Sequence[Tensor]) -> Tensor:
    dtype = max((scalar.dtype for scalar in scalars), key=lambda dtype: dtype.size)
    terms = [tf.cast(scalar, dtype) for scalar in scalars]
    return terms[0] if len(terms) == 1 else tf.add_n(terms)


def clip(gradients: Sequence[Gradient], half_square: Tensor, limit: float) -> list[Gradient]:
    bound = tf.constant(limit, half_square.dtype)
    factor = bound / tf.maximum(tf.sqrt(2 * half_square), bound)
    return [slices.scale(gradient, factor) for gradient in gradients]
