"""Language models: each predicts the next token at every position."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Iterator

import numpy as np

from .model import Forward, Model, Parameter, cross_entropy, dense, kernel, layer, norm, skewed_ids

if TYPE_CHECKING:
    from tensorflow import Tensor

HEADS = 4


class _LanguageModel(Model):
    input_dtype = "int32"

    def __init__(self, length: int, vocabulary: int, **sizes: int) -> None:
        super().__init__((length,), vocabulary, **sizes)
        self.length = length
        self.label_shape = (length,)

    def data(self, rows: int, random: np.random.Generator) -> dict[str, np.ndarray]:
        tokens = skewed_ids(random, self.classes, (rows, self.length + 1))
        return {"x": tokens[:, :-1].copy(), "y": tokens[:, 1:].copy()}

    def embedding(self, width: int) -> Parameter:
        return Parameter((self.classes, width), deviation=width**-0.5)


def _embed(table: Tensor, tokens: Tensor) -> Tensor:
    import tensorflow as tf

    # Scaling the whole table makes its gradient dense, so the fused Adam kernel applies it. Adam
    # changes every row anyway, and its sparse form takes a dozen ops to do so.
    return tf.gather(table * math.sqrt(int(table.shape[1])), tokens)


class Transformer(_LanguageModel):
    """A decoder with learned positions, causal attention, and layer norm before each part."""

    def __init__(self, length: int, vocabulary: int, layers: int, **sizes: int) -> None:
        super().__init__(length, vocabulary, **sizes)
        self.layers = layers

    def parameters(self, width: int) -> list[Parameter]:
        uses = self.length
        block = [
            *norm(width),
            kernel(width, 3 * width, uses=uses),
            *layer(width, width, uses=uses),
            *norm(width),
            *layer(width, 4 * width, uses=uses),
            *layer(4 * width, width, uses=uses),
        ]
        return [
            self.embedding(width),
            Parameter((self.length, width), deviation=0.1),
            *block * self.layers,
            *norm(width),
            *layer(width, self.classes, uses=uses),
        ]

    def flops(self, width: int) -> int:
        # Attention has two products without a parameter: the scores, and the mix of the values.
        return super().flops(width) + 3 * self.layers * 2 * (2 * self.length**2 * width)

    def forward(self, weights: Iterator[Tensor], x: Tensor, y: Tensor) -> Forward:
        import tensorflow as tf

        x = _embed(next(weights), x) + next(weights)
        # One row for each token, so that the layers are plain matrix products.
        x = tf.reshape(x, [-1, int(x.shape[-1])])
        for _ in range(self.layers):
            projected = tf.matmul(_layer_norm(weights, x), next(weights))
            x += dense(weights, self._attend(projected))
            x += dense(weights, tf.nn.relu(dense(weights, _layer_norm(weights, x))))
        losses = cross_entropy(dense(weights, _layer_norm(weights, x)), tf.reshape(y, [-1]))
        return Forward(tf.reduce_mean(tf.reshape(losses, [-1, self.length]), 1))

    def _attend(self, projected: Tensor) -> Tensor:
        import tensorflow as tf

        width = int(projected.shape[-1]) // 3
        heads = math.gcd(width, HEADS)
        by_head = tf.reshape(projected, [-1, self.length, 3, heads, width // heads])
        queries, keys, values = tf.unstack(tf.transpose(by_head, [2, 0, 3, 1, 4]))
        future = np.triu(np.full((self.length, self.length), -1e9, np.float32), 1)
        scores = tf.matmul(queries, keys, transpose_b=True) * math.sqrt(heads / width) + future
        mixed = tf.matmul(tf.nn.softmax(scores), values)
        return tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, width])


def _layer_norm(weights: Iterator[Tensor], x: Tensor) -> Tensor:
    import tensorflow as tf

    centred = x - tf.reduce_mean(x, 1, keepdims=True)
    variance = tf.reduce_mean(tf.square(centred), 1, keepdims=True)
    return centred * tf.math.rsqrt(variance + 1e-5) * next(weights) + next(weights)


class Lstm(_LanguageModel):
    """One layer, unrolled, so that XLA can compile it and no runner pays for a loop."""

    def parameters(self, width: int) -> list[Parameter]:
        return [
            self.embedding(width),
            *layer(width, 4 * width, uses=self.length),
            kernel(width, 4 * width, uses=self.length - 1),
            *layer(width, self.classes, uses=self.length),
        ]

    def forward(self, weights: Iterator[Tensor], x: Tensor, y: Tensor) -> Forward:
        import tensorflow as tf

        # Time comes first. The inputs of all positions are projected in one product.
        x = _embed(next(weights), tf.reshape(tf.transpose(x), [-1]))
        projected = tf.split(dense(weights, x), self.length)
        recurrent = tf.convert_to_tensor(next(weights))
        outputs: list[Tensor] = []
        cell = None
        for gates in projected:
            if outputs:
                gates += tf.matmul(outputs[-1], recurrent)
            enter, forget, candidate, leave = tf.split(gates, 4, 1)
            added = tf.sigmoid(enter) * tf.tanh(candidate)
            cell = added if cell is None else tf.sigmoid(forget) * cell + added
            outputs.append(tf.sigmoid(leave) * tf.tanh(cell))
        logits = dense(weights, tf.concat(outputs, 0))
        losses = cross_entropy(logits, tf.reshape(tf.transpose(y), [-1]))
        return Forward(tf.reduce_mean(tf.reshape(losses, [self.length, -1]), 0))
