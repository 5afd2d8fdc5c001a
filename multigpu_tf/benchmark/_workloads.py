"""What every runner trains: the shapes, the data and the first weights. NumPy only."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

LEARNING_RATE = 1e-4

# name: (shape of a row, classes, width, batch size, steps in an epoch)
MODELS: dict[str, tuple[tuple[int, ...], int, int, int, int]] = {
    "policy": ((23,), 5, 64, 128, 64),
    "mlp": ((784,), 10, 512, 256, 16),
    "cnn": ((28, 28, 1), 10, 16, 128, 8),
}


@dataclass(frozen=True)
class Workload:
    """A model and its data. An epoch is a whole number of batches, as some peers need."""

    model: str
    width: int
    batch_size: int
    steps: int

    @classmethod
    def named(
        cls,
        model: str,
        width: int | None = None,
        batch_size: int | None = None,
        steps: int | None = None,
    ) -> Workload:
        usual_width, usual_batch_size, usual_steps = MODELS[model][2:]
        return cls(
            model, width or usual_width, batch_size or usual_batch_size, steps or usual_steps
        )

    @property
    def row_shape(self) -> tuple[int, ...]:
        return MODELS[self.model][0]

    @property
    def classes(self) -> int:
        return MODELS[self.model][1]

    @property
    def rows(self) -> int:
        return self.batch_size * self.steps

    def layers(self) -> list[tuple[tuple[int, ...], int]]:
        """Each layer's kernel shape, and how many times one row is multiplied by it."""
        width = self.width
        if self.model == "cnn":
            return [
                ((3, 3, 1, width), 28 * 28),
                ((3, 3, width, 2 * width), 14 * 14),
                ((7 * 7 * 2 * width, self.classes), 1),
            ]
        return [((self.row_shape[0], width), 1), ((width, width), 1), ((width, self.classes), 1)]

    def flops_per_example(self) -> int:
        """The multiplies and adds of the forward and backward products, and nothing else."""
        forward = [2 * int(np.prod(shape)) * uses for shape, uses in self.layers()]
        # Each layer has two backward products, but the input needs no gradient.
        return 3 * sum(forward) - forward[0]

    def initial_weights(self) -> list[np.ndarray]:
        """A kernel and a bias for each layer; the same in every process."""
        random = np.random.default_rng(0)
        weights = []
        for shape, _ in self.layers():
            kernel = random.standard_normal(shape) / math.sqrt(np.prod(shape[:-1]))
            weights += [kernel.astype(np.float32), np.zeros(shape[-1], np.float32)]
        return weights

    def data(self) -> dict[str, np.ndarray]:
        """Overlapping Gaussian classes, so the loss falls but not to zero at once."""
        random = np.random.default_rng(1)
        centres = random.standard_normal((self.classes, *self.row_shape), np.float32)
        centres *= 2 / math.sqrt(centres[0].size)
        y = random.integers(self.classes, size=self.rows, dtype=np.int32)
        x = random.standard_normal((self.rows, *self.row_shape), np.float32)
        # In pieces: a temporary as large as the data would spoil the memory check.
        for start in range(0, self.rows, 1024):
            x[start : start + 1024] += centres[y[start : start + 1024]]
        return {"x": x, "y": y}

    def shard_sizes(self, shards: int) -> list[int]:
        """One batch's rows on each of ``shards`` devices."""
        size, left_over = divmod(self.batch_size, shards)
        return [size + (index < left_over) for index in range(shards)]

    def shard_data(self, shards: int) -> list[dict[str, np.ndarray]]:
        """The data in parts that last the same number of steps."""
        cuts = np.cumsum(self.shard_sizes(shards))[:-1] * self.steps
        data = self.data()
        return [
            {"x": x, "y": y} for x, y in zip(np.split(data["x"], cuts), np.split(data["y"], cuts))
        ]
