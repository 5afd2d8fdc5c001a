"""Two hidden layers, dense or convolutional."""

from __future__ import annotations

from typing import TYPE_CHECKING, Iterator

from .model import Forward, Model, Parameter, Shape, cross_entropy, dense, layer

if TYPE_CHECKING:
    from tensorflow import Tensor


class Perceptron(Model):
    def __init__(self, row_shape: Shape, classes: int, activation: str, **sizes: int) -> None:
        super().__init__(row_shape, classes, **sizes)
        self.activation = activation

    def parameters(self, width: int) -> list[Parameter]:
        return layer(self.row_shape[0], width) + layer(width, width) + layer(width, self.classes)

    def forward(self, weights: Iterator[Tensor], x: Tensor, y: Tensor) -> Forward:
        import tensorflow as tf

        for _ in range(2):
            x = getattr(tf.nn, self.activation)(dense(weights, x))
        return Forward(cross_entropy(dense(weights, x), y))


class Cnn(Model):
    def parameters(self, width: int) -> list[Parameter]:
        side, _, channels = self.row_shape
        return [
            *layer(3, 3, channels, width, uses=side**2),
            *layer(3, 3, width, 2 * width, uses=(side // 2) ** 2),
            *layer((side // 4) ** 2 * 2 * width, self.classes),
        ]

    def forward(self, weights: Iterator[Tensor], x: Tensor, y: Tensor) -> Forward:
        import tensorflow as tf

        for _ in range(2):
            x = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, next(weights), 1, "SAME"), next(weights)))
            x = tf.nn.max_pool2d(x, 2, 2, "VALID")
        x = tf.reshape(x, [-1, x.shape[1:].num_elements()])
        return Forward(cross_entropy(dense(weights, x), y))
