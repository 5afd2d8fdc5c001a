"""Which rows each step takes. NumPy only."""

from __future__ import annotations

import random
import threading
from typing import Iterator

import numpy as np

from multigpu_tf._checks import whole_number

# One generator, reseeded: making a new one shows in the time of a short epoch.
_generator = np.random.RandomState(0)
_lock = threading.Lock()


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
