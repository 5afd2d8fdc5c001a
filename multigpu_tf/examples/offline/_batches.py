"""From runs of steps to training rows (on the workers), and on to batches (on the learner)."""

from __future__ import annotations

from typing import Callable, Dict, Iterable, Iterator, Sequence

import numpy as np

import multigpu_tf as mg

from ._records import Run

Batch = Dict[str, np.ndarray]


def demonstrations(runs: Sequence[Run]) -> Batch:
    """The rows for behaviour cloning."""
    return mg.concatenate([{"obs": run.obs, "actions": run.actions} for run in runs])


def transitions(runs: Sequence[Run], gamma: float) -> Batch:
    """The rows for Q-learning. ``discounts`` is 0 where an episode terminated."""
    discounts = [np.full(len(run.obs), gamma, np.float32) for run in runs]
    for run, discount in zip(runs, discounts):
        discount[-1] *= not run.terminated
    return {
        **demonstrations(runs),
        "rewards": np.concatenate([run.rewards for run in runs]).astype(np.float32),
        "next_obs": np.concatenate([np.vstack([run.obs[1:], run.last_obs]) for run in runs]),
        "discounts": np.concatenate(discounts),
    }


def with_advantages(
    runs: Sequence[Run], gamma: float, value: Callable[[np.ndarray], np.ndarray]
) -> Batch:
    """The rows for MARWIL. Where an episode was only cut short, ``value`` estimates the rest."""
    returns: list[float] = []
    for run, rest in zip(runs, value(np.stack([run.last_obs for run in runs])).tolist()):
        total, backwards = 0.0 if run.terminated else rest, []
        for reward in run.rewards[::-1].tolist():
            total = reward + gamma * total
            backwards.append(total)
        returns += reversed(backwards)
    rows = {**demonstrations(runs), "returns": np.array(returns, np.float32)}
    return {**rows, "advantages": rows["returns"] - value(rows["obs"])}


def shuffled_batches(
    blocks: Iterable[Batch], size: int, window: int, passes: int, rng: np.random.Generator
) -> Iterator[Batch]:
    """Yields every row ``passes`` times, shuffling about ``window`` rows at a time."""
    for rows in _windows(blocks, window):
        for _ in range(passes):
            mixed = mg.shuffle(rows, seed=int(rng.integers(2**31)))
            for start in range(0, len(mixed["obs"]), size):
                yield {name: column[start : start + size] for name, column in mixed.items()}


def _windows(blocks: Iterable[Batch], window: int) -> Iterator[Batch]:
    held, count = [], 0
    for block in blocks:
        held.append(block)
        count += len(block["obs"])
        if count >= window:
            yield mg.concatenate(held)
            held, count = [], 0
    if held:
        yield mg.concatenate(held)
