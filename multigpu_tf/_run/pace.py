"""How many updates one run of the loop makes."""

from __future__ import annotations

import numpy as np

from multigpu_tf._merging.peers import Peers

# A run cannot be interrupted, so this bounds the wait for Ctrl-C and for the progress bar.
_TARGET_SECONDS = 0.5
_FIRST_UPDATES = 8


class Pace:
    def __init__(self, capacity: int, peers: Peers) -> None:
        self._capacity, self._peers = capacity, peers
        self.wanted = self.agreed = min(_FIRST_UPDATES, capacity)
        self._plan: np.ndarray | None = None

    @property
    def updates(self) -> int:
        return self._peers.until_agreed(self.wanted, self.agreed)

    def note(self, updates: float, seconds: float) -> None:
        fitting = int(updates * _TARGET_SECONDS / max(seconds, 1e-6))
        self.wanted = min(max(fitting, self.updates // 2, 1), self._capacity)

    def padded(self, plan: np.ndarray) -> np.ndarray:
        """``plan`` at the length of the longest run, as XLA would compile each length anew."""
        if self._plan is None:
            self._plan = np.zeros((self._capacity, plan.shape[1]), np.int64)
        self._plan[: len(plan)] = plan
        return self._plan
