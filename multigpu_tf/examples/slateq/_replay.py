"""Prioritised replay."""

from __future__ import annotations

from typing import Mapping

import numpy as np

PRIORITY_EXPONENT = 0.6


class Replay:
    """Keeps the newest `capacity` transitions, and draws those with a large TD error more often."""

    def __init__(self, capacity: int) -> None:
        self._priorities = np.zeros(capacity)
        self._columns: dict[str, np.ndarray] = {}
        self._added = 0

    def add(self, batch: Mapping[str, np.ndarray]) -> None:
        """Stores rows at the highest priority, since their errors are not known yet."""
        capacity, count = len(self._priorities), len(next(iter(batch.values())))
        rows = (self._added + np.arange(count))[-capacity:] % capacity
        for name, column in batch.items():
            if name not in self._columns:
                self._columns[name] = np.zeros((capacity, *column.shape[1:]), column.dtype)
            self._columns[name][rows] = column[-capacity:]
        self._priorities[rows] = self._priorities.max() or 1.0
        self._added += count

    def sample(
        self, count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Row numbers, and those rows with a "weight" that undoes the bias of the draw."""
        priorities = self._priorities[: self._added]
        chances = priorities / priorities.sum()
        rows = rng.choice(len(chances), count, p=chances)
        batch = {name: column[rows] for name, column in self._columns.items()}
        batch["weight"] = (1 / (len(chances) * chances[rows])).astype(np.float32)
        return rows, batch

    def update_priorities(self, rows: np.ndarray, td_errors: np.ndarray) -> None:
        # The floor keeps every row in the draw, and bounds its weight.
        self._priorities[rows] = (np.abs(td_errors) + 0.1) ** PRIORITY_EXPONENT
