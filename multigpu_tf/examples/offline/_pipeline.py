"""Reads and prepares the data on Ray Data's CPU workers, one part of a file at a time."""

from __future__ import annotations

import logging
import pickle
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

import numpy as np

from ._batches import Batch
from ._files import DataError, Part
from ._records import Reader, Run


class Survey(NamedTuple):
    """What one pass over all the data found."""

    parts: list[Part]
    part_rows: list[int]
    episodes: int
    mean_return: float  # Of the finished episodes; NaN if there is none.
    obs_mean: np.ndarray
    obs_std: np.ndarray
    reward_size: float  # The root mean square.


class Piece(NamedTuple):
    """Rows ``start`` to ``stop - 1`` of a part."""

    part: Part
    start: int
    stop: int


def survey(parts: list[Part], reader: Reader, readers: int) -> Survey:
    """Checks every record, so that a bad one stops the run before it trains."""

    def summarize(part: Part) -> Batch:
        try:
            summary: Any = summarize_runs(reader.read(part))
        except DataError as error:  # Raised here, it would arrive under pages of Ray's traceback.
            summary = error
        return {"summary": np.array([pickle.dumps(summary)], object)}

    def summaries() -> Iterator[dict[str, Any]]:
        for block in _map_on_workers(summarize, parts, readers):
            for summary in map(pickle.loads, block["summary"]):
                if isinstance(summary, DataError):
                    raise summary
                yield summary

    return merge_summaries(parts, summaries())


def summarize_runs(runs: Sequence[Run]) -> dict[str, Any]:
    return {
        "rows": sum(len(run.obs) for run in runs),
        "obs": sum(run.obs.sum(axis=0, dtype=np.float64) for run in runs),
        "obs_squares": sum(np.square(run.obs, dtype=np.float64).sum(axis=0) for run in runs),
        "reward_squares": sum(np.square(run.rewards).sum() for run in runs),
        "runs": [(run.episode, float(run.rewards.sum()), run.finished) for run in runs],
    }


def merge_summaries(parts: list[Part], summaries: Iterable[dict[str, Any]]) -> Survey:
    sums: dict[str, Any] = {"obs": 0.0, "obs_squares": 0.0, "reward_squares": 0.0}
    part_rows, episodes, total_return = [], 0, 0.0
    unfinished: dict[str, float] = {}
    for summary in summaries:
        part_rows.append(summary["rows"])
        sums = {name: total + summary[name] for name, total in sums.items()}
        for episode, reward, finished in summary["runs"]:
            unfinished[episode] = unfinished.get(episode, 0.0) + reward
            if finished:
                episodes += 1
                total_return += unfinished.pop(episode)
    rows = sum(part_rows)
    if not rows:
        raise DataError(f"{', '.join(sorted({part.path for part in parts}))}: holds no steps")
    mean = sums["obs"] / rows
    std = np.sqrt(np.maximum(sums["obs_squares"] / rows - mean**2, 0))
    mean_return = total_return / episodes if episodes else float("nan")
    reward_size = float(np.sqrt(sums["reward_squares"] / rows))
    return Survey(parts, part_rows, episodes, mean_return, mean, std, reward_size)


def shard(data: Survey, rank: int, size: int) -> list[Piece]:
    """One learner's rows. Each row is in one shard, and sizes differ by at most one.

    ``Dataset.streaming_split`` would either drop rows to even out the shards or deal them by
    timing, and a split dataset cannot take new weights for each iteration.
    """
    each, extra = divmod(sum(data.part_rows), size)
    start = rank * each + min(rank, extra)
    stop = start + each + (rank < extra)
    pieces = []
    for part, rows in zip(data.parts, data.part_rows):
        if max(start, 0) < min(stop, rows):
            pieces.append(Piece(part, max(start, 0), min(stop, rows)))
        start, stop = start - rows, stop - rows
    return pieces


def prepared_blocks(
    pieces: Sequence[Piece], reader: Reader, prepare: Callable[[list[Run]], Batch], readers: int
) -> Iterator[Batch]:
    """Streams the pieces' training rows. Workers run only a little ahead of the consumer."""

    def read(piece: Piece) -> Batch:
        rows = prepare(reader.read(piece.part))  # Before the cut, as returns need whole episodes.
        return {name: column[piece.start : piece.stop] for name, column in rows.items()}

    return _map_on_workers(read, pieces, readers)


def _map_on_workers(
    function: Callable[[Any], Batch], items: Sequence[Any], readers: int
) -> Iterator[Batch]:
    import ray.data

    if not items:
        return
    logging.getLogger("ray.data").setLevel(logging.ERROR)  # Or it prints a page every iteration.
    rows = [{"index": index} for index in range(len(items))]
    dataset = ray.data.from_items(rows, override_num_blocks=len(items))
    dataset.context.execution_options.preserve_order = True  # So that a seed repeats a run.
    dataset.context.enable_progress_bars = False
    dataset = dataset.map_batches(
        lambda batch: function(items[batch["index"][0]]),
        batch_size=1,
        compute=ray.data.TaskPoolStrategy(size=min(readers, len(items))),
        # Learners may have reserved every CPU, and would then wait for their data for ever.
        num_cpus=0,
    )
    yield from dataset.iter_batches(batch_size=None)
