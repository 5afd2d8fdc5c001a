"""What every runner trains: the shapes, the data and the first weights. NumPy only."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ._models import MODELS
from ._models.model import Model, Parameter

LEARNING_RATES = {"adam": 1e-4, "adagrad": 1e-2}
FIRST_ACCUMULATOR = 1e-3  # Adagrad's.
STATISTICS_RATE = 0.01  # How far a step moves batch norm's moving averages.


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
        usual = MODELS[model]
        return cls(
            model, width or usual.width, batch_size or usual.batch_size, steps or usual.steps
        )

    @property
    def network(self) -> Model:
        return MODELS[self.model]

    @property
    def rows(self) -> int:
        return self.batch_size * self.steps

    def parameters(self) -> list[Parameter]:
        """Everything that is trained, with the tables last."""
        return self.network.parameters(self.width) + self.tables()

    def tables(self) -> list[Parameter]:
        return self.network.tables(self.width)

    def statistics(self) -> list[Parameter]:
        return self.network.statistics(self.width)

    def flops_per_example(self) -> int:
        return self.network.flops(self.width)

    def initial_weights(self) -> list[np.ndarray]:
        """A value for each parameter; the same in every process."""
        random = np.random.default_rng(0)
        weights = []
        for shape, mean, deviation, _ in self.parameters():
            value = mean + deviation * random.standard_normal(shape) if deviation else mean
            weights.append(np.full(shape, value, np.float32))
        return weights

    def data(self) -> dict[str, np.ndarray]:
        """The inputs ``"x"`` and the labels ``"y"``."""
        return self.network.data(self.rows, np.random.default_rng(1))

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
