"""Which rows each step takes. NumPy only."""

from __future__ import annotations

import random
import threading
from typing import Any, Iterator, NamedTuple

import numpy as np

from multigpu_tf._checks import whole_number
from multigpu_tf._data.host.batches import shard_sizes

# One generator, reseeded: making a new one shows in the time of a short epoch.
_generator = np.random.RandomState(0)
_lock = threading.Lock()


class Part(NamedTuple):
    """One rank's stretch of each batch, where all ranks hold all rows.

    A short batch fills the ranks in turn, so that a row stays with its place's carried state.
    """

    rank: int
    ranks: int
    batch_size: int

    def places(self) -> slice:
        """In a batch of ``batch_size`` rows or fewer."""
        sizes = shard_sizes(self.batch_size, self.ranks)
        return slice(sum(sizes[: self.rank]), sum(sizes[: self.rank + 1]))

    def of_order(self, order: np.ndarray) -> np.ndarray:
        full = len(order) - len(order) % self.batch_size
        taken = order[:full].reshape(-1, self.batch_size)[:, self.places()]
        return np.concatenate([taken.ravel(), order[full:][self.places()]])

    def edges(self, rows: Any, least: Any = min, most: Any = max) -> tuple[Any, Any]:
        """Start and stop in a batch of any size. For a tensor, pass TensorFlow's min and max."""
        room = most(rows, self.batch_size)
        size, extra = room // self.ranks, room % self.ranks
        start, stop = (least(r * size + least(r, extra), rows) for r in (self.rank, self.rank + 1))
        return start, stop


def choose_seed(seed: int | None) -> int:
    return random.SystemRandom().getrandbits(32) if seed is None else whole_number("seed", seed, 0)


def epoch_order(rows: int, shuffle: bool, seed: int, epoch: int) -> np.ndarray:
    """The rows of one epoch, in order.

    NumPy keeps ``RandomState``'s stream the same in every release, so a run can resume after an
    upgrade.
    """
    if not shuffle:
        return np.arange(rows, dtype=np.int64)
    words = [(seed >> shift) & 0xFFFFFFFF for shift in range(0, max(seed.bit_length(), 1), 32)]
    with _lock:
        _generator.seed([epoch, *words])
        return _generator.permutation(rows).astype(np.int64, copy=False)


def batch_count(rows: int, batch_size: int) -> int:
    return -(-rows // batch_size)


def batches_of(order: np.ndarray, batch_size: int, start: int, stop: int) -> Iterator[np.ndarray]:
    """The rows of batches ``start`` to ``stop - 1``; those past the end are empty."""
    return (order[index * batch_size : (index + 1) * batch_size] for index in range(start, stop))
