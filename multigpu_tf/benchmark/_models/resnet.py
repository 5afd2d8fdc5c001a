"""Residual networks. Batch norm is the fused op, as slim and Keras 2 build it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Iterator, NamedTuple, Sequence

from .model import Forward, Model, Parameter, Shape, cross_entropy, dense, kernel, layer, norm

if TYPE_CHECKING:
    from tensorflow import Tensor


class Convolution(NamedTuple):
    size: int
    inputs: int
    outputs: int
    stride: int
    side: int  # Of its output.


class _Block(NamedTuple):
    branch: list[Convolution]
    shortcut: list[Convolution]  # Empty where the block keeps its input's shape.


class ResNet(Model):
    """``blocks`` counts each stage's blocks. ``imagenet`` brings a 7x7 stem and bottlenecks."""

    def __init__(
        self,
        row_shape: Shape,
        classes: int,
        blocks: Sequence[int],
        imagenet: bool = False,
        **sizes: int,
    ) -> None:
        super().__init__(row_shape, classes, **sizes)
        self.blocks = blocks
        self.imagenet = imagenet

    def parameters(self, width: int) -> list[Parameter]:
        parameters = []
        for size, inputs, outputs, _, side in self._convolutions(width):
            parameters += [kernel(size, size, inputs, outputs, uses=side**2), *norm(outputs)]
        return parameters + layer(outputs, self.classes)

    def statistics(self, width: int) -> list[Parameter]:
        return [
            Parameter((convolution.outputs,), mean=start)
            for convolution in self._convolutions(width)
            for start in (0.0, 1.0)
        ]

    def forward(self, weights: Iterator[Tensor], x: Tensor, y: Tensor) -> Forward:
        import tensorflow as tf

        statistics: list[Tensor] = []

        def chain(x: Tensor, convolutions: Sequence[Convolution]) -> Tensor:
            for index, convolution in enumerate(convolutions):
                x = tf.nn.relu(x) if index else x
                x = tf.nn.conv2d(x, next(weights), convolution.stride, "SAME")
                normalize = self.batch_norm or tf.compat.v1.nn.fused_batch_norm
                x, *moments = normalize(x, next(weights), next(weights))
                statistics.extend(moments)
            return x

        # Strides and shortcuts are the same at every width.
        x = tf.nn.relu(chain(x, [self.stem(self.width)]))
        if self.imagenet:
            x = tf.nn.max_pool2d(x, 3, 2, "SAME")
        for block in self.stack(self.width):
            x = tf.nn.relu(chain(x, block.branch) + chain(x, block.shortcut))
        return Forward(cross_entropy(dense(weights, tf.reduce_mean(x, [1, 2])), y), statistics)

    def _convolutions(self, width: int) -> Iterator[Convolution]:
        yield self.stem(width)
        for block in self.stack(width):
            yield from block.branch + block.shortcut

    def stem(self, width: int) -> Convolution:
        side, _, channels = self.row_shape
        size, stride = (7, 2) if self.imagenet else (3, 1)
        return Convolution(size, channels, width, stride, side // stride)

    def stack(self, width: int) -> Iterator[_Block]:
        inputs, side = width, self.row_shape[0] // (4 if self.imagenet else 1)
        for stage, count in enumerate(self.blocks):
            inner = width * 2**stage
            outputs = 4 * inner if self.imagenet else inner
            for index in range(count):
                stride = 2 if stage and not index else 1
                before, side = side, side // stride
                if self.imagenet:
                    branch = [
                        Convolution(1, inputs, inner, 1, before),
                        Convolution(3, inner, inner, stride, side),
                        Convolution(1, inner, outputs, 1, side),
                    ]
                else:
                    branch = [
                        Convolution(3, inputs, inner, stride, side),
                        Convolution(3, inner, outputs, 1, side),
                    ]
                shortcut = Convolution(1, inputs, outputs, stride, side)
                yield _Block(branch, [shortcut] if inputs != outputs else [])
                inputs = outputs
