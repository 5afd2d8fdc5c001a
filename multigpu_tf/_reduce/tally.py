"""Merges outputs over batches and ranks on the host."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np

from multigpu_tf._reduce.merging import Rule


class Tally:
    def __init__(self, rules: Mapping[str, Rule], *states: Mapping[str, Any]) -> None:
        self._rules = rules
        # By name: the value so far (for a mean, times its weight), and that weight.
        self.state: dict[str, Any] = {}
        for state in states:
            for name in rules.keys() & state.keys():
                self.add_part(name, *state[name])

    def add(self, name: str, values: np.ndarray, weights: np.ndarray) -> None:
        """Takes one value and weight per batch."""
        rule = self._rules[name]
        with np.errstate(all="ignore"):
            if rule.is_weighted:
                values = np.where(weights != 0, values * weights.astype(np.float64), 0)
            self.add_part(name, rule.join_arrays(values), float(weights.sum()))

    def add_part(self, name: str, part: Any, weight: float) -> None:
        if name in self.state:
            before, weight_before = self.state[name]
            with np.errstate(all="ignore"):
                part, weight = self._rules[name].join_arrays([before, part]), weight_before + weight
        self.state[name] = (part, weight)

    def result(self, name: str) -> Any:
        """NaN if no batch counted."""
        total, weight = self.state.get(name, (np.nan, 1))
        if self._rules[name].is_weighted:
            return total / weight if weight else 0.0
        return total
