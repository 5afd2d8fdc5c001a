"""A click model on two large embedding tables."""

from __future__ import annotations

from typing import TYPE_CHECKING, Iterator

import numpy as np

from .model import Forward, Model, Parameter, cross_entropy, dense, layer, skewed_ids

if TYPE_CHECKING:
    from tensorflow import Tensor


class Recommender(Model):
    """A row holds a user, an item on offer, and the user's ``history`` of items."""

    optimizer = "adagrad"  # Adam would change every row of the tables at every step.
    input_dtype = "int32"

    def __init__(self, table_rows: int, history: int, **sizes: int) -> None:
        super().__init__((2 + history,), 2, **sizes)
        self.table_rows = table_rows
        self.history = history

    def parameters(self, width: int) -> list[Parameter]:
        return layer(3 * width, 16 * width) + layer(16 * width, 8 * width) + layer(8 * width, 2)

    def tables(self, width: int) -> list[Parameter]:
        return [Parameter((self.table_rows, width), deviation=width**-0.5)] * 2

    def data(self, rows: int, random: np.random.Generator) -> dict[str, np.ndarray]:
        ranks = skewed_ids(random, self.table_rows, (rows, *self.row_shape))
        clicks = random.random(rows) < np.where(ranks[:, 1] % 2, 0.6, 0.1)
        # Popular ids lie all over a real table, and not in its first cache lines.
        ids = ranks.astype(np.int64) * 7919 % self.table_rows
        return {"x": ids.astype(np.int32), "y": clicks.astype(np.int32)}

    def ids(self, x: Tensor) -> list[Tensor]:
        import tensorflow as tf

        return [x[:, 0], tf.reshape(x[:, 1:], [-1])]

    def forward(self, weights: Iterator[Tensor], x: Tensor, y: Tensor) -> Forward:
        import tensorflow as tf

        *parameters, users, items = weights
        items = tf.reshape(items, [-1, 1 + self.history, int(items.shape[-1])])
        offered, history = tf.split(items, [1, self.history], 1)
        x = tf.concat([users, tf.squeeze(offered, 1), tf.reduce_mean(history, 1)], 1)
        layers = iter(parameters)
        for _ in range(2):
            x = tf.nn.relu(dense(layers, x))
        return Forward(cross_entropy(dense(layers, x), y))
