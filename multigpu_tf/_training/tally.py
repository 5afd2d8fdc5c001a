"""Merges outputs over batches and ranks, by the rule that merged them over towers. NumPy only."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np

_COMBINE = {"mean": np.add, "sum": np.add, "min": np.minimum, "max": np.maximum}


class Tally:
    def __init__(self, kinds: Mapping[str, str], state: Mapping[str, Any] | None = None) -> None:
        self._kinds = kinds
        # By name: the value so far (for a mean, times its weight), and that weight.
        self.state: dict[str, Any] = dict(state or {})

    def add(self, name: str, values: np.ndarray, weights: np.ndarray) -> None:
        """Takes one value and weight per batch."""
        kind = self._kinds[name]
        if not len(values):
            return
        with np.errstate(all="ignore"):
            if kind == "first":
                total = values[0]
            elif kind == "mean":
                total = np.where(weights != 0, values * weights.astype(np.float64), 0).sum()
            else:
                total = _COMBINE[kind].reduce(values, 0)
        self._join(name, total, float(weights.sum()) if kind == "mean" else 0.0)

    def absorb(self, state: Mapping[str, Any]) -> None:
        for name, (total, weight) in state.items():
            self._join(name, total, weight)

    def _join(self, name: str, total: Any, weight: float) -> None:
        if name not in self.state:
            self.state[name] = (total, weight)
        elif self._kinds[name] != "first":
            before, weight_before = self.state[name]
            with np.errstate(all="ignore"):
                self.state[name] = (
                    _COMBINE[self._kinds[name]](before, total),
                    weight_before + weight,
                )

    def result(self, name: str) -> Any:
        """NaN if no batch counted."""
        if name not in self.state:
            return np.nan
        total, weight = self.state[name]
        if self._kinds[name] == "mean":
            return total / weight if weight else 0.0
        return total
