"""What the runners need to know of a model."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Callable, Iterator, NamedTuple, Sequence, Tuple

import numpy as np

if TYPE_CHECKING:
    from tensorflow import Tensor

Shape = Tuple[int, ...]


class Parameter(NamedTuple):
    """A trained variable. Its first value is normal, with this mean and deviation."""

    shape: Shape
    mean: float = 0.0
    deviation: float = 0.0
    uses: int = 0  # The matrix products that one row of data has with it.

    @property
    def flops(self) -> int:
        """Of those products, in the forward pass."""
        return 2 * int(np.prod(self.shape)) * self.uses


class Forward(NamedTuple):
    losses: Tensor  # One for each row.
    statistics: Sequence[Tensor] = ()  # A mean and a variance for each batch norm.


class Model:
    """A family of networks, of which ``width`` picks one. The sizes given here are defaults."""

    optimizer = "adam"
    input_dtype = "float32"
    label_shape: Shape = ()
    # A peer may put its own in place of the fused op.
    batch_norm: Callable[[Tensor, Tensor, Tensor], Sequence[Tensor]] | None = None

    def __init__(self, row_shape: Shape, classes: int, width: int, batch_size: int, steps: int):
        self.row_shape = row_shape
        self.classes = classes
        self.width = width
        self.batch_size = batch_size
        self.steps = steps

    def parameters(self, width: int) -> list[Parameter]:
        """The variables with dense gradients, in the order in which ``forward`` takes them."""
        raise NotImplementedError

    def tables(self, width: int) -> list[Parameter]:
        """The variables with sparse gradients."""
        return []

    def statistics(self, width: int) -> list[Parameter]:
        """The moving average of each of ``Forward.statistics``."""
        return []

    def ids(self, x: Tensor) -> list[Tensor]:
        """For each table, a vector of the rows to look up."""
        return []

    def forward(self, weights: Iterator[Tensor], x: Tensor, y: Tensor) -> Forward:
        """``weights`` yields the parameters, then the rows that were looked up in each table."""
        raise NotImplementedError

    def flops(self, width: int) -> int:
        """The multiplies and adds of one row's forward and backward products, and nothing else."""
        forward = [parameter.flops for parameter in self.parameters(width)]
        # Each product has two backward products, but the input needs no gradient.
        return 3 * sum(forward) - (forward[0] if self.input_dtype == "float32" else 0)

    def data(self, rows: int, random: np.random.Generator) -> dict[str, np.ndarray]:
        """Overlapping Gaussian classes, so the loss falls but not to zero at once."""
        used = min(self.classes, 10)  # A centre for each of 1,000 classes would outweigh the data.
        centres = random.standard_normal((used, *self.row_shape), np.float32)
        centres *= 2 / math.sqrt(centres[0].size)
        y = random.integers(used, size=rows, dtype=np.int32)
        x = random.standard_normal((rows, *self.row_shape), np.float32)
        # In pieces: a temporary as large as the data would spoil the memory check.
        for start in range(0, rows, 1024):
            x[start : start + 1024] += centres[y[start : start + 1024]]
        return {"x": x, "y": y}


def kernel(*shape: int, uses: int = 1) -> Parameter:
    return Parameter(shape, deviation=1 / math.sqrt(np.prod(shape[:-1])), uses=uses)


def layer(*shape: int, uses: int = 1) -> list[Parameter]:
    """A kernel and its bias."""
    return [kernel(*shape, uses=uses), Parameter(shape[-1:])]


def norm(channels: int) -> list[Parameter]:
    """A scale and an offset."""
    return [Parameter((channels,), mean=1.0), Parameter((channels,))]


def dense(weights: Iterator[Tensor], x: Tensor) -> Tensor:
    """Applies the next ``layer``."""
    import tensorflow as tf

    return tf.nn.bias_add(tf.matmul(x, next(weights)), next(weights))


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    import tensorflow as tf

    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)


def skewed_ids(random: np.random.Generator, count: int, shape: Shape) -> np.ndarray:
    """Ids below ``count`` that follow Zipf's law, as words and purchases do."""
    return ((count + 1) ** random.random(shape) - 1).astype(np.int32)
